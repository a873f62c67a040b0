"""`project`, `score_bias=` and `scale=`."""

import sys

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.core.attention import kernel
from maskedlayers.plot import record_attention
from tests.cases import CASES, DOCUMENTS, MASKS, close, poison, results

HOLES = MASKS["holes"]


class Table(nn.Module):
    """Not a function of the distance, only as large as the longest row, and blind at position 1."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, size, size))

    def forward(self, query, key):
        return self.weight[:, query][:, :, key].masked_fill(query[:, None] == 1, -torch.inf)


def by_definition(layer, x, causal):
    positions = torch.arange(len(x))
    q, k, v = layer.project(x, positions)
    scores = torch.einsum("qhd,khd->hqk", q, k) * 0.7 + layer.score_bias(positions, positions)
    distance = positions[:, None] - positions
    blocked = (causal & (distance < 0)) | (distance.abs() >= (layer.window or 99))
    weights = scores.masked_fill(blocked, -torch.inf).softmax(-1).nan_to_num(0)
    return layer.out_proj(torch.einsum("hqk,khd->qhd", weights, v).flatten(1)), weights


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 2])
def test_a_bias_and_a_scale_change_the_scores_on_every_path(causal, window, path, monkeypatch):
    monkeypatch.setattr(kernel, "MIN_BLOCK", 2)
    kind, mask = ml.CausalSelfAttention if causal else ml.SelfAttention, HOLES[:4]
    layer = kind(8, 2, scale=0.7, window=window, score_bias=Table(5))
    x = poison(torch.randn(4, 7, 8), mask)
    found, weights = results(lambda x: layer(x, mask), layer, x), layer.attention_weights(x, mask)
    for row in (0, 1, 3):
        real = mask[row]
        own = found["out"][row, real], weights[row][:, real][..., real]
        close(own, by_definition(layer, x[row, real], causal))
    assert all(each.isfinite().all() for each in found.values())
    assert found["score_bias.weight"].any()
    if causal:
        cache, chunks = ml.KVCache(), zip(x.split(3, 1), mask.split(3, 1), strict=True)
        close(torch.cat([layer(*chunk, cache=cache) for chunk in chunks], 1), found["out"])


def test_alibi_has_the_published_slopes():
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    for heads in (1, 6, 8, 12):
        theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
        close(-ml.ALiBi(heads)(torch.tensor([1]), torch.tensor([0])).flatten(), theirs, 1e-6)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_relative_buckets_are_t5s(bidirectional):
    from transformers.models.t5.modeling_t5 import T5Attention

    bias, positions = ml.RelativePositionBias(2, bidirectional=bidirectional), torch.arange(300)
    buckets = T5Attention._relative_position_bucket(positions - positions[:, None], bidirectional)
    close(bias(positions, positions), bias.weight[buckets].permute(2, 0, 1), 0)


def test_a_bias_of_the_wrong_shape_is_refused():
    for bias in (
        lambda q, k: q[:, None] - 1.0 * k,
        lambda q, k: (q[:, None] < k)[None],
        ml.ALiBi(3),
    ):
        with pytest.raises(ValueError, match="score_bias must return"):
            ml.SelfAttention(8, 2, score_bias=bias)(torch.randn(1, 3, 8))


@pytest.mark.parametrize("window", [sys.maxsize, 10**30])
def test_a_huge_window_is_no_window(window, path):
    plain, x = ml.CausalSelfAttention(8, 2), torch.randn(5, 7, 8)
    wide, cache = ml.CausalSelfAttention(8, 2, window=window), ml.KVCache(forget=True)
    wide.load_state_dict(plain.state_dict())
    chunks = zip(x.split(3, 1), HOLES.split(3, 1), strict=True)
    chunked = torch.cat([wide(*chunk, cache=cache) for chunk in chunks], 1)
    close((wide(x, HOLES), chunked), (plain(x, HOLES),) * 2)


def test_recorded_weights_of_documents_lie_in_their_slots(path):
    layer, ids, x = CASES["alibi"].build(), DOCUMENTS["gaps"], torch.randn(4, 7, 8)
    layout = ml.Layout(ids != 0, documents=ids)
    with record_attention(ml.MaskedSequential(layer)) as weights:
        ml.MaskedSequential(layer)(x, layout)
    close(weights["0"][2:3, :, 3:6, 3:6], layer.attention_weights(x[2:3, 3:6]))
    assert torch.equal(weights["0"][:, 0] > 0, ml.pairwise_mask(layout, causal=True))


def test_recording_follows_a_changed_input_and_refuses_what_it_cannot_know():
    class Scaled(ml.SelfAttention):
        def forward(self, x, mask=None):
            return super().forward(3 * x, mask)

    class Own(ml.SelfAttention):
        def forward(self, x, mask=None):
            return x

    x, layer = torch.randn(1, 4, 8), Scaled(8, 2)
    with record_attention(layer) as weights:
        layer(x)
    close(weights[""], layer.attention_weights(3 * x))
    for layer in (Own(8, 2), ml.SelfAttention(8, 2, dropout=0.1)):
        with record_attention(layer), pytest.raises(ValueError, match="cannot be known"):
            layer(x)


def test_a_subclass_may_have_a_scale_of_its_own():
    layer, x = ml.SelfAttention(8, 2), torch.randn(1, 4, 8)
    expected, layer.scale = layer(x), 0.1
    close(layer(x), expected, 0)


@pytest.mark.parametrize("way", ["eager", "cached", "compiled"])
def test_cross_attention_asks_its_bias_only_about_real_positions(way, path):
    layer, mask = ml.CrossAttention(8, 2, score_bias=Table(5)), HOLES[[0, 1, 3]]
    x, context, seen = torch.randn(3, 7, 8), torch.randn(3, 7, 8), ml.lengths_to_mask([2, 3, 1], 7)
    run = torch.compile(layer, fullgraph=True, backend="eager") if way == "compiled" else layer
    out = run(
        x, mask, context=context, context_mask=seen, cache=ml.KVCache() if way == "cached" else None
    )
    for row in range(3):
        close(
            out[row, mask[row]],
            layer(x[row, mask[row]][None], context=context[row, seen[row]][None])[0],
        )
