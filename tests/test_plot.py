import io
import sys

import pytest
import torch
from matplotlib.figure import Figure

import maskedlayers as ml
from maskedlayers.models import GPT
from maskedlayers.plot import plot_attention, plot_mask, record_attention
from tests.cases import MASKS, close

HOLES = MASKS["holes"]


def images(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [image for axes in figure.axes for image in axes.images]


@pytest.mark.parametrize(
    ("mask", "panels", "legend"),
    [
        (HOLES.float().requires_grad_(), 1, ["real", "padding"]),
        (ml.lengths_to_mask([2, 1]), 1, ["real", "padding"]),
        (ml.causal_mask(500), 1, ["may attend", "blocked"]),
        (~ml.causal_mask(4), 1, ["may attend", "blocked"]),
        (ml.pairwise_mask(HOLES), 5, ["may attend", "blocked"]),
    ],
)
def test_a_mask_is_drawn_with_a_legend(mask, panels, legend):
    figure = plot_mask(mask)
    assert len(images(figure)) == panels
    blocked = torch.stack(
        [torch.tensor(image.get_array().filled(0)) == 0 for image in images(figure)]
    )
    assert torch.equal(blocked.reshape(mask.shape), mask == 0)
    assert [text.get_text() for text in figure.legends[0].texts] == legend


def test_blocked_cells_differ_from_tiny_weights():
    weights = torch.tensor([[[1, 0], [1e-30, 1]]] * 4, dtype=torch.bfloat16, requires_grad=True)
    heads = images(plot_attention(weights))
    colors = torch.tensor(heads[0].to_rgba(heads[0].get_array()))
    assert len(heads) == 4
    assert (colors[0, 1] - colors[1, 0]).abs().max() > 0.5


def test_labels_stay_text():
    figure = plot_attention(torch.rand(3, 3), labels=["$x$", "a\nb", r"$\bad{$"])
    images(figure)
    ticks = figure.axes[0].get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["$x$", r"a\nb", r"$\bad{$"]
    assert not any(tick.get_parse_math() for tick in ticks)


def test_plots_go_into_the_callers_axes():
    figure = Figure()
    axes = figure.subplots(1, 3)
    assert (
        plot_mask(HOLES, ax=axes[0]) is plot_attention(torch.rand(2, 3, 3), ax=axes[1:]) is figure
    )
    assert len(images(figure)) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_mask(HOLES, labels="ab"), "2 labels for 7 tokens"),
        (lambda: plot_mask(HOLES * 2), "got 2"),
        (lambda: plot_attention(torch.rand(2, 2, 3, 3)), "one row"),
        (lambda: plot_attention(-torch.rand(3, 3)), "after the softmax"),
        (lambda: plot_attention(torch.rand(2, 3, 3), ax=Figure().subplots()), "need 2 Axes"),
        (lambda: plot_mask(torch.ones(65, 2, 2)), "at most 64"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        plot_mask(HOLES)


def test_attention_is_recorded_by_name_and_the_hooks_go_away():
    model, tokens = GPT(9, 8, num_heads=2, num_layers=2), torch.randint(9, HOLES.shape)
    with record_attention(model) as weights:
        out = model(tokens, HOLES)
        with pytest.raises(ValueError, match="without a cache"):
            model(tokens, cache=ml.KVCache())
    assert list(weights) == ["layers.2.attention", "layers.3.attention"]
    close(weights["layers.3.attention"].sum(-1), HOLES[:, None].expand(-1, 2, -1).float())
    close(out, model(tokens, HOLES), 0)
    assert not any(part._forward_pre_hooks for part in model.modules())


def test_cross_attention_is_recorded():
    layer = ml.CrossAttention(8, 2)
    with record_attention(layer) as weights:
        layer(torch.randn(1, 3, 8), context=torch.randn(1, 5, 8))
    assert weights[""].shape == (1, 2, 3, 5)


def test_a_layout_is_drawn_as_its_mask_or_as_its_documents():
    _, layout = ml.pack_batch([[1, 2], [3], [4, 5]], 4)
    for given, shown in [
        (ml.Layout(layout.mask), layout.mask),
        (layout, ml.pairwise_mask(layout)[0]),
    ]:
        cells = plot_mask(given).axes[0].images[0].get_array()
        assert (~cells.mask).tolist() == shown.tolist()
