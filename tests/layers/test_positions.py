import math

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
