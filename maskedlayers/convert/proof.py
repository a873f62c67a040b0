"""Running a conversion beside its source, so that whatever it does not reproduce is refused."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from maskedlayers.core.runtime.hooks import is_altered
from maskedlayers.core.trials import Widened, on_trial

Outputs = tuple[Tensor, Tensor]  # Ours, and the source's.
_TOLERANCE = 1e-5  # Of the largest output. Rounding in float64 stays far below it.


def prove(
    ours: nn.Module,
    source: nn.Module,
    outputs: Callable[[], Outputs],
    stand_ins: dict[Tensor, Tensor],
    fix: str = "Convert the source without that change, and then make it in the result.",
) -> None:
    """Refuse unless `outputs()`, which runs both modules, gives the same result twice.

    Each key of `stand_ins` is read as its value, so weights can be tried before they are written.
    """
    parts = dict([*source.named_modules(prefix="source"), *ours.named_modules(prefix="model")])
    with on_trial(parts.values()), Widened(torch.float64, "cpu", stand_ins):
        actual, expected = outputs()
    if actual.shape != expected.shape:
        difference = f"shape {tuple(actual.shape)} against {tuple(expected.shape)}"
    else:
        tolerance = _TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item()
        if torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
            return
        difference = f"by {(actual - expected).abs().max():.2g}"
    cause = "A layer or a setting was changed after it was built."
    if suspects := [path for path, part in parts.items() if is_altered(part)]:
        cause = f"There is a hook or a replaced forward on {', '.join(suspects[:5])}."
    raise ValueError(
        f"our model and the {type(source).__name__} differ on a few tokens ({difference}). "
        f"{cause} {fix}"
    )
