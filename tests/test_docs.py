"""The docs' code runs and prints what they show, and their links lead somewhere.

A page's `python` blocks run in order, in one namespace. A `text` block straight after one must be
part of what it prints. A line of three dots in it stands for any output that is left out.
"""

import re
import sys
from pathlib import Path

import pytest
import torch

import maskedlayers as ml
from maskedlayers.core.runtime.modes import TORCH_VERSION
from tests.cases import CASES, USERS, close, on_two_ranks

ROOT = Path(__file__).parents[1]
PAGES = {file.name: file for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TWO_RANKS = "several-devices.md"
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


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != TWO_RANKS])
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    if page == "graphs.md" and TORCH_VERSION < (2, 7):
        pytest.skip("torch 2.6 cannot trace max_tokens")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # A page may import a file that it wrote.
    run(page, [(code, shown) for code, shown in blocks(page) if not downloads(code)], capsys)


@pytest.mark.skipif(TORCH_VERSION < (2, 7), reason="FSDP2 needs a GPU there")
def test_the_code_for_several_devices_runs_on_two_ranks(tmp_path):
    (tmp_path / "train.py").write_text("\n".join(code for code, _ in blocks(TWO_RANKS)))
    on_two_ranks(tmp_path / "train.py", cwd=tmp_path)
    assert (tmp_path / "checkpoint" / ".metadata").exists()


@pytest.mark.parametrize("model", ["gpt", "copied_gpt"])
def test_the_recipe_for_log_probabilities_is_right_on_documents(model):
    namespace, gpt = {"ml": ml}, (CASES | USERS)[model].build()
    (code,) = (code for code, _ in blocks("recipes.md") if "def log_probs" in code)
    exec(code.partition("\n\n\n")[0], namespace)
    texts, answers = [[1, 2, 3], [4, 5], [6, 7, 8, 9]], [[0, 0, 1], [0, 1], [0, 1, 0, 1]]
    each, totals = namespace["log_probs"](
        gpt, *ml.pack_batch(texts, 6), ml.pack_batch(answers, 6)[0]
    )
    for row, (text, is_answer) in enumerate(zip(texts, answers, strict=True)):
        alone = gpt(torch.tensor([text]))[0].log_softmax(1)[range(len(text) - 1), text[1:]]
        expected = alone * torch.tensor(is_answer[1:])
        close((each[row, 1 : len(text)], totals[row]), (expected, expected.sum()))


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
