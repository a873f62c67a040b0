"""The docs' code runs and prints what they show, and their links lead somewhere.

A page's `python` blocks run in order, in one namespace. A `text` block straight after one must be
part of what it prints. A line of three dots in it stands for any output that is left out.
"""

import re
import sys
from pathlib import Path

import pytest

from maskedlayers.core.runtime.modes import TORCH_VERSION

ROOT = Path(__file__).parents[1]
PAGES = {file.name: file for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


def blocks(page):
    """Each block's code, and the output shown for it, which may be empty."""
    return BLOCK.findall(PAGES[page].read_text("utf-8"))


def downloads(code):
    return "from_pretrained" in code


def is_part_of(shown, printed):
    shown, printed = (re.sub(r" +$", "", text, flags=re.MULTILINE) for text in (shown, printed))
    pieces = re.split(r"^\.\.\.\n", shown, flags=re.MULTILINE)
    whole_lines = "^" + "(?:.*\n)*?".join(map(re.escape, pieces))
    return re.search(whole_lines, printed, re.MULTILINE) is not None


def run(page, blocks, capsys):
    namespace = {"__name__": "docs"}
    for code, shown in blocks:
        exec(compile(code, page, "exec"), namespace)
        printed = capsys.readouterr().out
        assert is_part_of(shown, printed), f"{page} shows\n{shown}\nbut its code prints\n{printed}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    if page == "graphs.md" and TORCH_VERSION < (2, 7):
        pytest.skip("torch 2.6 cannot trace max_tokens")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # A page may import a file that it wrote.
    run(page, [(code, shown) for code, shown in blocks(page) if not downloads(code)], capsys)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(downloads(code) for code, _ in blocks(page))]
)
def test_the_code_that_downloads_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(page, blocks(page), capsys)


@pytest.mark.parametrize("shown", ["13\n", "1\n", "10\n12\n", "12\n...\n10\n", "9\n"])
def test_output_that_a_block_does_not_print_is_noticed(shown, capsys):
    page = "```python\nprint(9)\n```\n\n```python\nprint('10\\n11\\n12')\n```\n\n```text\n{}```"
    run("page", BLOCK.findall(page.format("10\n...\n12\n")), capsys)
    with pytest.raises(AssertionError, match="but its code prints"):
        run("page", BLOCK.findall(page.format(shown)), capsys)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_local_links_exist(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
