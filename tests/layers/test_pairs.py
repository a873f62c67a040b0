"""A mask and a bias for each pair of tokens. The case "pairs" puts them through the contract."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import maskedlayers as ml
from maskedlayers.convert import from_torch
from maskedlayers.core.attention import kernel
from maskedlayers.functional import masked_softmax
from maskedlayers.plot import record_attention
from maskedlayers.testing import LeakError, check_causal, check_documents, check_padding
from tests.cases import DOCUMENTS, MASKS, close, poison

HOLES, GAPS = MASKS["holes"], DOCUMENTS["gaps"]
BATCHES = {
    "full": lambda: ml.Layout(MASKS["full"]),
    "holes": lambda: ml.Layout(HOLES),
    "max_tokens": lambda: ml.Layout(HOLES, max_tokens=21),
    "documents": lambda: ml.Layout(GAPS != 0, documents=GAPS),
}
each_batch = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)


def inputs(layout, heads=2):
    """`x`, an integer mask and a bias, with the worst in every entry that must not be used."""
    used = ml.pairwise_mask(layout)
    x = poison(torch.randn(*layout.shape, 8), layout.mask)
    allowed = (torch.rand(used.shape) < 0.6).long().masked_fill(~used, -100)
    bias = torch.randn(*used.shape, heads).masked_fill(~used[..., None], torch.nan)
    return x, {"pair_mask": allowed, "pair_bias": bias.requires_grad_()}


def by_hand(layer, x, layout, pair_mask=None, pair_bias=None):
    """The output and the weights, from the formula on whole rows."""
    x, causal = ml.zero_padding(x, layout), isinstance(layer, ml.CausalSelfAttention)
    q, k, v = (
        part(x).unflatten(2, (2, 4)).transpose(1, 2)
        for part in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    allowed, scores = ml.pairwise_mask(layout, causal=causal), q @ k.mT / 2
    positions = ml.token_positions(layout)
    allowed &= (positions[:, :, None] - positions[:, None]).abs() < (layer.window or 99)
    if pair_mask is not None:
        allowed &= pair_mask == 1
    if pair_bias is not None:
        scores = scores + pair_bias.movedim(3, 1)
    weights = masked_softmax(scores, allowed[:, None])
    out = layer.out_proj((weights @ v).transpose(1, 2).flatten(2))
    return ml.zero_padding(out, layout), weights


@each_batch
@pytest.mark.parametrize("kind", [ml.SelfAttention, ml.CausalSelfAttention])
@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(
    "names", [["pair_mask"], ["pair_bias"], ["pair_mask", "pair_bias"]], ids=str
)
def test_it_is_the_formula(batch, kind, window, names, device, monkeypatch):
    monkeypatch.setattr(kernel, "MIN_BLOCK", 2)  # So the window is computed in blocks.
    layer, layout = kind(8, 2, window=window), batch()
    x, pairs = inputs(layout)
    pairs, leaves = {name: pairs[name] for name in names}, [pairs["pair_bias"], x.requires_grad_()]
    moved, there = copy.deepcopy(layer).to(device), {k: v.to(device) for k, v in pairs.items()}
    given = x.to(device), layout.to(device)
    found = moved(*given, **there), moved.attention_weights(*given, **there)
    expected = by_hand(layer, x, layout, **pairs)
    close(found, expected)
    outs = found[0].sin().sum(), expected[0].sin().sum()
    close(*(torch.autograd.grad(out, leaves, materialize_grads=True) for out in outs))


def test_it_is_torchs_attn_mask():
    source = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    x, bias = torch.randn(3, 5, 8), torch.randn(3, 5, 5, 2)
    expected = source(x, bias.permute(0, 3, 1, 2).flatten(0, 1))
    close(from_torch(source, causal=False)(x, pair_bias=bias), expected)


@pytest.mark.parametrize("how", ["pair_mask", "pair_bias", "score_bias"])
def test_a_query_with_no_key_gives_the_bias_of_out_proj(how):
    def never(query, key):
        return torch.full((1, len(query), len(key)), -torch.inf)

    layer = ml.SelfAttention(8, 2, score_bias=never if how == "score_bias" else None)
    blocked = {"pair_mask": torch.zeros(5, 7, 7).bool(), "pair_bias": torch.zeros(5, 7, 7).log()}
    x, pairs = torch.randn(5, 7, 8), {how: blocked[how]} if how in blocked else {}
    close(layer(x, HOLES, **pairs)[HOLES], layer.out_proj.bias.expand(int(HOLES.sum()), 8), 0)
    assert not layer.attention_weights(x, HOLES, **pairs).any()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.calls.append((func, args, out))
        return out


def test_a_stack_gathers_once_and_copies_nothing_of_the_full_size():
    stack = ml.MaskedSequential(*(ml.EncoderBlock(8, 2) for _ in range(3)))
    mask, table = ml.lengths_to_mask([200] + [30] * 15 + [3] * 16), torch.randn(2, 200, 200)
    bias, allowed = table.movedim(0, 2).expand(32, -1, -1, -1), (table[0] > 0).expand(32, -1, -1)
    with Operators() as seen:
        stack(torch.randn(32, 200, 8), mask, pair_mask=allowed, pair_bias=bias)
    for given in (bias, allowed):
        assert sum(args[0] is given for _, args, _ in seen.calls if args) == 1
    outs = [x for *_, out in seen.calls for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
    assert max(x.numel() for x in outs) < 32 * 200 * 200 / 4


def test_hooks_checkpoints_and_recording_change_no_gradient():
    def gradient():
        return torch.autograd.grad(stack(x, HOLES, **pairs).sin().sum(), pairs["pair_bias"])

    stack = ml.MaskedSequential(*(ml.EncoderBlock(8, 2) for _ in range(3)))
    (x, pairs), seen = inputs(ml.Layout(HOLES)), []
    expected = gradient()
    with record_attention(stack[0]) as weights:
        close(gradient(), expected)
    assert not weights["attention"].movedim(1, 3)[pairs["pair_mask"] != 1].any()
    stack[1].register_forward_pre_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    stack[2] = checkpoint_wrapper(stack[2])
    close(gradient(), expected)
    assert seen[0]["pair_bias"] is pairs["pair_bias"]


def test_with_no_real_token_the_bias_stays_in_the_graph(path):
    x, pairs = inputs(ml.Layout(HOLES & False))
    out = ml.EncoderBlock(8, 2)(x, HOLES & False, **pairs)
    assert not torch.autograd.grad(out.sum(), pairs["pair_bias"])[0].any()


def test_pairs_keep_attention_from_flash(flash_calls, device):
    layer, allowed = ml.SelfAttention(16, 2).to(device, torch.half), ml.pairwise_mask(HOLES)
    x, mask = torch.randn(5, 7, 16).to(device, torch.half), HOLES.to(device)
    found = layer(x, mask, pair_mask=allowed.to(device))
    assert flash_calls == []
    close(found, layer(x, mask), 1e-2)


BAD = [
    ("pair_bias", torch.zeros(5, 2, 7, 7), "pair_bias must start with.*permute"),
    ("pair_mask", ml.causal_mask(7), "pair_mask must start with.*expand"),
    ("pair_mask", ml.causal_mask(7)[None], "pair_mask must start with.*expand"),
    ("pair_bias", torch.zeros(5, 7, 7, 3), r"pair_bias must be .* 2 or 1\)"),
    ("pair_bias", torch.ones(5, 7, 7).bool(), "pair_bias must be floats.*as pair_mask"),
    ("pair_mask", torch.ones(5, 7, 7).tril().log(), "got -inf.*additive.*as pair_bias"),
    ("pair_mask", [[1]], "pair_mask must be a tensor"),
    ("pair_bias", torch.zeros(5, 7, 7, device="meta"), "pair_bias is on meta"),
]


@pytest.mark.parametrize(("name", "value", "message"), BAD)
def test_bad_pairs_are_refused_with_the_keyword_and_the_fix(name, value, message):
    for layer in (ml.SelfAttention(8, 2), ml.MaskedSequential(ml.DecoderBlock(8, 2))):
        with pytest.raises((TypeError, ValueError), match=message):
            layer(torch.randn(5, 7, 8), HOLES, **{name: value})


class Neighbours(ml.MaskedLayer):
    """A user's layer, which sums each token's neighbours in a graph."""

    per_pair = ("edges",)

    def forward(self, x, mask=None, *, edges, cache=None):
        return edges.where(ml.pairwise_mask(ml.as_mask(mask, x)), 0) @ ml.zero_padding(x, mask)


def test_a_cache_and_a_change_of_length_refuse_pairs():
    x, pairs, cache = torch.randn(5, 7, 8), torch.ones(5, 7, 7), ml.KVCache()
    for layer, name in ((ml.DecoderBlock(8, 2), "pair_mask"), (Neighbours(), "edges")):
        with pytest.raises(ValueError, match=f"{name} cannot be used with a cache"):
            layer(x, cache=cache, **{name: pairs})
        with pytest.raises(ValueError, match=f"{name} is laid out as the input was"):
            ml.MaskedSequential(ml.MaskedMaxPool1d(2), layer)(x, HOLES, **{name: pairs})
    assert cache.lengths.tolist() == []


@pytest.mark.parametrize("base", [ml.SelfAttention, ml.EncoderBlock, ml.Residual])
def test_a_subclass_takes_the_pairs_or_refuses_them(base):
    class Deaf(base):
        def forward(self, x, mask=None):
            return super().forward(x, mask)

    class Passing(base):
        def forward(self, x, mask=None, **kwargs):
            return super().forward(x, mask, **kwargs)

    layout = BATCHES["documents"]()
    (x, pairs), first = inputs(layout), ml.EncoderBlock(8, 2)
    layer = base(ml.SelfAttention(8, 2)) if base is ml.Residual else base(8, 2)
    stack = ml.MaskedSequential(first, layer)
    expected = stack(x, layout, **pairs)
    layer.__class__ = Passing
    close(stack(x, layout, **pairs), expected)
    layer.__class__ = Deaf
    for run in (layer, stack):
        with pytest.raises(TypeError, match=r"Deaf.forward cannot take pair_bias.*\*\*kwargs"):
            run(x, layout, pair_bias=pairs["pair_bias"])
    close(stack(x, layout, pair_mask=None), stack(x, layout))


@each_batch
def test_a_users_layer_gets_each_sequences_own_pairs(batch):
    layout = batch()
    x, pairs = inputs(layout, heads=1)
    edges = pairs["pair_bias"][..., 0]
    expected = edges.where(ml.pairwise_mask(layout), 0) @ ml.zero_padding(x, layout)
    for layer in (Neighbours(), ml.MaskedSequential(nn.Identity(), Neighbours())):
        close(layer(x, layout, edges=edges), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32], ids=str)
def test_the_checks_pass_our_layers(dtype):
    stack = ml.MaskedSequential(ml.DecoderBlock(8, 2), ml.DecoderBlock(8, 2))
    x, bias = torch.randn(4, 7, 8), torch.randn(4, 7, 7, 2)
    pairs = {
        "pair_mask": (bias[..., 0] > 0).to(dtype),
        "pair_bias": bias.where(bias < 1, -torch.inf),
    }
    check_padding(stack, x, GAPS != 0, per_pair=pairs, strict=True)
    check_causal(stack, x, GAPS != 0, per_pair=pairs)
    check_documents(stack, x, GAPS, per_pair=pairs)


def test_the_checks_find_a_layer_that_reads_pairs_which_are_not_its_own():
    class Degrees(ml.MaskedLayer):
        takes_layout, per_pair = True, ("edges",)

        def forward(self, x, mask=None, *, edges):
            return ml.zero_padding(ml.zero_padding(x, mask) + edges.sum(2, keepdim=True), mask)

    model, x = ml.MaskedSequential(nn.Linear(8, 8), Degrees()), torch.randn(4, 7, 8)
    pairs = {"edges": torch.rand(4, 7, 7) * ml.pairwise_mask(BATCHES["documents"]())}
    check_padding(Neighbours(), x, GAPS != 0, per_pair=pairs, strict=True)
    check_documents(Neighbours(), x, GAPS, per_pair=pairs)
    for check, batch in ((check_padding, GAPS != 0), (check_causal, None), (check_documents, GAPS)):
        with pytest.raises(LeakError) as caught:
            check(model, x, batch, per_pair=pairs)
        assert caught.value.culprit == "1"
    with pytest.raises(ValueError, match=r"per_pair\['edges'\] must have an entry for each pair"):
        check_padding(model, x, GAPS != 0, per_pair={"edges": x})


def test_qk_norm_is_that_of_qwen3():
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.Qwen3Config(attn_implementation="sdpa", **sizes)
    family = transformers.models.qwen3.modeling_qwen3
    source, x = family.Qwen3Attention(config, 0), torch.randn(2, 9, 16)
    for norm in (source.q_norm, source.k_norm):
        nn.init.uniform_(norm.weight, 0.2, 3)
    options = {"rotary": ml.RotaryEmbedding(8), "qk_norm": nn.RMSNorm(8, config.rms_norm_eps)}
    layer = ml.CausalSelfAttention(16, 4, num_kv_heads=2, head_dim=8, bias=False, **options)
    layer.load_state_dict({k.replace("o_", "out_"): v for k, v in source.state_dict().items()})
    angles = family.Qwen3RotaryEmbedding(config)(x, torch.arange(9)[None])
    expected, cache = source(x, angles, None)[0], ml.KVCache()
    close(layer(x), expected)
    close(torch.cat([layer(chunk, cache=cache) for chunk in x.split(4, 1)], 1), expected)


def test_a_q_norm_of_a_subclass_is_its_own_to_call():
    layer, x = ml.SelfAttention(8, 2), torch.randn(2, 3, 8)
    expected = layer(x)
    layer.q_norm = layer.k_norm = nn.Tanh()
    close(layer(x), expected, 0)
    with pytest.raises(TypeError, match=r"qk_norm=nn.RMSNorm\(4\)"):
        ml.SelfAttention(8, 2, qk_norm=True)


def test_a_forward_that_names_a_pair_is_given_it_without_per_pair():
    class Wrapper(ml.MaskedLayer):
        def __init__(self):
            super().__init__()
            self.block = ml.EncoderBlock(8, 2)

        def forward(self, x, mask=None, pair_mask=None):
            return self.block(x, mask, pair_mask=pair_mask)

    first, second = ml.EncoderBlock(8, 2), Wrapper()
    x, layout = ml.pack_batch([torch.randn(3, 8), torch.randn(2, 8)])
    pairs = {"pair_mask": torch.rand(1, 5, 5) < 0.5}
    expected = second.block(first(x, layout, **pairs), layout, **pairs)
    close(ml.MaskedSequential(first, second)(x, layout, **pairs), expected)
