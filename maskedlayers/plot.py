"""Pictures of masks and attention. Drawing needs matplotlib, the `plot` extra."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from torch import Tensor, nn

from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.masks import pairwise_mask
from maskedlayers.core.checks import as_bool, describe
from maskedlayers.layers.heads import Attention

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["plot_attention", "plot_mask", "record_attention"]

_OPEN, _BLOCKED = "#2b6cb0", "#d9d9d9"
_MAX_TICKS, _MAX_PANELS = 24, 64


@contextmanager
def record_attention(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collect each attention layer's latest weights, (batch, heads, queries, keys), by its name.

    They come from the very queries and keys that made the output, and are detached. Where they
    cannot be known, as with dropout or a `forward` that attends by itself, the call is refused.

    >>> from maskedlayers import EncoderBlock
    >>> block = EncoderBlock(8, 2)
    >>> with record_attention(block) as weights:
    ...     _ = block(torch.randn(1, 5, 8))
    >>> weights["attention"].shape
    torch.Size([1, 2, 5, 5])
    """
    weights: dict[str, Tensor] = {}
    layers = [(name, part) for name, part in model.named_modules() if isinstance(part, Attention)]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds none of our attention layers. "
            "maskedlayers.convert turns torch's and transformers' into ours."
        )

    def unknown(name: str, reason: str) -> ValueError:
        return ValueError(f"the weights of {name or 'the layer'} cannot be known, as {reason}")

    def before(name: str, layer: Attention, args: tuple, kwargs: dict[str, Any]) -> None:
        if kwargs.get("cache") is not None:
            raise ValueError("record_attention needs whole sequences: run them without a cache")
        if layer.training and layer.dropout:
            raise unknown(name, "its kernel drops some at random. Call model.eval() first.")
        weights.pop(name, None)

    def after(name: str, *_: Any) -> None:
        if name not in weights:
            fix = "Change attention through `project` or `score_bias=` instead."
            raise unknown(name, f"its forward attends by itself. {fix}")

    with ExitStack() as hooks:
        for name, layer in layers:
            pre_hook = layer.register_forward_pre_hook(partial(before, name), with_kwargs=True)
            hooks.enter_context(pre_hook)
            hooks.enter_context(layer.register_forward_hook(partial(after, name)))
            hooks.callback(setattr, layer, "_observer", layer._observer)
            layer._observer = partial(weights.__setitem__, name)
        yield weights


