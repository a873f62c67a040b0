"""Tiny transformers models with shaken weights, and batches for them."""

import copy
from contextlib import contextmanager

import torch
import transformers
from torch import nn

import maskedlayers as ml
from benchmarks.architectures import CLASSES, build
from tests.cases import close

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "electra", "modernbert", "gpt2"]
FAMILIES += ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3"]
MODELS = [(name, head) for name in FAMILIES for head in CLASSES if name in CLASSES[head]]
LENGTHS = [40, 6, 17, 1]
MASKS = {
    "right": ml.lengths_to_mask(LENGTHS),
    "left": ml.lengths_to_mask(LENGTHS, side="left"),
    "holes": torch.arange(160).view(4, 40) % torch.tensor([[3], [7], [11], [200]]) == 1,
}

transformers.logging.set_verbosity_error()


def plain(name, head):
    """It has no dropout, so that two of them can be compared in training."""
    model = build(name, head)
    for part in model.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
    return model


def pair(name, head):
    """A model that skips, and its unchanged twin."""
    twin = plain(name, head)
    return ml.skip_padding(copy.deepcopy(twin)), twin


def batch(padding="left", labels=True):
    mask = MASKS[padding]
    ids = torch.randint(3, 64, mask.shape).where(mask, 1)
    given = {"input_ids": ids, "attention_mask": mask.long()}
    return given | ({"labels": ids.where(mask, -100)} if labels else {})


def training_step(model, given):
    """The loss, the logits at real tokens, and every gradient."""
    model.zero_grad()
    out = model(**given)
    out.loss.backward()
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    return out.loss, out.logits[given["attention_mask"] == 1], gradients


@contextmanager
def rows_seen(model):
    """A list of the rows in each input of the linear layers inside the model's layers."""
    layers = [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
    inside, seen = {part for layer in layers for part in layer.modules()}, []

    def note(part, args):
        if part in inside and isinstance(part, nn.Linear | transformers.Conv1D):
            seen.append(args[0].shape[:-1].numel())

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


def assert_same_and_cheaper(model, twin, given, tolerance=1e-4):
    with rows_seen(model) as seen:
        found = training_step(model, given)
    close(found, training_step(twin, given), tolerance)
    assert 0 < max(seen) < 0.6 * given["attention_mask"].numel()
