"""The same sequences, stored in each of the ways that a caller may store them."""

import pytest
import torch

import maskedlayers as ml
from tests.cases import DOCUMENTS

LENGTHS = (2, 4, 1, 3)
GAPS = DOCUMENTS["gaps"]
each_storage = pytest.mark.parametrize("storage", ["right", "left", "packed"])


def packed(documents=GAPS):
    return ml.Layout(documents != 0, documents=documents)


def vectors(*shape):
    return [torch.randn(length, *shape) for length in LENGTHS]


def ids(below=11):
    return [torch.randint(below, (length,)) for length in LENGTHS]


def stored(sequences, storage):
    """A batch and its mask. Floats are padded with NaN."""
    value = torch.nan if sequences[0].is_floating_point() else 0
    if storage == "packed":
        return ml.pack_batch(sequences, 7, value=value)
    return ml.pad_batch(sequences, side=storage, value=value)


def real(out, mask):
    return out[mask.mask if isinstance(mask, ml.Layout) else mask]


def one_by_one(run, sequences):
    return torch.cat([run(each[None]) for each in sequences], 1)[0]
