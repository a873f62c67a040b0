"""What the tests of compiled and exported graphs share."""

from functools import partial

import onnxruntime
import torch
from torch.export import Dim

from tests.cases import MASKS, masks

OTHER_SIZES = [MASKS["left"][:, 1:], masks("0011111111111", "0000000000000"), masks("11011")]
export = partial(torch.export.export, strict=False)  # The default, except in old releases.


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
        (out,) = session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})
        return torch.from_numpy(out)

    return run
