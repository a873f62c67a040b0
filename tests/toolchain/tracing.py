"""What the tests of compiled and exported graphs share."""

from functools import partial

import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim

import maskedlayers as ml
from tests.cases import CASES, MASKS, Case, masks

OTHER_SIZES = [MASKS["left"][:, 1:], masks("0011111111111", "0000000000000"), masks("11011")]
export = partial(torch.export.export, strict=False)  # The default, except in old releases.


class SideBySide(nn.ModuleList):
    """One graph that runs several layers on the same input."""

    def forward(self, x, mask=None):
        return tuple(layer(x, mask) for layer in self)


def layers_of(names):
    return [CASES[name].make() for name in names.split()]


def side_by_side(names, **options):
    return Case(lambda: SideBySide(layers_of(names)), **options)


def stacked(names):
    return Case(lambda: ml.MaskedSequential(*layers_of(names)))


def as_branches(names):
    """So that no layer can average away what the earlier ones gave."""
    return Case(lambda: ml.MaskedSequential(*map(ml.Residual, layers_of(names))))


# Each graph has a high fixed cost, so a few groups hold every kind of layer between them.
GROUPS = {
    "attention": as_branches("attention_modern causal_long causal_modern alibi relative pairs"),
    "tokens": stacked(
        "sinusoidal limit users tokenwise batch_norm group_norm post_norm_block llama_block"
    ),
    "windows": side_by_side(
        "conv_same conv_causal conv_strided causal_module max_pool avg_pool stack"
    ),
    "pools": side_by_side("mean max sum first last stats attention_pool"),
    "models": side_by_side("encoder gpt seq2seq", ids=True),
    "rnns": side_by_side("gru lstm", compiles=False),
}


def weekly(*values, **options):
    return pytest.param(*values, marks=pytest.mark.weekly, **options)


def each_group(keep):
    """The groups, and in the weekly tests each case on its own."""
    groups = [pytest.param(case, id=f"all {name}") for name, case in GROUPS.items() if keep(case)]
    single = [weekly(case, id=name) for name, case in CASES.items() if keep(case)]
    return pytest.mark.parametrize("case", groups + single)


def dynamic(layer):
    # As with nn.Conv1d, torch needs a strided output to be longer than 1 to keep it dynamic.
    strided = any(getattr(m, "stride", (1,)) != (1,) for m in layer.modules())
    batch, time = (Dim(name, max=10**6) for name in ("batch", "time"))  # torch 2.6 needs a bound.
    axes = {0: batch, 1: Dim.AUTO if strided else time}
    return axes, axes


def in_onnx_runtime(module, example, axes=None):
    """The exported module, as a function of tensors."""
    onnx = torch.onnx.export(module, example, dynamic_shapes=axes, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(onnx.model_proto.SerializeToString())
    names = [each.name for each in session.get_inputs()]

    def run(*inputs):
        outs = session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})
        return torch.from_numpy(outs[0]) if len(outs) == 1 else tuple(map(torch.from_numpy, outs))

    return run
