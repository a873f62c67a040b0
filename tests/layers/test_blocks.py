import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close, poison

HOLES = MASKS["holes"]


@pytest.mark.parametrize("kind", [ml.EncoderBlock, ml.DecoderBlock])
def test_a_default_block_is_torchs_pre_norm_gelu_layer(kind, path):
    block, mask, x = kind(8, 2), MASKS["right"], torch.randn(4, 7, 8)
    twin = nn.TransformerEncoderLayer(8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    projections = [block.attention.q_proj, block.attention.k_proj, block.attention.v_proj]
    twin.self_attn.in_proj_weight.data = torch.cat([p.weight for p in projections])
    twin.self_attn.in_proj_bias.data = torch.cat([p.bias for p in projections])
    twin.self_attn.out_proj = block.attention.out_proj
    twin.linear1, twin.linear2 = block.feed_forward.up_proj, block.feed_forward.down_proj
    future = ~ml.causal_mask(7) if kind is ml.DecoderBlock else None
    close(block(x, mask)[mask], twin(x, future, ~mask)[mask], 1e-5)


def test_a_users_parts_get_the_padded_batch_and_a_bool_mask():
    seen = []

    class Mine(ml.MaskedLayer):
        def forward(self, x, mask):
            seen.append((x.shape, mask.dtype))
            return ml.zero_padding(x, mask)

    mlp = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))
    block = ml.DecoderBlock(8, attention=Mine(), feed_forward=mlp, norm=nn.RMSNorm(8))
    x = torch.randn(5, 7, 8)
    middle = x + F.rms_norm(x, (8,))
    close(block(x), middle + mlp(F.rms_norm(middle, (8,))))
    assert not block(x, HOLES.long())[~HOLES].any()
    assert seen == [(x.shape, torch.bool)] * 2
    assert block.attention_norm.weight is not block.feed_forward_norm.weight


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": ml.SelfAttention(8, 2)}, "sees the future"),
        ({"attention": ml.MaskedSequential(ml.SelfAttention(8, 2))}, "sees the future"),
        ({"norm": ml.MaskedGroupNorm(1, 8)}, "sees the future"),
        ({"feed_forward": ml.MaskedConv1d(8, 8, 3, padding=1)}, "sees the future"),
        ({"attention": ml.CausalSelfAttention(8, 4)}, "num_heads=2, but"),
        ({"attention": nn.MultiheadAttention(8, 2)}, "SelfAttention"),
        ({"norm": nn.BatchNorm1d(8)}, "MaskedBatchNorm"),
        ({"norm": nn.RMSNorm}, "instance"),
        ({"feed_forward": ml.MaskedMeanPool()}, "ends the time axis"),
    ],
)
def test_parts_that_would_go_wrong_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ml.DecoderBlock(8, 2, **options)


def test_the_gated_feed_forward_is_swiglu():
    layer, x = ml.GatedFeedForward(6).double(), torch.randn(2, 3, 6).double()
    gate, up = x @ layer.gate_proj.weight.T, x @ layer.up_proj.weight.T
    close(layer(x), (gate / (1 + (-gate).exp()) * up) @ layer.down_proj.weight.T, 1e-12)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_norm_with_berts_eps_has_finite_gradients_in_float16(norm_first, path):
    block = ml.EncoderBlock(8, 2, norm=nn.LayerNorm(8, eps=1e-12), norm_first=norm_first)
    model = ml.MaskedSequential(nn.LayerNorm(8, eps=1e-12), block).half()
    model(torch.randn(5, 7, 8).half(), HOLES).square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_a_branch_that_would_broadcast_is_refused():
    with pytest.raises(ValueError, match="keep the shape"):
        ml.EncoderBlock(8, 2, feed_forward=nn.Linear(8, 1))(torch.randn(2, 3, 8))


@pytest.mark.parametrize("kind", [ml.EncoderBlock, ml.DecoderBlock])
@pytest.mark.parametrize("branch", ["attention", "cross_attention", "feed_forward"])
def test_dropout_acts_on_each_branch_and_only_in_training(kind, branch):
    class Constant(ml.MaskedLayer):
        def __init__(self, value):
            super().__init__()
            self.value = value

        def forward(self, x, mask=None, *, context=None, context_mask=None):
            return torch.full_like(x, self.value)

    names = ["attention", "cross_attention", "feed_forward"]
    block = kind(8, dropout=0.75, **{name: Constant(name == branch) for name in names})
    x = torch.zeros(5, 7, 8)
    assert block(x, HOLES, context=x)[HOLES].unique().tolist() == [0, 4]
    assert block.eval()(x, HOLES, context=x)[HOLES].unique().tolist() == [1]


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_masked_norm_takes_its_statistics_from_each_rows_real_tokens(norm_first, path):
    block = ml.EncoderBlock(8, 2, norm=ml.MaskedGroupNorm(2, 8), norm_first=norm_first)
    x = poison(torch.randn(5, 7, 8), HOLES)
    out = block(x, HOLES)

    def norm(row):
        return F.group_norm(row.mT, 2).mT

    for i in (0, 1, 3, 4):
        row = x[i, HOLES[i]][None]
        for part in (block.attention, block.feed_forward):
            row = row + part(norm(row)) if norm_first else norm(row + part(row))
        close(out[i, HOLES[i]], row[0])


def test_a_masked_batch_norm_counts_only_real_tokens(path):
    block, x = ml.EncoderBlock(8, 2, norm=ml.MaskedBatchNorm(8)), torch.randn(5, 7, 8)
    block(poison(x, HOLES), HOLES)
    close(block.attention_norm.running_mean, 0.1 * x[HOLES].mean(0))
