import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.models import GPT
from maskedlayers.testing import LeakError, check_cache
from tests.testing.parts import channels_first

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class NanoGPT(nn.Module):
    def __init__(self, positions):
        super().__init__()
        self.positions = positions
        self.wte, self.wpe = nn.Embedding(20, 8), nn.Embedding(12, 8)
        self.blocks = nn.ModuleList(ml.DecoderBlock(8, 2) for _ in range(2))

    def forward(self, tokens, mask, cache=None):
        x = self.wte(tokens) + self.wpe(self.positions(mask, cache or ml.KVCache()))
        for block in self.blocks:
            x = block(x, mask, cache=cache)
        return x


def by_slot(mask, cache):
    return torch.arange(mask.shape[1])


def after_the_longest_row(mask, cache):
    return ml.token_positions(mask) + max(cache.lengths.tolist(), default=0)


def by_slot_after_each_row(mask, cache):
    return by_slot(mask, cache) + (cache.lengths[:, None] if len(cache.lengths) else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 12), (1, 2)], ids=str)
def test_right_models_pass(shape, dtype):
    for model in (
        NanoGPT(lambda m, cache: cache.positions(m)),
        GPT(20, 8, num_heads=2, num_layers=2),
    ):
        check_cache(model.to(dtype), torch.randint(20, shape))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("positions", "where"),
    [(by_slot, "on even"), (after_the_longest_row, "on uneven"), (by_slot_after_each_row, "left")],
)
def test_positions_that_do_not_follow_each_rows_past_are_named(positions, where, rows):
    with pytest.raises(LeakError, match=rf"(?s){where}.*cache\.positions") as caught:
        check_cache(NanoGPT(positions), torch.randint(20, (rows, 12)))
    assert caught.value.culprit == "wpe"


@pytest.mark.parametrize("stride", [1, 2])
def test_the_caller_that_forgets_the_cache_is_named(stride):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = ml.MaskedConv1d(8, 8, 3, stride, "causal")
            self.block = ml.DecoderBlock(8, 2)

        def forward(self, x, mask, cache):
            x = self.conv(x, mask, cache=cache)
            return self.block(
                x, self.conv.output_mask(mask) if cache is None else cache.output_mask
            )

    with pytest.raises(LeakError, match="No cache was passed to 'block'") as caught:
        check_cache(Model(), torch.randn(3, 12, 8))
    assert caught.value.culprit == ""


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_stream_of_convolutions_and_an_rnn_passes(stride):
    conv, rnn = ml.MaskedConv1d(8, 8, 3, stride, "causal"), ml.MaskedRNN(nn.GRU(8, 8))
    check_cache(ml.MaskedSequential(conv, rnn, ml.DecoderBlock(8, 2)), torch.randn(3, 13, 8))


def test_call_adapts_another_signature():
    def call(model, tokens, mask, cache):
        return {"logits": model(tokens, mask, cache=cache), "cache": cache}

    check_cache(GPT(20, 8, num_heads=2, num_layers=1), torch.randint(20, (2, 8)), call=call)


def test_a_pooled_output_is_refused():
    def call(model, tokens, mask, cache):
        return model(tokens, mask, cache=cache, last_only=True)

    with pytest.raises(ValueError, match="pooled"):
        check_cache(GPT(20, 8, num_heads=2, num_layers=1), torch.randint(20, (2, 8)), call=call)


def test_a_model_that_ignores_the_cache_is_caught():
    conv = channels_first(nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(8, 8, 3)))
    with pytest.raises(LeakError, match="the cache"):
        check_cache(conv, torch.randn(2, 8, 8), call=lambda conv, x, mask, cache: conv(x))