def plot_mask(
    mask: Tensor | Layout,
    *,
    labels: Sequence[object] | None = None,
    pairwise: bool | None = None,
    ax: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
    """Draw a padding mask, (batch, time), or attention masks, ([batch,] queries, keys).

    A 2-D mask is read as padding, unless it is a square triangle or band; `pairwise` overrules
    that. A `Layout` with documents is drawn as who may attend to whom, a panel for each row.
    `labels` names the tokens. `ax` is one Axes for each panel.

    >>> from maskedlayers import causal_mask
    >>> figure = plot_mask(causal_mask(3), labels=["the", "cat", "sat"])
    """
    if isinstance(mask, Layout):
        pairwise = mask.has_documents if pairwise is None else pairwise
        mask = pairwise_mask(mask) if pairwise else mask.mask
    mask = as_bool(mask).cpu()
    if mask.ndim == 4 and mask.shape[1] == 1:
        mask = mask[:, 0]
    if mask.ndim not in (2, 3) or mask.numel() == 0:
        raise ValueError(f"mask must be a non-empty 2-D or 3-D tensor, got {describe(mask)}")
    if pairwise is None:
        banded = torch.equal(mask[1:, 1:], mask[:-1, :-1]) and len(mask.unique()) > 1
        pairwise = mask.ndim == 3 or (mask.shape[0] == mask.shape[1] and banded)
    ticks, legend = {"time": labels, "row": None}, {"real": _OPEN, "padding": _BLOCKED}
    if pairwise:
        ticks = {"key": labels, "query": labels if mask.shape[-2] == mask.shape[-1] else None}
        legend = {"may attend": _OPEN, "blocked": _BLOCKED}
    colors = _matplotlib().colors.ListedColormap([_OPEN])
    return _draw(mask.float(), "row", ticks, colors, legend, ax)[0].figure


def plot_attention(
    weights: Tensor,
    *,
    labels: Sequence[object] | None = None,
    query_labels: Sequence[object] | None = None,
    ax: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
    """Draw one row's attention, ([heads,] queries, keys), as a grid of heads.

    A weight of exactly zero is drawn as blocked. `labels` names the keys, and the queries too if
    there are as many and `query_labels` is not given. `ax` is one Axes for each head.

    >>> from maskedlayers import CausalSelfAttention
    >>> weights = CausalSelfAttention(8, 2).attention_weights(torch.randn(4, 3, 8))
    >>> figure = plot_attention(weights[0], labels=["the", "cat", "sat"])
    """
    if isinstance(weights, Tensor) and weights.ndim == 4 and len(weights) == 1:
        weights = weights[0]
    if not isinstance(weights, Tensor) or weights.ndim not in (2, 3) or weights.numel() == 0:
        raise ValueError(
            f"weights must be a non-empty (heads, queries, keys) tensor, got {describe(weights)}. "
            "Pick one row of one layer, as in weights[name][0]."
        )
    if not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError("weights hold negative numbers, NaN or inf. Pass them after the softmax.")
    if query_labels is None and weights.shape[-2] == weights.shape[-1]:
        query_labels = labels
    ticks, legend = {"key": labels, "query": query_labels}, {"blocked (weight exactly 0)": _BLOCKED}
    axes = _draw(weights.detach().cpu().double(), "head", ticks, "viridis", legend, ax)
    axes[0].figure.colorbar(axes[0].images[-1], ax=axes, label="weight", shrink=0.8)
    return axes[0].figure


def _matplotlib() -> Any:
    try:
        import matplotlib.figure
    except ImportError as error:
        raise ImportError(
            "plotting needs the `plot` extra of maskedlayers: pip install matplotlib"
        ) from error
    return matplotlib


def _draw(
    cells: Tensor, title: str, ticks: dict[str, Any], colors: Any, legend: dict[str, str], ax: Any
) -> list[Any]:
    """Draw ([panels,] height, width) on one scale, with zeros as blocked, and return the Axes.

    `ticks` holds the name and the labels of the horizontal axis, and then those of the vertical.
    """
    matplotlib = _matplotlib()
    panels = rearrange(cells, "... height width -> (...) height width")
    (across, columns), (down, rows) = ticks.items()
    for labels, size in ((columns, cells.shape[-1]), (rows, cells.shape[-2])):
        if labels is not None and len(labels) != size:
            raise ValueError(f"got {len(labels)} labels for {size} tokens. Label the padding too.")
    axes = _axes(len(panels), ax)

    # Weights fall as 1 / length, so on a linear scale long sequences would be drawn all dark.
    power = 1 if cells.shape[-1] <= _MAX_TICKS else 1 / 3
    norm = matplotlib.colors.PowerNorm(power, 0, float(cells.max()) or 1.0)
    colors = matplotlib.colormaps.get_cmap(colors).with_extremes(bad=_BLOCKED)
    for index, (panel, each) in enumerate(zip(panels, axes, strict=True)):
        each.imshow(panel.masked_fill(panel == 0, torch.nan).numpy(), colors, norm, aspect="auto")
        each.set(xlabel=across, ylabel=down, title=f"{title} {index}" if cells.ndim == 3 else "")
        _ticks(each.xaxis, columns, rotation=90)
        _ticks(each.yaxis, rows, rotation=0)

    keys = [matplotlib.patches.Patch(facecolor=color, label=name) for name, color in legend.items()]
    if ax is None:
        axes[0].figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    else:  # The rest of the figure is the caller's.
        axes[0].legend(handles=keys, loc="upper right", fontsize=8)
    return axes


def _axes(count: int, ax: Any) -> list[Any]:
    if ax is not None:
        axes = list(getattr(ax, "flat", ax if isinstance(ax, Sequence) else [ax]))
        if len(axes) != count:
            raise ValueError(f"{count} panels need {count} Axes, got {len(axes)}. Or pick a panel.")
        return axes
    if count > _MAX_PANELS:
        raise ValueError(
            f"at most {_MAX_PANELS} panels fit in a figure, got {count}. Pass a slice."
        )
    across = count if count <= 3 else math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    # Not through pyplot, which would need a back end and keep every figure alive.
    figure = _matplotlib().figure.Figure((4 * across + 0.8, 3.8 * down + 0.4), layout="constrained")
    return [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _ticks(axis: Any, labels: Sequence[object] | None, rotation: int) -> None:
    if labels is None:
        axis.set_major_locator(_matplotlib().ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
        return
    labels = labels.tolist() if isinstance(labels, Tensor) else labels
    shown = range(0, len(labels), math.ceil(len(labels) / _MAX_TICKS))
    texts = [
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(labels[i])) for i in shown
    ]
    axis.set_ticks(shown, texts, rotation=rotation, fontsize=8, parse_math=False, usetex=False)
