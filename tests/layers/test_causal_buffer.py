"""`causal_mask` is built once, then only read, and built again if a loader has spoiled it."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close

HOLES, TRIANGLE = MASKS["holes"], torch.ones(7, 7, dtype=torch.bool).tril()
SPOILERS = {
    "overwritten": lambda layer: layer.causal_mask[:4, :4].fill_(True),
    "expanded": lambda layer: setattr(layer, "causal_mask", torch.tensor(True).expand(7, 7)),
    "floats": lambda layer: setattr(layer, "causal_mask", torch.rand(7, 7)),
    "smaller": lambda layer: setattr(layer, "causal_mask", torch.ones(3, 3, dtype=bool)),
    "meta": lambda layer: setattr(layer, "causal_mask", layer.causal_mask.to("meta")),
    "registered": lambda layer: layer.register_buffer("causal_mask", ~TRIANGLE, persistent=False),
    "replaced in inference mode": torch.inference_mode()(
        lambda layer: setattr(layer, "causal_mask", ~layer.causal_mask)
    ),
    "overwritten in inference mode": torch.inference_mode()(
        lambda layer: layer.causal_mask.fill_(True)
    ),
}
each_spoiler = pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)


def make(cached_length=7):
    return ml.CausalSelfAttention(8, 2, cached_length=cached_length)


def explicit_mask_calls(layer, x):
    cache = ml.KVCache()
    chunks = torch.cat([layer(chunk, cache=cache) for chunk in x.split(4, 1)], 1)
    return layer(x, HOLES), layer.attention_weights(x, HOLES), chunks


def without_a_buffer(layer, x):
    twin = make(cached_length=0)
    twin.load_state_dict(layer.state_dict())
    return explicit_mask_calls(twin, x)


def assert_right_and_then_only_read(layer, source):
    x = torch.randn(5, 7, 8)
    close(explicit_mask_calls(layer, x), without_a_buffer(source, x), 1e-6)
    buffer, version = layer.causal_mask, layer.causal_mask._version
    explicit_mask_calls(layer, x)
    assert layer.causal_mask is buffer
    assert buffer._version == version
    assert torch.equal(buffer, TRIANGLE)
    assert "causal_mask" not in layer.state_dict()


def test_the_buffer_is_built_with_the_layer_and_no_call_writes_to_it(path):
    layer = make()
    buffer, version = layer.causal_mask, layer.causal_mask._version
    assert torch.equal(buffer, TRIANGLE)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_right_and_then_only_read(layer, layer)
    layer.load_state_dict(make().state_dict())
    explicit_mask_calls(layer.double(), torch.randn(5, 7, 8).double())
    assert layer.causal_mask is buffer
    assert buffer._version == version


@each_spoiler
def test_a_spoiled_buffer_is_built_again(spoil, path):
    spoil(layer := make())
    assert_right_and_then_only_read(layer, layer)


@each_spoiler
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_of_a_spoiled_layer_is_right(spoil, duplicate):
    spoil(layer := make())
    assert_right_and_then_only_read(duplicate(layer), layer)


@pytest.mark.parametrize("loader", ["to_empty", "assign", "each tensor"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_kind_of_loader_leaves_a_right_buffer(loader, mode):
    source = make()
    with mode():
        with torch.device("meta"):
            layer = make()
        if loader == "to_empty":
            layer.to_empty(device="cpu").load_state_dict(source.state_dict())
        elif loader == "assign":
            layer.load_state_dict(source.state_dict(), assign=True)
        else:  # As transformers and accelerate load.
            for name, weight in source.named_parameters():
                owner, _, leaf = name.rpartition(".")
                setattr(layer.get_submodule(owner), leaf, weight)
            layer._buffers["causal_mask"] = ~TRIANGLE
        assert_right_and_then_only_read(layer, source)


def test_a_buffer_that_was_rebuilt_in_inference_mode_serves_training():
    layer, x = make(), torch.randn(5, 7, 8, requires_grad=True)
    layer.causal_mask.fill_(True)
    with torch.inference_mode():
        explicit_mask_calls(layer, x)
    runs = explicit_mask_calls(layer, x), without_a_buffer(layer, x)
    close(*(torch.autograd.grad(run[2].sin().sum(), x) for run in runs))


def test_overwriting_the_buffer_before_the_backward_pass_changes_no_gradient():
    layer, x = make(), torch.randn(5, 7, 8, requires_grad=True)
    runs = explicit_mask_calls(layer, x), without_a_buffer(layer, x)
    layer.causal_mask.fill_(True)
    close(*(torch.autograd.grad(run[1].sin().sum() + run[2].sum(), x) for run in runs))


def test_threads_that_all_find_it_spoiled_are_all_right():
    layer, x, start = make(), torch.randn(5, 7, 8), threading.Barrier(4)

    def serve(_):
        start.wait(60)
        return explicit_mask_calls(layer, x)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            layer.causal_mask.fill_(True)
            close(list(pool.map(serve, range(4))), [without_a_buffer(layer, x)] * 4, 1e-6)
    assert_right_and_then_only_read(layer, layer)


def test_the_buffer_is_used_but_neither_saved_nor_a_limit(monkeypatch):
    layer, x = ml.CausalSelfAttention(8, 2, cached_length=7), torch.randn(2, 9, 8)
    assert list(dict(layer.named_buffers())) == ["causal_mask"]
    assert "causal_mask" not in layer.state_dict()
    sdpa, cache, given = nn.functional.scaled_dot_product_attention, ml.KVCache(), []
    monkeypatch.setattr(
        nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **kwargs: given.append(args[3]) or sdpa(*args, **kwargs),
    )
    close(torch.cat([layer(chunk, cache=cache) for chunk in x.split(3, 1)], 1), layer(x))
    memory = [mask.untyped_storage().data_ptr() for mask in given if mask is not None]
    assert [each == layer.causal_mask.data_ptr() for each in memory] == [True, False]
    assert layer.causal_mask.shape == (7, 7)


def test_a_buffer_that_was_averaged_through_its_data_is_built_anew():
    layer, x, cache = ml.CausalSelfAttention(8, 2), torch.randn(2, 6, 8), ml.KVCache()
    for buffer in layer.buffers():
        buffer.data = 0.9 * buffer.data + 0.1 * buffer.data
    close(torch.cat([layer(chunk, cache=cache) for chunk in x.split(3, 1)], 1), layer(x))
    close(layer.causal_mask, ml.causal_mask(512), 0)
    assert layer.causal_mask.dtype == torch.bool
