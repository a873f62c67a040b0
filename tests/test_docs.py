"""The docs' code runs, their links lead somewhere, and the reference is complete."""

import re
from pathlib import Path

import pytest

import maskedlayers as ml

ROOT = Path(__file__).parents[1]
PAGES = {file.name: file for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def run(page, blocks):
    namespace = {"__name__": "docs"}
    for block in blocks:
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if code(page)])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, [block for block in code(page) if "from_pretrained" not in block])


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if "from_pretrained" in str(code(page))])
def test_the_code_that_downloads_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, code(page))


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_local_links_exist(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_everything_public():
    reference = PAGES["layers.md"].read_text("utf-8")
    names = [*ml.__all__, *ml.functional.__all__]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", reference)] == []


def test_the_readmes_table_is_what_its_code_prints(capsys):
    run("README.md", code("README.md")[:1])
    table = re.search(r"```text\n(.*?)```", PAGES["README.md"].read_text("utf-8"), re.DOTALL)[1]
    assert table in capsys.readouterr().out
