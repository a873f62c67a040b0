"""examples/embed.py, run as a script."""

import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers

from tests.convert.sources import small

SCRIPT = Path(__file__).parents[2] / "examples" / "embed.py"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "dog", "bird", "猫"]


@pytest.fixture
def run(monkeypatch):
    def run(*arguments):
        """As in an ASCII locale, where Python neither decodes arguments nor encodes output."""
        arguments = [str(each).encode().decode("ascii", "surrogateescape") for each in arguments]
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["embed", *arguments])
            patch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
            runpy.run_path(str(SCRIPT), run_name="__main__")
        return out.detach().getvalue().decode()

    return run


def saved(folder, name):
    model = small(name, num_labels=1)
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def test_the_query_itself_ranks_first_in_any_script(run, tmp_path):
    saved(tmp_path, "bert")
    query, best, _ = run("猫", "dog dog bird", "猫", "--model", tmp_path).splitlines()
    assert (query, best.split()) == ("猫", ["1.000", "猫"])


def test_the_best_matches_are_reranked_by_the_cross_encoders_scores(run, tmp_path):
    model, tokenizer = saved(tmp_path, "classifier")
    options = ["--model", tmp_path, "--reranker", tmp_path, "--top", 2]
    first, second = (
        [line.split(maxsplit=1) for line in part.splitlines()[1:]]
        for part in run("cat", "dog bird bird", "cat", "猫", *options).split("\n\n")
    )
    expected = {
        text: model(**tokenizer("cat", text, return_tensors="pt")).logits.item()
        for _, text in first[:2]
    }
    assert {text: float(score) for score, text in second} == pytest.approx(expected, abs=1e-3)
    assert [text for _, text in second] == sorted(expected, key=expected.get, reverse=True)


def test_a_reranker_without_a_trained_head_is_refused(run, tmp_path, capsys):
    saved(tmp_path, "bert")
    with pytest.raises(SystemExit):
        run("cat", "dog", "--model", tmp_path, "--reranker", tmp_path)
    assert "no trained head" in capsys.readouterr().err


@pytest.mark.hub
def test_the_published_models_find_the_recipe(run):
    assert re.search(r"bread\?\n.*Knead(.|\n)*Reranked:\n.*Knead", run())
