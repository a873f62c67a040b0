import math

import pytest
import torch

import maskedlayers as ml
from tests.cases import close, masks


def test_learned_positions_count_real_tokens():
    layer = ml.LearnedPositions(2, 4)
    close(layer(torch.zeros(1, 4, 4), masks("0101"))[0, 1::2], layer.weight, 0)


def test_sinusoidal_positions_follow_the_paper_at_an_odd_width():
    waves = ml.SinusoidalPositions(5)(torch.zeros(1, 900, 5).double())[0, 899]
    expected = [(math.sin, math.cos)[i % 2](899 / 10000 ** (i // 2 * 2 / 5)) for i in range(5)]
    close(waves.tolist(), expected, 1e-12)


@pytest.mark.parametrize("start", [10**4, 10**6, 10**8, 2**32 - 2, 10**10])
@pytest.mark.parametrize("base", [10_000, 500_000])
def test_rotary_scores_far_into_a_stream_are_as_at_its_start(start, base):
    rotary, (q, k) = ml.RotaryEmbedding(64, base=base), torch.randn(2, 50, 1, 64)
    angles = 3 * base ** -(torch.arange(32).double() / 32)
    query, key = (torch.complex(*each.double().chunk(2, -1)) for each in (q, k))
    expected = (query * (1j * angles).exp() * key.conj()).real.sum(-1)
    positions = torch.full((50,), start)
    found = (rotary(q, q, positions + 3)[0] * rotary(k, k, positions)[1]).sum(-1)
    close(found, expected, 1e-3)
