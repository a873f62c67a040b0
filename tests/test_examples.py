"""Each example, run as a script. Those for published models get tiny local ones."""

import importlib
import io
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import maskedlayers as ml
from tests.cases import on_two_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"
CHINESE = "".join(f"第{n}天，山上的雨停了，河里的水很清。\n" for n in range(40))


@pytest.fixture
def run(capsys, monkeypatch):
    def run(name, *arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def local_model(folder, name, auto, max_length=64):
    """A random model with a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 257}
    config = transformers.AutoConfig.for_model(name, max_position_embeddings=max_length, **sizes)
    auto.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("name", sorted(file.stem for file in EXAMPLES.glob("*.py")))
def test_every_example_has_help(name, run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(name, "--help")
    assert capsys.readouterr().out.startswith("usage:")


def test_the_encoder_learns_and_needs_its_mask(run):
    _, *scores = percentages(run("train_encoder", "--steps", 150))
    assert scores[0] == scores[2] == scores[4] > 90
    assert scores[5] < scores[4] - 10


def test_the_encoders_steps_can_be_imported_and_given_other_data(capsys):
    example = importlib.import_module("train_encoder")
    assert capsys.readouterr() == ("", "")
    model, data = example.make_model(7, 3), [([1, 6], 0), ([2], 1), ([3, 3, 5], 2)]
    example.train(model, data, steps=20)
    assert example.accuracy(model, data) == 1


def test_the_gpts_steps_can_be_imported_and_given_other_data(capsys):
    example = importlib.import_module("train_gpt")
    assert capsys.readouterr() == ("", "")
    model, (tokens, mask) = example.make_model(6), ml.pad_batch([[1, 5, 2], [3, 4]])
    example.train(model, lambda: [tokens, mask, mask], steps=30)
    assert ml.generate(model, tokens[:1, :1], max_new_tokens=2)[0].tolist() == [[5, 2]]


def test_the_encoder_reads_files_as_users_save_them(run, tmp_path):
    texts = [CHINESE, "".join(f"On day {n} the café was shut.\n" for n in range(40))]
    files, outputs = [tmp_path / "a.txt", tmp_path / "b.txt"], []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", " \r\n\r\n")):
        for file, text in zip(files, texts, strict=True):
            file.write_bytes(text.replace("\n", newline).encode(encoding))
        outputs.append(run("train_encoder", "--steps", 20, "--text", *files))
    assert outputs[0] == outputs[1]
    assert percentages(outputs[0])[1] == 100
    for content, message in [
        (CHINESE.encode("gbk"), "UTF-8"),
        (b"", "at least 5"),
        (b"a " * 600, "line 1"),
    ]:
        files[0].write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            run("train_encoder", "--text", *files)


@pytest.mark.weekly
@pytest.mark.parametrize("name", ["train_gpt", "train_seq2seq"])
def test_it_learns_its_toy_task(name, run):
    assert percentages(run(name))[0] >= 99


@pytest.mark.parametrize("name", ["train_gpt", "train_seq2seq"])
def test_after_a_few_steps_it_reports_that_it_has_not_learned_it(name, run):
    assert percentages(run(name, "--steps", 3))[0] < 50


def test_the_gpt_trains_on_chinese_and_keeps_its_weights(run, tmp_path):
    text, weights = tmp_path / "text.txt", tmp_path / "weights.pt"
    text.write_bytes(CHINESE.replace("\n", "\r\n").encode("utf-8-sig"))
    trained = run("train_gpt", "--text", text, "--steps", 40, "--save", weights)
    assert "山上的雨" in trained
    assert run("train_gpt", "--text", text, "--load", weights) == trained
    with pytest.raises(SystemExit, match="never saw"):
        run("train_gpt", "--load", weights)
    with pytest.raises(SystemExit, match="written by --save"):
        run("train_gpt", "--load", text)


def test_the_gpt_stops_before_it_learns_a_short_text_by_heart(run, tmp_path):
    text = tmp_path / "noise.txt"
    text.write_text("".join(map(chr, torch.randint(97, 123, (600,)).tolist())))
    out = run("train_gpt", "--text", text)
    assert int(re.search(r"stopped at step (\d+)", out)[1]) <= 200
    assert float(re.search(r"held-out loss: ([\d.]+)", out)[1]) < math.log(26) + 0.5


def test_the_custom_layer_stacks_and_learns(run):
    out = run("custom_layer")
    assert re.search(r"SqueezeExcite: \S+ +\[8, \d+, 32\]", out)
    assert percentages(out)[0] > 90


def test_only_the_masked_time_series_model_agrees_with_itself(run):
    assert re.findall(r"they (\w+)", run("train_timeseries", "--steps", 30)) == ["agree", "differ"]


def test_the_leak_is_found_as_the_docs_show(run):
    report, verdict = run("find_the_leak").split("\n\n")
    assert verdict == "FixedClassifier passes.\n"
    assert "First to leak: 'norm' (BatchNorm1d)" in report
    assert report.splitlines()[1] in (EXAMPLES.parent / "docs" / "debugging.md").read_text("utf-8")


def test_training_under_torchrun():
    assert float(on_two_ranks(EXAMPLES / "train_distributed.py").split()[-1]) < 0.5


def test_completing_a_batch_equals_completing_each_prompt(run, tmp_path):
    local_model(tmp_path, "llama", transformers.AutoModelForCausalLM)
    options = ["--model", tmp_path, "--temperature", 0]
    apart = [run("complete", prompt, *options) for prompt in ("A long one", "B")]
    assert run("complete", "A long one", "B", *options) == "".join(apart)


def test_packed_fine_tuning_has_the_loss_of_each_pair_alone(run, tmp_path):
    local_model(tmp_path, "llama", transformers.AutoModelForCausalLM, max_length=128)
    out = run("finetune_packed", "--model", tmp_path, "--steps", 5)
    before, before_alone, after, after_alone = map(float, re.findall(r"\d+\.\d+", out))
    assert (before, after) == pytest.approx((before_alone, after_alone), abs=2e-4)
    assert after < before


@pytest.mark.filterwarnings("ignore")
def test_fine_tuning_with_skip_padding_checks_itself_and_trains(run, tmp_path):
    local_model(tmp_path, "bert", transformers.AutoModel, max_length=512)
    transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="<end>").save_pretrained(
        tmp_path
    )
    out = run("finetune_skipping", "--model", tmp_path, "--steps", 2)
    assert 0 < percentages(out)[0] < 50 and "Held-out accuracy" in out


def test_live_streams_equal_the_offline_result(run):
    out = run("stream_audio", "--steps", 60)
    assert min(percentages(out)) > 80
    assert [float(gap) < 1e-4 for gap in re.findall(r"differ by (\S+)", out)] == [True] * 4


def test_custom_attention_runs_in_an_ascii_locale():
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    out = subprocess.check_output(
        [sys.executable, EXAMPLES / "custom_attention.py"], env=ascii_only
    )
    assert re.search(r"no leak.*└─QKNormAttention: \S+ +\[3, 6, 32\]", out.decode(), re.DOTALL)


def test_chat_prints_whole_characters_and_reads_no_turn_twice(run, tmp_path, monkeypatch):
    tokenizer = local_model(tmp_path, "llama", transformers.AutoModelForCausalLM, max_length=30)
    reply, prompts, stream = tokenizer.encode("好🙂<end>"), [], ml.stream

    def scripted(model, prompt, **options):
        def say_reply(logits, tokens, mask):
            next_id = torch.tensor([reply[tokens.shape[1] - prompt.shape[1]]])
            return torch.nn.functional.one_hot(next_id, 257).log()

        prompts.append(tokenizer.decode(prompt[0]))
        return stream(model, prompt, edit_logits=say_reply, **options)

    monkeypatch.setattr(ml, "stream", scripted)
    out = run("chat", "--model", tmp_path, stdin="hi\nmore\nand more\n")
    assert prompts == ["hi<end>", "more<end>"]
    assert out.count("bot> 好🙂\n") == 2
    assert "context of 30 tokens is full" in out


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("complete", r"Tyger Tyger,.+"),
        ("finetune_packed", r"after: packed loss 0\."),
        ("finetune_skipping", r"Held-out accuracy: (9\d|100)%"),
        ("chat", r"bot> .*Paris"),
    ],
)
def test_the_published_models_make_sense(name, expected, run):
    assert re.search(expected, run(name, stdin="What is the capital of France?\n"))
