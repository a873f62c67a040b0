"""What a release saved still loads, and gives the same outputs.

Every release's saved files are here. The programs of the manual and the files of the models are
those of the last release, and of an older one only where they use the package in another way.
"""

import io
import lzma
import runpy
import sys
from pathlib import Path

import pytest
import torch

import maskedlayers as ml
from maskedlayers.core.runtime.modes import TORCH_VERSION
from tests.cases import close
from tests.released.make import (
    DOCUMENTS,
    MASK,
    TOKENS,
    context,
    models,
    output,
    skipping,
    skipping_output,
)

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("*.pt.xz"))
PROGRAMS = sorted(HERE.glob("*/programs/*.py"))


def load(file):
    if file in FILES[3:]:  # They hold models that this version of transformers pickled.
        pytest.importorskip("transformers", minversion="5.27")
    return torch.load(io.BytesIO(lzma.decompress(file.read_bytes())), weights_only=False)


@pytest.fixture(params=FILES, ids=lambda file: file.name)
def saved(request):
    return load(request.param)


@pytest.fixture(params=FILES[1:], ids=lambda file: file.name)
def since_layouts(request):
    return load(request.param)


@pytest.fixture(params=FILES[3:], ids=lambda file: file.name)
def since_skipping(request):
    return load(request.param)


def test_a_state_dict_loads_and_gives_the_same_outputs(saved, path):
    fresh = models()
    for name, each in saved["models"].items():
        fresh[name].load_state_dict(each["state"])
        close(output(fresh[name]), each["output"], 1e-5)


def test_a_pickled_model_gives_the_same_outputs_prints_and_reloads(saved, path):
    for each in saved["models"].values():
        model = each["model"]
        close(output(model), each["output"], 1e-5)
        assert repr(model).startswith(type(model).__name__)
        model.load_state_dict(each["state"])
        close(output(model), each["output"], 1e-5)


@pytest.mark.parametrize("name", ["gpt", "gpt2", "llama"])
def test_a_pickled_model_generates_as_a_new_one_does(saved, name):
    old, new = saved["models"][name]["model"], models()[name]
    new.load_state_dict(old.state_dict())
    close(*(ml.generate(model, TOKENS, MASK, max_new_tokens=3) for model in (old, new)), 0)


@torch.no_grad()
def test_a_pickled_block_has_the_attributes_of_later_releases(saved):
    blocks = [each for each in saved["models"]["gpt"]["model"].layers if hasattr(each, "attention")]
    assert [block.cross_attention for block in blocks] == [None]


def test_a_pickled_model_keeps_its_cache_and_our_functions(saved):
    holder = saved["holder"]
    assert holder.functions == [ml.zero_padding, ml.as_mask, ml.generate, ml.functional.masked_mean]
    rest = holder.gpt(TOKENS[:, 3:], MASK[:, 3:], cache=holder.cache)
    close(rest, saved["models"]["gpt"]["output"][:, 3:], 1e-5)


@pytest.mark.parametrize("name", ["streamer", "seq2seq", "t5", "llama3"])
@torch.no_grad()
def test_a_pickled_cache_goes_on_where_it_stopped(since_layouts, name):
    saved, cache = since_layouts["models"][name], since_layouts["caches"][name]
    cache.select([0, 1])
    rest = saved["model"](TOKENS[:, 3:], MASK[:, 3:], cache=cache, **context(saved["model"]))
    close(rest, saved["output"][:, 3:], 1e-5)
    assert cache.lengths.tolist() == [5, 3]


@torch.no_grad()
def test_a_pickled_cache_that_has_forgotten_goes_on(since_layouts):
    model = since_layouts["models"]["streamer"]["model"]
    whole = model(TOKENS.repeat(1, 11), MASK.repeat(1, 11))
    close(model(TOKENS, MASK, cache=since_layouts["long"]), whole[:, -5:], 1e-5)


def test_a_pickled_layout_is_a_new_one(since_layouts):
    model = since_layouts["models"]["windows"]["model"]
    new = [ml.Layout(MASK), ml.Layout(MASK | True), ml.Layout(MASK, documents=DOCUMENTS)]
    for layouts in zip(since_layouts["layouts"], new, strict=True):
        close(*((model(TOKENS, each), each.mask, each.lengths) for each in layouts), 0)
        assert layouts[0].to("meta").pack(TOKENS.to("meta")).shape == (layouts[1].mask.sum(),)


def test_a_pickled_layout_whose_mask_was_never_read_works(since_skipping):
    for name in ("windows", "gpt", "stack"):
        saved = since_skipping["models"][name]
        close(saved["model"](TOKENS, since_skipping["unread layout"]), saved["output"], 1e-5)


@pytest.mark.parametrize("file", FILES[4:], ids=lambda file: file.name)
def test_a_pickled_layout_keeps_its_max_tokens(file):
    saved = load(file)
    gpt, layout = saved["models"]["gpt"], saved["bounded layout"]
    close(gpt["model"](TOKENS, layout), gpt["output"], 1e-5)
    assert layout.pack(TOKENS).shape == (9,)


def test_a_model_that_was_saved_after_skip_padding_still_skips(since_skipping):
    fresh = skipping()
    for name, saved in since_skipping["skipping"].items():
        fresh[name].load_state_dict(saved["state"])
        for model in (saved["model"], fresh[name]):
            loss, logits = skipping_output(model)
            close((loss, logits), saved["output"], 1e-5)
            assert not logits[1, 2:6].any()


def test_every_public_name_unpickles_as_itself(since_layouts):
    for name, each in since_layouts["names"].items():
        assert each is getattr(ml, name, None) or each is getattr(ml.functional, name)


@pytest.mark.parametrize("file", PROGRAMS, ids=lambda file: f"{file.parts[-3]} {file.stem}")
def test_the_programs_of_a_released_manual_still_run(file, tmp_path, monkeypatch):
    if file.stem == "graphs" and TORCH_VERSION < (2, 7):
        pytest.skip("torch 2.6 cannot trace max_tokens")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # One imports a file that it wrote.
    monkeypatch.setitem(sys.modules, "my_encoder", None)
    del sys.modules["my_encoder"]
    assert "torch" in runpy.run_path(str(file))  # They hold assertions of their own.


@pytest.mark.parametrize("name", ["encoder", "gpt", "seq2seq"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("release", ["0.2.0", "0.5.0"])
def test_an_unedited_copy_of_a_released_model_file_equals_our_model(release, name, packed, path):
    ours = load(HERE / f"{release}.pt.xz")["models"][name]["model"]
    kind = runpy.run_path(str(HERE / f"{release}/models/{name}.py"))[type(ours).__name__]
    copied = kind(5, 4, num_heads=2, num_layers=1, max_length=8).eval()
    copied.load_state_dict(ours.state_dict())
    mask = ml.Layout(MASK, documents=DOCUMENTS) if packed else MASK
    inputs = {"context": TOKENS, "context_mask": mask} if name == "seq2seq" else {}
    for run in (copied, ml.MaskedSequential(copied)):
        close(run(TOKENS, mask, **inputs), ours(TOKENS, mask, **inputs), 1e-5)
    if name == "gpt":
        close(*(model(TOKENS, mask, target_mask=TOKENS > 1) for model in (copied, ours)), 1e-5)
    if name != "encoder" and not packed:
        options = {"max_new_tokens": 3, **inputs}
        close(*(ml.generate(model, TOKENS, MASK, **options) for model in (copied, ours)), 0)
