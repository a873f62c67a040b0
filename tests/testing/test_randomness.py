"""A model's own random numbers hide no leak, and raise no false alarm."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.testing import LeakError, check_padding
from tests.cases import needs_jit
from tests.testing.parts import Part

MASK = ml.lengths_to_mask([12, 7, 9])
NOISES = {
    "rand": lambda x: x * (torch.rand(x.shape) > 0.5),
    "randn": lambda x: x + torch.randn_like(x),
    "bernoulli": lambda x: x * torch.full_like(x, 0.8).bernoulli(),
    "numpy": lambda x: x + torch.from_numpy(np.random.rand(*x.shape)).float(),
    "python": lambda x: x * random.uniform(1, 2),
}
noises = pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)


class Noisy(nn.Module):
    def __init__(self, noise, norm, always=False):
        super().__init__()
        self.noise, self.norm, self.always = noise, norm, always

    def forward(self, x, mask):
        x = self.noise(x) if self.training or self.always else x
        return self.norm(ml.zero_padding(x, mask), mask)


class CountingNorm(nn.Module):
    def forward(self, x, mask):
        return x - x.mean((0, 1)) if self.training else x


@noises
def test_noise_in_training_does_not_hide_statistics_that_count_the_padding(noise):
    with pytest.raises(LeakError, match=r"(?s)in training mode.*'norm'"):
        check_padding(Noisy(noise, CountingNorm()), torch.randn(3, 12, 8), MASK)


@pytest.mark.parametrize("name", ["randn", "bernoulli", "numpy", "python"])
def test_noise_that_is_always_on_does_not_hide_a_batch_norm(name):
    norm = Part(lambda x, m, norm: norm(x.mT).mT, nn.BatchNorm1d(8))
    with pytest.raises(LeakError, match=r"(?s)in training mode.*'norm\.inner'"):
        check_padding(Noisy(NOISES[name], norm, always=True), torch.randn(3, 12, 8), MASK)


@noises
@pytest.mark.parametrize("always", [False, True], ids=["in training", "always"])
@pytest.mark.filterwarnings("ignore:the random code")
def test_a_noisy_model_that_is_right_passes(noise, always):
    model = Noisy(noise, ml.MaskedBatchNorm(8), always)
    check_padding(model, torch.randn(3, 12, 8), MASK, strict=True)


def test_noise_whose_size_leaks_is_caught():
    model = Noisy(lambda x: x + torch.randn_like(x) * x.std(), ml.Tokenwise(nn.LayerNorm(8)))
    with pytest.raises(LeakError, match="stored in the padding, in training"):
        check_padding(model, torch.randn(3, 12, 8), MASK)


def test_random_code_that_went_unchecked_is_named():
    model = Part(lambda x, m, inner: inner(x, m), Noisy(NOISES["numpy"], ml.MaskedBatchNorm(8)))
    with pytest.warns(match="the random code of 'inner'"):
        check_padding(model, torch.randn(3, 12, 8), MASK)


def test_a_generator_that_cannot_be_seeded_is_not_called_a_leak():
    own = np.random.default_rng(0)
    with pytest.raises(ValueError, match="other outputs each time"):
        check_padding(Part(lambda x, m, _: x + own.random()), torch.randn(3, 12, 8), MASK)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@needs_jit
def test_scripted_dropout_is_no_leak():
    model = torch.jit.script(nn.Sequential(nn.Dropout()))
    with pytest.warns(match="the random code of the module itself"):
        check_padding(model, torch.randn(3, 12, 8), MASK, call=lambda model, x, _: model(x))
