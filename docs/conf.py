"""Sphinx's settings for `make docs`.

The source folder is the repository's root, so that a link between pages is the same here as on
GitHub. The navigation comes from the README's links, and the reference from each `__all__`.
"""

import re
import sys
from importlib import import_module
from inspect import ismodule
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

project = "maskedlayers"
release = import_module(project).__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
default_role = "code"  # Docstrings mark code with single backticks.
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
add_module_names = False
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 88
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = html_copy_source = False

SUFFIXES = ["", ".functional", ".models", ".testing", ".convert", ".plot"]
MODULES = [import_module(project + suffix) for suffix in SUFFIXES]
PUBLIC = {name for module in MODULES for name in module.__all__}

FOR_OUR_LAYERS = {
    "real",
    "bound",
    "gather",
    "packed",
    "by_row",
    "like",
    "resized",
}


def navigation(readme: str) -> str:
    """A group of pages for each item of the README's last section."""
    text = ""
    for item in readme.partition("\n## Docs\n")[2].split("\n- **")[1:]:
        pages = "\n".join(re.findall(r"\]\(([\w/-]+)\.md\)", item))
        text += f"\n```{{toctree}}\n:hidden:\n:caption: {item.partition(':')[0]}\n\n{pages}\n```\n"
    return text


def is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith(project)


def entry(name: str, value: Any) -> str:
    if not isinstance(value, type):
        return f".. {'autofunction' if callable(value) else 'autodata'}:: {name}\n"
    # A class shows the members of its private bases, which have no entry of their own.
    bases = [base for base in value.__mro__[1:] if base.__name__ in PUBLIC or not is_ours(base)]
    left_out = ", ".join(base.__name__ for base in bases)
    return f".. autoclass:: {name}\n   :members:\n   :inherited-members: {left_out}\n"


def reference() -> str:
    text = ""
    for module in MODULES:
        values = {name: getattr(module, name) for name in module.__all__}
        entries = [entry(name, value) for name, value in values.items() if not ismodule(value)]
        body = "\n".join([f".. module:: {module.__name__}\n", *entries])
        text += f"\n## {module.__name__}\n\n```{{eval-rst}}\n{body}```\n"
    return text


def extend_page(app: Sphinx, page: str, source: list[str]) -> None:
    if page == root_doc:
        source[0] += navigation(source[0])
    elif page == "docs/layers":
        source[0] += reference()


def skip_member(app: Sphinx, kind: str, name: str, member: Any, *_: Any) -> bool | None:
    """Show every `forward`, for its signature. Other members need a docstring."""
    if name in FOR_OUR_LAYERS:
        return True
    return False if name == "forward" and is_ours(member) else None


def signature(app: Sphinx, kind: str, name: str, value: Any, *_: Any) -> tuple[str, None] | None:
    """`nn.Module.__init__` has `*args` and `**kwargs`, but refuses any argument."""
    return ("()", None) if kind == "class" and value.__init__ is nn.Module.__init__ else None


def setup(app: Sphinx) -> None:
    app.connect("source-read", extend_page)
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-signature", signature)
