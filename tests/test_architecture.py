"""The package's folders depend on each other in one direction, and on little that is private."""

import ast
import graphlib
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.torch_version import TorchVersion

import maskedlayers as ml
from maskedlayers.calling.forwards import is_ours

ROOT = Path(ml.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.rglob("*.py"))
}
# From the ground up. A file imports from its own folder and from lower floors.
FLOORS = [
    ["core.runtime"],
    ["core"],
    ["core.batch"],
    ["core.cache"],
    ["core.attention", "core.recurrence"],
    ["calling"],
    ["functional"],
    ["layers"],
    ["generation", "migrations", "skipping"],
    ["__init__"],
    ["models"],
    ["convert", "testing", "plot"],
]
FLOOR = {folder: height for height, folders in enumerate(FLOORS) for folder in folders}
PRIVATE = re.compile(r"\b(torch|nn|sys)(\.\w+)*\._(?!_)\w+|\._(\w+_hooks|compiled_call_impl)\b")


def names_imported_by(module):
    """In full, wherever the import stands: also in a function, or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def innermost(name, known):
    while name and name not in known:
        name = name.rpartition(".")[0]
    return name


def files_imported_by(module):
    names = (name.partition(".") for name in names_imported_by(module))
    ours = (rest for package, _, rest in names if package == "maskedlayers")
    return {innermost(name, SOURCES) or "__init__" for name in ours}


def test_imports_run_only_downwards():
    def folder(module):
        return innermost(module, FLOOR)

    upwards = [
        f"{module} imports {other}"
        for module in SOURCES
        for other in files_imported_by(module)
        if folder(other) != folder(module) and FLOOR[folder(other)] >= FLOOR[folder(module)]
    ]
    assert upwards == []


def test_no_files_import_each_other_in_a_circle():
    graph = {module: files_imported_by(module) for module in SOURCES}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # A circle raises.
    assert order.index("core.checks") < order.index("layers.blocks") < order.index("models.gpt")


def test_the_models_import_only_public_names():
    public = {f"{home.__name__}.{name}" for home in (ml, ml.functional) for name in home.__all__}
    files = [module for module in SOURCES if module.startswith("models.")]
    imported = {name for module in files for name in names_imported_by(module)}
    assert files
    assert {name for name in imported if name.startswith("maskedlayers")} <= public


def test_private_names_of_torch_and_python_are_in_one_file():
    found = {}
    for module, path in SOURCES.items():
        text = "\n".join([path.read_text("utf-8"), *names_imported_by(module)])
        if names := {match[0] for match in PRIVATE.finditer(text)}:
            found[module] = names
    assert found.pop("core.runtime.internals") >= {
        "sys._getframe",
        "torch._dynamo",
        "._forward_hooks",
    }
    assert found == {}


def test_eager_use_survives_the_loss_of_torchscript_and_of_a_name_that_only_compiling_needs():
    program = """
import torch, torch._library.fake_impl
del torch._library.fake_impl.allocate_size
vars(getattr(torch, "jit", torch)).pop("is_tracing", None)
vars(torch._C).pop("_is_tracing", None)
import maskedlayers as ml
from maskedlayers.core.runtime import internals
torch._C._is_tracing = internals.is_jit_tracing  # torch 2.16's own modules still call it.
block, x = ml.DecoderBlock(8, 2), torch.randn(2, 3, 8)
out = block(x, ml.lengths_to_mask([3, 2]))
out.sum().backward()
torch.testing.assert_close(out[1:, :2], block(x[1:, :2]))
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_code_uses_torchscript():
    trees = {module: ast.parse(path.read_text("utf-8")) for module, path in SOURCES.items()}
    uses = [(m, node) for m, tree in trees.items() for node in ast.walk(tree)]
    assert [m for m, node in uses if isinstance(node, ast.Attribute) and node.attr == "jit"] == []


@pytest.mark.parametrize(
    ("version", "compiles"),
    [
        ("2.6.0", False),
        ("2.9.1+cu128", False),
        ("2.12.0", False),
        ("2.13.0.dev20260401+cpu", True),
        ("2.13.0rc2", True),
        ("2.13.0a0+git1234567", True),
        ("2.13.0", True),
        ("3.0.0", True),
    ],
)
def test_a_nightly_counts_as_its_release(version, compiles, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert runpy.run_path(SOURCES["core.runtime.modes"])["COMPILES_UNKNOWN_SIZES"] is compiles


def test_every_module_class_of_the_package_is_known_as_ours():
    files = pkgutil.walk_packages(ml.__path__, "maskedlayers.")
    values = [each for file in files for each in vars(importlib.import_module(file.name)).values()]
    kinds = {each for each in values if isinstance(each, type) and issubclass(each, nn.Module)}
    own = {kind for kind in kinds if kind.__module__.startswith("maskedlayers.")}
    assert own and own == set(filter(is_ours, kinds))
