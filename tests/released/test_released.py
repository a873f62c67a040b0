"""What a release saved still loads, and gives the same outputs."""

import io
import lzma
from pathlib import Path

import pytest
import torch

import maskedlayers as ml
from tests.cases import close
from tests.released.make import MASK, TOKENS, models, output

FILES = sorted(Path(__file__).parent.glob("*.pt.xz"))


@pytest.fixture(params=FILES, ids=lambda file: file.name)
def saved(request):
    return torch.load(io.BytesIO(lzma.decompress(request.param.read_bytes())), weights_only=False)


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
def test_a_pickled_model_keeps_its_cache_and_our_functions(saved):
    holder = saved["holder"]
    assert holder.functions == [ml.zero_padding, ml.as_mask, ml.generate, ml.functional.masked_mean]
    rest = holder.gpt(TOKENS[:, 3:], MASK[:, 3:], cache=holder.cache)
    close(rest, saved["models"]["gpt"]["output"][:, 3:], 1e-5)
