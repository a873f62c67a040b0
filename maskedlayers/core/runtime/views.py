"""Results that are no views.

When a view is edited in place, as in `logits /= temperature`, autograd drops the hooks on it. FSDP2
then misses the start of the backward pass, and its gradients are wrong.
"""

from typing import Any

import torch
from torch import Tensor

from maskedlayers.core.runtime.internals import views_a_result
from maskedlayers.core.runtime.modes import is_eager


def unviewed(result: Any) -> Any:
    """`result`, as a tensor that shares its memory and is no view. It must not view an input."""
    has_graph = torch.is_grad_enabled() and isinstance(result, Tensor) and result.requires_grad
    if has_graph and is_eager() and views_a_result(result):
        return _Unviewed.apply(result)
    return result


class _Unviewed(torch.autograd.Function):
    """`detach` shares the version too, so autograd still notices an edit of what it has saved."""

    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent
