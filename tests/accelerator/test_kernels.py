"""What CUDA's kernels cannot take never reaches them, and the results stay those of the CPU."""

import copy
import re
from unittest import mock

import pytest
import torch

import maskedlayers as ml
from maskedlayers.core.attention import buckets, sdpa
from maskedlayers.core.runtime.devices import upload
from maskedlayers.functional import ctc_loss
from maskedlayers.models import GPT
from tests.accelerator.device import counting
from tests.cases import MASKS, close, results

HOLES = MASKS["holes"]
LAYERS = {
    "plain": lambda: ml.SelfAttention(8, 2),
    "grouped": lambda: ml.SelfAttention(8, 4, num_kv_heads=2),
    "window": lambda: ml.CausalSelfAttention(8, 4, num_kv_heads=2, window=5),
    "bias": lambda: ml.SelfAttention(8, 4, num_kv_heads=2, score_bias=ml.RelativePositionBias(4)),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def calls_of(layer, mask, device, x=None):
    """The calls of SDPA in a training step, whose results must be those of the CPU."""
    x = torch.randn(*mask.shape, 8) if x is None else x
    moved = copy.deepcopy(layer).to(device)
    with counting() as counts:
        found = results(lambda x: moved(x, mask.to(device)), moved, x.to(device))
    close(found, results(lambda x: layer(x, mask), layer, x), 1e-3)
    return counts.sdpa


@each_layer
@pytest.mark.parametrize("lengths", [[64, 9], [60, 2], [190, 130], [64, 64], [32, 32], [192]])
def test_no_masked_call_that_trains_is_64_modulo_128_wide(make, lengths, accelerator):
    calls = calls_of(make(), ml.lengths_to_mask(lengths), accelerator)
    widths = [size[2] % 128 for call in calls if call.mask for size in (call.query, call.key)]
    assert calls and 64 not in widths


def test_nor_is_one_after_a_cached_past(accelerator):
    layer, cache = ml.CausalSelfAttention(8, 2).to(accelerator), ml.KVCache()
    x = torch.randn(2, 192, 8).to(accelerator)
    with counting() as counts:
        chunks = [layer(chunk, cache=cache) for chunk in x.split(64, 1)]
    close(torch.cat(chunks, 1), layer(x))
    assert [(call.query[2], call.key[2]) for call in counts.sdpa[1:]] == [(80, 128), (80, 208)]


@pytest.mark.parametrize(("cudnn", "least", "most"), [(False, 0.4, 0.7), (True, 0.9, 1.1)])
def test_half_precision_computes_most_padded_scores_only_for_cudnn(
    cudnn, least, most, accelerator, monkeypatch
):
    monkeypatch.setattr(buckets, "prefers_cudnn", lambda device: cudnn)
    lengths = torch.linspace(96, 512, 32).long()  # They need 41% of the scores.
    v = torch.empty(0, dtype=torch.half, device=accelerator)
    sequences = ml.Layout(ml.lengths_to_mask(lengths)).to(accelerator).sequences
    for dim in (384, 768):
        planned, _ = buckets.plan_buckets(v, dim, sequences, sequences)
        parts = planned.split(torch.empty(sequences.size, device=accelerator))
        assert least < sum(part.numel() * part.shape[1] for part in parts) / (32 * 512**2) < most


@pytest.mark.parametrize("options", [{}, {"num_kv_heads": 1}, {"num_kv_heads": 1, "window": 20}])
def test_decoding_gives_sdpa_few_shapes_and_never_repeats_its_keys(options, accelerator):
    model = GPT(11, 8, num_heads=2, num_layers=1)
    model.layers[2].attention = ml.CausalSelfAttention(8, 2, **options)
    moved, prompts = copy.deepcopy(model).to(accelerator), range(10, 92, 9)
    with counting() as counts:
        for length in prompts:
            prompt = torch.randint(11, (1, length))
            found = ml.generate(moved, prompt.to(accelerator), max_new_tokens=64)
    close(found, ml.generate(model, prompt, max_new_tokens=64), 0)
    assert len(counts.sdpa) == 640 and len(set(counts.sdpa)) <= 30
    steps = [call for call in counts.sdpa if call.query[2] <= 2]
    assert {call.key[1] for call in steps} == {options.get("num_kv_heads", 2)}


@each_layer
@pytest.mark.parametrize("padding", ["full", "holes"])
def test_a_call_with_too_many_rows_is_split(make, padding, accelerator, monkeypatch):
    monkeypatch.setattr(sdpa, "MOST_ROWS", 3)
    calls = calls_of(make(), MASKS[padding].repeat(2, 1), accelerator)
    assert len(calls) > 1 and max(call.query[0] for call in calls) == 3


def test_where_only_the_bias_needs_a_gradient_the_queries_do_too(accelerator):
    layer = LAYERS["bias"]().requires_grad_(False)
    layer.score_bias.requires_grad_()
    moved, x = copy.deepcopy(layer).to(accelerator), torch.randn(5, 7, 8)
    with counting() as counts:
        moved(x.to(accelerator), HOLES.to(accelerator)).sin().sum().backward()
    layer(x, HOLES).sin().sum().backward()
    close(moved.score_bias.weight.grad, layer.score_bias.weight.grad)
    assert {call.gradients for call in counts.sdpa} == {(True, False, False, True)}


@pytest.mark.parametrize("kind", [ml.SelfAttention, ml.CausalSelfAttention])
def test_without_flash_sdpa_is_given_no_grouped_heads(kind, accelerator):
    layer = kind(32, 4, num_kv_heads=2).to(accelerator, torch.bfloat16)
    with counting() as counts:
        layer(torch.randn(2, 5, 32).to(accelerator, torch.bfloat16))
    assert [(call.enable_gqa, call.mask) for call in counts.sdpa] == [(False, None)]


@pytest.mark.parametrize("label", [-100, 0, 6])
def test_a_bad_ctc_label_fails_an_assertion(label, accelerator):
    log_probs, labels = torch.randn(1, 4, 6).log_softmax(-1), torch.tensor([[2, label]])
    with pytest.raises(RuntimeError, match="the blank, 0, or no class"):
        ctc_loss(log_probs.to(accelerator), labels.to(accelerator))


def test_only_an_upload_to_mps_blocks():
    values = mock.Mock(is_cpu=True)
    for kind in ("cuda", "mps"):
        upload(values, torch.device(kind))
    assert [call.kwargs["non_blocking"] for call in values.to.call_args_list] == [True, False]


def compiled_calls(layer, mask):
    """The attention calls in a graph compiled off the CPU, and their masks' shapes."""
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        layer.to("meta"), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    compiled(torch.empty(5, 7, 8, device="meta"), mask.to("meta"))
    nodes = [
        node for node in graphs[0].graph.nodes if re.search("attention|attend", str(node.target))
    ]
    masks = [node.args[3] and node.args[3].meta["example_value"].shape for node in nodes]
    return [node.target for node in nodes], masks


@pytest.mark.parametrize("mask", [HOLES, ml.Layout(HOLES)], ids=["tensor", "layout"])
def test_a_compiled_graph_with_dropout_calls_sdpa_with_a_mask_of_keys(mask):
    calls, masks = compiled_calls(ml.SelfAttention(8, 2, dropout=0.1), mask)
    assert (calls, masks) == ([torch.nn.functional.scaled_dot_product_attention], [(5, 1, 1, 7)])
