"""In half precision, a mask that proves to be plain goes to FlashAttention."""

import copy

import pytest
import torch

import maskedlayers as ml
from maskedlayers.core.runtime.modes import TORCH_VERSION
from tests.cases import close
from tests.skipping.models import MASKS, batch, plain, training_step

pytestmark = [
    pytest.mark.skipif(TORCH_VERSION < (2, 11), reason="it is not used there"),
    pytest.mark.usefixtures("packs_any_batch"),
]


def in_half(name, device):
    """A model that skips in float16, and its unchanged twin in float32."""
    twin = plain(name, "masked" if "bert" in name else "language").half().float().to(device)
    return ml.skip_padding(copy.deepcopy(twin)).half(), twin


def on(device, given):
    return {key: each.to(device) for key, each in given.items()}


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "modernbert", "mistral"])
def test_outputs_and_gradients_are_the_models_own(name, padding, flash_calls, device):
    (model, twin), given = in_half(name, device), on(device, batch(padding))
    close(training_step(model, given), training_step(twin, given), 3e-2)
    has_window, has_holes_in_sight = name == "mistral", padding == "holes" and "bert" not in name
    assert bool(flash_calls) == (not has_window and not has_holes_in_sight)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "lengths", [[40, 6, 17, 1], [39, 40, 40, 1], [9, 0, 1, 40], [0] * 4], ids=str
)
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_so_are_they_at_the_padding_that_is_computed(name, lengths, side, flash_calls, device):
    (model, twin), mask = in_half(name, device), ml.lengths_to_mask(lengths, 40, side=side)
    ids, scored = torch.randint(3, 64, mask.shape), torch.rand(mask.shape) < 0.1
    given = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(scored, -100)}
    read = scored.clone()
    read[:, 0] = read[:, -1] = True
    found, expected = (each(**on(device, given)).logits[read.to(device)] for each in (model, twin))
    close(found, expected, 3e-2)
    assert bool(flash_calls) == any(lengths)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_checkpointing_repeats_its_dropout(name, reentrant, flash_calls, device):
    def step():
        torch.manual_seed(1)
        return training_step(model, given)

    model, given = in_half(name, device)[0].train(), on(device, batch("right"))
    without_dropout = step()
    for part in model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.3
    expected = step()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    close(step(), expected, 1e-2)
    assert flash_calls and not torch.allclose(expected[1], without_dropout[1], atol=0.1)
