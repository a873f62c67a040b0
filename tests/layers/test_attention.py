import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.core.attention import kernel
from tests.cases import MASKS, close, masks, poison, results

HOLES = MASKS["holes"]


def reference(layer, x, context, *, causal=False, window=None, base=None):
    """One unpadded row, from the definitions. Returns the output and the weights."""
    q = layer.q_proj(x).unflatten(-1, (-1, layer.head_dim))
    k, v = (p(context).unflatten(-1, (-1, layer.head_dim)) for p in (layer.k_proj, layer.v_proj))
    if base:  # Features i and i + half are one complex number, turned by position * frequency.
        half = layer.head_dim // 2
        angle = torch.arange(len(x))[:, None, None] * base ** -(torch.arange(half).double() / half)
        q, k = (torch.complex(t[..., :half], t[..., half:]) * (1j * angle).exp() for t in (q, k))
        q, k = (torch.cat([t.real, t.imag], -1) for t in (q, k))
    shared = torch.arange(layer.num_heads) // (layer.num_heads // layer.num_kv_heads)
    scores = torch.einsum("qhd,khd->hqk", q, k[:, shared]) / layer.head_dim**0.5
    distance = torch.arange(len(x))[:, None] - torch.arange(len(context))
    blocked = (causal & (distance < 0)) | (distance.abs() >= (window or torch.inf))
    weights = scores.masked_fill(blocked, -torch.inf).softmax(-1)
    return layer.out_proj(torch.einsum("hqk,khd->qhd", weights, v[:, shared]).flatten(1)), weights


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 3, 5])
@pytest.mark.parametrize(("kv_heads", "base"), [(4, None), (2, 100.0)])
def test_self_attention_matches_the_maths(causal, window, kv_heads, base, path, monkeypatch):
    monkeypatch.setattr(kernel, "MIN_BLOCK", 4)
    kind, rotary = ml.CausalSelfAttention if causal else ml.SelfAttention, None
    rotary = base and ml.RotaryEmbedding(6, base=base)
    layer = kind(10, 4, head_dim=6, num_kv_heads=kv_heads, window=window, rotary=rotary).double()
    mask = torch.rand(3, 23) < torch.tensor([[1.1], [0.7], [0.2]])
    x = poison(torch.randn(3, 23, 10).double(), mask)
    out, weights = layer(x, mask), layer.attention_weights(x, mask)
    for row, real in enumerate(mask):
        tokens = x[row, real]
        expected = reference(layer, tokens, tokens, causal=causal, window=window, base=base)
        close((out[row, real], weights[row][:, real][..., real]), expected, 1e-12)
    assert not weights.transpose(0, 1)[:, ~ml.pairwise_mask(mask)].any()


def test_cross_attention_matches_the_maths_and_gives_zeros_for_an_empty_context(path):
    layer = ml.CrossAttention(8, 4, context_dim=5, num_kv_heads=2).double()
    mask, seen = masks("101", "000", "111", "011"), masks("01101", "11111", "00000", "10000")
    x, context = poison(torch.randn(4, 3, 8).double(), mask), torch.randn(4, 5, 5).double()
    given = {"context": poison(context, seen).requires_grad_(), "context_mask": seen}
    out, weights = layer(x, mask, **given), layer.attention_weights(x, mask, **given)
    for row in (0, 3):
        actual = out[row, mask[row]], weights[row][:, mask[row]][..., seen[row]]
        close(actual, reference(layer, x[row, mask[row]], context[row, seen[row]]), 1e-12)
    assert not out[1:3].any()
    assert not weights[1:3].any()
    out.sum().backward()
    assert not given["context"].grad[~seen].any()
    assert all(p.grad.isfinite().all() for p in layer.parameters())
    assert not layer(x, mask, context=context[:, :0]).any()
    with pytest.raises(ValueError, match="4 sequences but context has 1"):
        layer(x, mask, context=context[:1])


