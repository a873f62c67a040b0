"""Finding the real outputs: several of them, with other axes, and with other lengths."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import masked_mean
from maskedlayers.testing import LeakError, check_causal, check_padding
from tests.testing.parts import Model, Part, channels_first

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RIGHT = ml.lengths_to_mask([12, 7, 9])
LEFT = RIGHT.flip(1)
HOLES = torch.tensor(
    [[c == "1" for c in row] for row in ("1" * 12, "111000001111", "101101101111")]
)
sides = pytest.mark.parametrize("mask", [RIGHT, LEFT, HOLES], ids=["right", "left", "holes"])


@pytest.fixture
def x():
    return torch.randn(3, 12, 8)


def culprit(*args, check=check_padding, match=None, **options):
    with pytest.raises(LeakError, match=match) as caught:
        check(*args, **options)
    return caught.value.culprit


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, m, _: x[:, 0], [RIGHT, HOLES], [LEFT]),
        (lambda x, m, _: x[:, -1], [LEFT, HOLES], [RIGHT]),
        (lambda x, m, _: x + torch.arange(x.shape[1])[:, None], [RIGHT], [LEFT, HOLES]),
        (lambda x, m, _: F.pad(ml.zero_padding(x, m), (0, 0, 1, -1)), [RIGHT, LEFT], [HOLES]),
    ],
    ids=["first slot", "last slot", "positions by slot", "previous slot"],
)
def test_the_masks_own_kind_of_padding_is_demanded_and_no_other(function, good, bad, x):
    for mask in good:
        check_padding(Model(Part(function)), x, mask)
    for mask in bad:
        assert culprit(Model(Part(function)), x, mask) == "part"


@sides
def test_batch_statistics_that_count_zeros_are_caught_on_any_side(mask, x):
    part = Part(lambda x, m, norm: norm(ml.zero_padding(x, m).mT).mT, nn.BatchNorm1d(8))
    assert culprit(Model(part), x, mask, match="in training") == "part.inner"


def test_a_layer_that_takes_rows_for_time_is_caught_with_the_longest_row_first(x):
    model = Part(lambda x, m, rnn: rnn(x)[0], nn.GRU(8, 8))
    assert culprit(model, x, ml.lengths_to_mask([12, 9, 7])) == "inner"


@pytest.mark.parametrize("layers", [1, 3], ids=["one layer", "as many layers as rows"])
def test_an_rnns_last_state_is_checked(layers, x):
    rnn = nn.LSTM(8, 12, layers, batch_first=True)
    assert (
        culprit(Part(lambda x, m, rnn: rnn(x), rnn), x, RIGHT, match=r"output\[1\]\[0\]") == "inner"
    )
    check_padding(
        ml.MaskedRNN(rnn), x, HOLES, call=lambda rnn, *args: rnn.forward_with_state(*args)
    )


def test_a_last_state_that_is_thrown_away_is_not_blamed(x):
    parts = nn.ModuleList([nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)])
    assert culprit(Part(lambda x, m, p: p[1](p[0](x)[0].mean(1)), parts), x, RIGHT) == ""
    assert culprit(Part(lambda x, m, p: p[1](p[0](x)[1][0]), parts), x, RIGHT) == "inner.0"


def test_a_second_head_is_checked(x):
    check_padding(Part(lambda x, m, _: {"policy": x, "value": masked_mean(x, m)}), x, RIGHT)
    leaky = Part(lambda x, m, _: {"policy": x, "value": x.mean(1)})
    assert culprit(leaky, x, RIGHT, match=r"output\['value'\]") == ""


@sides
@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True}], ids=str)
def test_an_attention_map_is_no_leak(mask, options, x):
    def call(attention, x, mask):
        return attention(x, x, x, key_padding_mask=~mask, average_attn_weights=False)

    check_padding(nn.MultiheadAttention(8, 2, batch_first=True, **options), x, mask, call=call)


def test_keys_that_count_slots_are_no_leak_but_are_named(x):
    model = Part(lambda x, m, _: (x, (x * torch.arange(x.shape[1])[:, None].cos())[:, None]))
    check_padding(model, x, RIGHT)
    with pytest.warns(match=r"output\[1\] was not fully checked"):
        check_padding(model, x, LEFT)


def test_what_is_left_out_is_named_at_the_callers_line(x):
    model = Part(lambda x, m, _: (x.mean(), x, object(), masked_mean(x, m), None))
    with pytest.warns(match="was not checked") as caught:
        check_causal(model, x, RIGHT)
    assert [str(each.message)[:9] for each in caught] == ["output[0]", "output[2]", "output[3]"]
    assert {each.filename for each in caught} == {__file__}


@pytest.mark.parametrize("turn", [(0, 1), (1, 2)], ids=["time first", "channels first"])
def test_the_axes_may_be_in_any_order_and_of_equal_size(turn):
    x, mask = torch.randn(4, 4, 4), ml.lengths_to_mask([4, 2, 3, 1])
    check_padding(Part(lambda x, m, _: x.cumsum(1).transpose(*turn)), x, mask)
    assert culprit(Part(lambda x, m, _: x.softmax(1).transpose(*turn)), x, mask) == ""


class WithClassToken(ml.MaskedLayer):
    def __init__(self):
        super().__init__()
        self.token, self.block = nn.Parameter(torch.randn(8)), ml.EncoderBlock(8, 2)

    def output_mask(self, mask):
        return F.pad(mask, (1, 0), value=True)

    def forward(self, x, mask):
        x = torch.cat([self.token.expand(len(x), 1, -1), x], dim=1)
        return self.block(x, self.output_mask(mask))


@sides
def test_a_prepended_token_passes_with_or_without_an_output_mask(mask, x):
    check_padding(WithClassToken(), x, mask, strict=True)
    check_padding(Part(lambda x, m, inner: inner(x, m), WithClassToken()), x, mask, strict=True)


@pytest.mark.parametrize(
    ("make", "leaks"),
    [
        (lambda: nn.Conv1d(8, 8, 3, 2), False),
        (lambda: nn.Conv1d(8, 8, 3, 2, 1), True),
        (lambda: nn.AvgPool1d(2), False),
        (lambda: nn.AvgPool1d(2, ceil_mode=True), True),
        (lambda: nn.ConvTranspose1d(8, 8, 2, 2), False),
        (lambda: nn.ConvTranspose1d(8, 8, 4, 2, 1), True),
        (lambda: nn.AdaptiveAvgPool1d(6), True),
    ],
)
def test_a_changed_length_needs_no_glue(make, leaks, x):
    model = Model(channels_first(make()))
    if leaks:
        assert culprit(model, x, RIGHT) == "part.inner"
    else:
        check_padding(model, x, RIGHT)


def test_a_changed_length_is_followed_on_the_left_and_into_the_future(x):
    check_padding(channels_first(nn.Conv1d(8, 8, 3)), x, LEFT)
    assert culprit(channels_first(nn.Conv1d(8, 8, 2, 2)), x, LEFT) == "inner"
    check_causal(channels_first(nn.Conv1d(8, 8, 2, 2)), x)
    assert culprit(channels_first(nn.Conv1d(8, 8, 3, 2, 1)), x, check=check_causal) == "inner"


def test_a_row_too_short_to_run_alone_is_named(x):
    with pytest.warns(match="not every row was checked alone"):
        check_padding(channels_first(nn.Conv1d(8, 8, 8)), x, RIGHT)


def test_patches_of_one_width_ask_for_an_output_mask():
    x, mask = torch.randn(3, 16, 2), ml.lengths_to_mask([16, 8, 12])
    patches = Part(lambda x, m, linear: linear(x.reshape(len(x), 4, 8)), nn.Linear(8, 6))
    with pytest.raises(ValueError, match="pass output_mask="):
        check_padding(patches, x, mask)
    with pytest.warns(match="amount of padding was not checked"):
        check_padding(patches, x, mask, output_mask=lambda mask: mask[:, ::4])
    with pytest.raises(ValueError, match=r"\(3, 8\), which fits no time axis"):
        check_padding(Part(lambda x, m, _: x), x, mask, output_mask=lambda mask: mask[:, ::2])
    mixed = Part(lambda x, m, inner: inner(x, m).softmax(1), patches)
    assert culprit(mixed, x, mask, match="Unsure", output_mask=lambda mask: mask[:, ::4]) == ""


def test_a_layers_own_output_mask_that_does_not_fit_is_named(x):
    class Halve(ml.MaskedLayer):
        def forward(self, x, mask):
            return x[:, ::2]

    with pytest.warns(match="output_mask .* fits no time axis"):
        check_padding(Halve(), x, RIGHT)


def test_call_may_bring_an_input_for_each_row(x):
    extra = torch.randn(3, 8)
    check_padding(
        ml.MaskedMeanPool(), x, LEFT, call=lambda pool, x, m: pool(x, m) + extra[: len(x)]
    )


def test_a_layout_reaches_the_module_as_a_layout(x):
    stack, seen = ml.MaskedSequential(ml.MaskedConv1d(8, 8, 3, 2), ml.EncoderBlock(8, 2)), set()

    def call(stack, x, mask):
        seen.add(type(mask))
        return stack(x, mask)

    check_padding(stack, x, ml.Layout(ml.lengths_to_mask([9, 5, 7], 12)), call=call, strict=True)
    assert seen == {ml.Layout}


class Repeat(nn.Module):
    """Repeats each token as often as its value says, as a speech synthesiser does."""

    def __init__(self, counts, masked=True):
        super().__init__()
        self.counts, self.masked, self.conv = counts, masked, nn.Conv1d(8, 8, 3, padding=1)

    def forward(self, x, mask, **inputs):
        rows = zip(x, mask, self.counts(x, **inputs), strict=True)
        x, mask = ml.pad_batch([row[m].repeat_interleave(n[m], 0) for row, m, n in rows])
        x = ml.zero_padding(x + 1, mask) if self.masked else x + 1
        return self.conv(x.mT).mT, mask


def one_to_four(x):
    return 1 + (x[..., 0] * 5).long() % 4


@sides
@pytest.mark.parametrize(
    ("counts", "inputs"),
    [
        (one_to_four, {}),
        (lambda x: (x[..., 0] > -0.5).long(), {}),
        (lambda x, n: n, {"per_token": {"n": torch.arange(36).view(3, 12) ** 2 % 5 + 1}}),
        (
            lambda x, n: n.expand(x.shape[:2]),
            {"per_sequence": {"n": torch.tensor([[1], [3], [2]])}},
        ),
    ],
    ids=["repeated", "dropped", "by a per-token input", "by a per-sequence input"],
)
def test_a_length_that_depends_on_the_data_is_followed(counts, inputs, mask, x):
    check_padding(Repeat(counts), x, mask, **inputs)
    assert culprit(Repeat(counts, masked=False), x, mask, **inputs) == "conv"


@pytest.mark.parametrize("seed", range(6))
def test_padding_that_the_model_adds_itself_is_found_behind_a_pool(seed):
    def call(model, x, mask):
        return masked_mean(*model(x, mask))

    x = torch.randn(3, 12, 8, generator=torch.Generator().manual_seed(seed))
    mask = ml.lengths_to_mask([9, 10, 9], 12)
    check_padding(Repeat(one_to_four), x, mask, call=call)
    assert culprit(Repeat(one_to_four, masked=False), x, mask, call=call) == "conv"


def test_rows_of_one_length_may_give_outputs_of_several(x):
    check_padding(Repeat(one_to_four), x, ml.lengths_to_mask([9, 9, 9], 12))


def test_a_length_that_depends_on_the_data_is_followed_into_the_future(x):
    model = Repeat(one_to_four)
    assert culprit(model, x, RIGHT, check=check_causal) == "conv"
    model.conv = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(8, 8, 3))
    check_causal(model, x, RIGHT)