@pytest.mark.parametrize("chunks", [[3], [2, 1], [1, 2], [1, 1, 1]])
def test_equal_scores_give_a_running_mean(chunks):
    layer, cache = ml.CausalSelfAttention(1, 1, bias=False), ml.KVCache()
    for projection, value in zip(layer.children(), (0, 0, 1, 1), strict=True):
        nn.init.constant_(projection.weight, value)
    x = torch.tensor([[[3.0], [6.0], [9.0]]])
    out = torch.cat([layer(chunk, cache=cache) for chunk in x.split(chunks, dim=1)], dim=1)
    close(out.flatten().tolist(), [3, 4.5, 6], 1e-6)


@pytest.mark.parametrize("kind", [ml.SelfAttention, ml.CausalSelfAttention])
def test_dropout_acts_in_training_only_and_lets_no_padding_in(kind, path):
    layer, x = kind(8, 2, dropout=0.5), poison(torch.randn(5, 7, 8), HOLES)
    assert not torch.equal(layer(x, HOLES), layer(x, HOLES))
    assert all(t.isfinite().all() for t in results(lambda x: layer(x, HOLES), layer, x).values())
    assert torch.equal(layer.eval()(x, HOLES), layer(x, HOLES))


def test_no_kernel_is_handed_a_query_without_a_key(path, monkeypatch):
    sdpa, seen = nn.functional.scaled_dot_product_attention, []

    def spy(q, k, v, allowed, *args, **kwargs):
        seen.append(allowed is None or bool(allowed.any(-1).all()))
        return sdpa(q, k, v, allowed, *args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", spy)
    x, cache = torch.randn(5, 7, 8), ml.KVCache()
    ml.SelfAttention(8, 2)(x, HOLES)
    layer = ml.CausalSelfAttention(8, 2, window=2)
    for chunk in zip(x.split(2, 1), HOLES.split(2, 1), strict=True):
        layer(*chunk, cache=cache)
    assert seen
    assert all(seen)


def test_rotary_angles_survive_casting_the_model():
    q, positions = torch.ones(1, 1, 64), torch.tensor([2047])
    rounded, _ = ml.RotaryEmbedding(64).bfloat16()(q.bfloat16(), q.bfloat16(), positions)
    close(rounded, ml.RotaryEmbedding(64)(q.double(), q.double(), positions)[0], 0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 3}, "dim=8 is not divisible by num_heads=3"),
        ({"num_heads": 0}, "num_heads must be at least 1"),
        ({"num_heads": 2.0}, "num_heads must be an integer"),
        ({"num_kv_heads": 3}, "num_kv_heads=3 must divide num_heads=2"),
        ({"window": 0}, "window must be at least 1"),
        ({"dropout": 2}, "dropout must be"),
        ({"cached_length": 10**6}, "at most 32768, got 1000000"),
        ({"cached_length": 32_769}, "at most 32768"),
        ({"cached_length": -1}, "at least 0"),
        ({"rotary": ml.RotaryEmbedding(8)}, r"RotaryEmbedding\(4\)"),
        ({"rotary": True}, r"RotaryEmbedding\(4\)"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ml.CausalSelfAttention(8, **{"num_heads": 2, **options})


@pytest.mark.parametrize("target", ["instance", "class"])
def test_a_project_that_is_assigned_later_is_given_the_positions(target, monkeypatch):
    def project(*args):
        seen.append(args[-1].tolist())
        return own(layer, *args[-2:])

    layer, own, seen = ml.CausalSelfAttention(8, 2), ml.SelfAttention.project, []
    monkeypatch.setattr(layer if target == "instance" else ml.SelfAttention, "project", project)
    cache = ml.KVCache()
    for _ in range(2):
        layer(torch.randn(1, 3, 8), torch.tensor([[1, 0, 1]]), cache=cache)
    assert seen == [[0, 1], [2, 3]]
