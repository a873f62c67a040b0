"""A stack of encoder blocks against torch's, transformers' and x-transformers'."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
import x_transformers
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.harness import (
    MODES,
    OURS,
    PLAIN_PRODUCT,
    Draw,
    Work,
    agree,
    even_mask,
    full_mask,
    measure,
    race,
    skewed_mask,
    step,
    with_plain_product,
    without_cudnn,
)
from maskedlayers import EncoderBlock, MaskedSequential, pack_batch, pairwise_mask
from maskedlayers.convert import from_torch

BERT, TORCH, X = "BERT, padded", "nn.TransformerEncoder, padded", "x-transformers, padded"
NESTED = "nn.TransformerEncoder, nested"
PADDED = [BERT, TORCH, X]
SORTED = {f"BERT, sorted into {groups} groups": groups for groups in (4, 8, 16)}
OURS_COMPILED, BERT_COMPILED = f"{OURS}, compiled", f"{BERT}, compiled"
SKEWED = partial(skewed_mask, 32, 256)


def torch_encoder(dim: int, heads: int, depth: int, nested: bool = False) -> nn.Module:
    # The nested fast path takes only post-norm layers, which do the same arithmetic.
    layer = nn.TransformerEncoderLayer(
        dim, heads, 4 * dim, 0.0, "gelu", batch_first=True, norm_first=not nested
    )
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=nested)


def our_encoder(dim: int, heads: int, depth: int) -> nn.Module:
    model = MaskedSequential(*(EncoderBlock(dim, heads) for _ in range(depth)))
    twin = torch_encoder(dim, heads, depth)
    model.load_state_dict(from_torch(twin, causal=False).state_dict())
    x, mask = torch.randn(2, 64, dim), even_mask(2, 64)
    with torch.no_grad():
        agree(model(x, mask)[mask], twin(x, None, ~mask)[mask])
    return model


def bert_encoder(dim: int, heads: int, depth: int) -> nn.Module:
    config = transformers.BertConfig(
        vocab_size=1,
        hidden_size=dim,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        intermediate_size=4 * dim,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        attn_implementation="sdpa",
    )
    return transformers.BertModel(config).encoder


def make_model(name: str, dim: int, heads: int, depth: int) -> nn.Module:
    if name.startswith(OURS):
        model = our_encoder(dim, heads, depth)
    elif name.startswith("BERT"):
        model = bert_encoder(dim, heads, depth)
    elif name == X:
        model = x_transformers.Encoder(
            dim=dim, depth=depth, heads=heads, attn_dim_head=dim // heads, attn_flash=True
        )
    else:
        model = torch_encoder(dim, heads, depth, nested=name == NESTED)
    if name in (OURS_COMPILED, BERT_COMPILED):
        model.compile(fullgraph=name == OURS_COMPILED)
    return model


def forward(name: str, model: nn.Module, x: Tensor, mask: Tensor) -> Callable[[], Tensor]:
    padded = not mask.all()  # Every peer is fastest with no mask at all.
    if name.startswith("BERT"):
        given = mask[:, None, None] if padded else None
        return lambda: model(x, attention_mask=given)[0]
    if name in (TORCH, NESTED):
        return partial(model, x, src_key_padding_mask=~mask if padded else None)
    return partial(model, x, mask=mask if padded else None)


def sorted_groups(x: Tensor, mask: Tensor, groups: int) -> list[tuple[Tensor, Tensor]]:
    """The batch sorted by length and cut into groups, each only as wide as its longest row."""
    lengths = mask.sum(1)
    parts = [(rows, slice(int(lengths[rows].max()))) for rows in lengths.argsort().chunk(groups)]
    return [(x[part], mask[part]) for part in parts]


def contenders(
    names: list[str],
    draw_mask: Callable[[], Tensor],
    *,
    train: bool,
    dim: int = 384,
    heads: int = 12,
    depth: int = 6,
) -> Draw:
    """Sorting is not timed: a data loader could do it."""
    models = {name: make_model(name, dim, heads, depth) for name in names}

    def draw() -> dict[str, Work]:
        mask = draw_mask()
        x, works = torch.randn(*mask.shape, dim), {}
        for name, model in models.items():
            parts = sorted_groups(x, mask, SORTED[name]) if name in SORTED else [(x, mask)]
            work = step(model, *(forward(name, model, *part) for part in parts), train=train)
            work = without_cudnn(work) if name in SORTED else work
            works[name] = with_plain_product(work) if name == PLAIN_PRODUCT else work
        return works

    return draw


def training() -> None:
    draw = contenders([OURS, PLAIN_PRODUCT, *SORTED, *PADDED], SKEWED, train=True)
    race("6 x EncoderBlock(384, 12), 32 x 256 skewed, forward and backward", draw)


def inference() -> None:
    draw = contenders([OURS, PLAIN_PRODUCT, *SORTED, NESTED, *PADDED], SKEWED, train=False)
    race("6 x EncoderBlock(384, 12), 32 x 256 skewed, inference", draw)


def unpadded() -> None:
    for train, mode in MODES.items():
        draw = contenders([OURS, PLAIN_PRODUCT, *PADDED], lambda: full_mask(16, 128), train=train)
        race(f"6 x EncoderBlock(384, 12), 16 x 128 with no padding, {mode}", draw)


def wide() -> None:
    draw = contenders([OURS, PLAIN_PRODUCT, *SORTED, BERT], SKEWED, train=True, dim=768, depth=2)
    race("2 x EncoderBlock(768, 12), 32 x 256 skewed, forward and backward", draw)


def large() -> None:
    """Large enough to fill a GPU."""
    groups, sizes = [*SORTED][:2], {"dim": 768, "heads": 12, "depth": 12}
    for train, mode in MODES.items():
        masks = partial(skewed_mask, 128, 512)
        draw = contenders([OURS, *groups, BERT], masks, train=train, **sizes)
        race(f"12 x EncoderBlock(768, 12), 128 x 512 skewed, {mode}", draw)


def small() -> None:
    for train, mode in MODES.items():
        names = [OURS, *SORTED, *PADDED] + ([] if train else [NESTED])
        draw = contenders(names, lambda: even_mask(32, 32), train=train, dim=64, heads=4, depth=2)
        race(f"2 x EncoderBlock(64, 4), 32 x 32, half padding, {mode}", draw, 2)

    def request() -> Tensor:
        return full_mask(1, random.randint(8, 24))

    draw = contenders([OURS, *PADDED], request, train=False, dim=128, heads=4, depth=4)
    race("4 x EncoderBlock(128, 4), one request of 8 to 24 tokens", draw, 1)


def compiled() -> None:
    for train, mode in MODES.items():
        names = [OURS_COMPILED, OURS, *SORTED, BERT_COMPILED if train else NESTED]
        draw = contenders(names, SKEWED, train=train, depth=2)
        race(f"2 x EncoderBlock(384, 12), 32 x 256 skewed, {mode}", draw)


def packed() -> None:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True, norm_first=True)
    ours, bert = from_torch(layer, causal=False), bert_encoder(256, 4, 1)

    def draw() -> dict[str, Work]:
        padded, mask = torch.randn(48, 300, 256), skewed_mask(48, 300)
        x, layout = pack_batch([row[real] for row, real in zip(padded, mask, strict=True)], 1024)
        blocked = ~pairwise_mask(layout).repeat_interleave(4, 0)
        blocked &= ~torch.eye(x.shape[1], dtype=torch.bool)  # Padding must see something.
        works = {
            OURS: step(ours, lambda: ours(x, layout), train=True),
            "torch, with a block-diagonal mask": step(layer, lambda: layer(x, blocked), train=True),
        }
        for name, groups in SORTED.items():
            parts = sorted_groups(padded, mask, groups)
            works[name] = step(bert, *(forward(name, bert, *part) for part in parts), train=True)
        return works

    rows = [torch.randn(5, 256), torch.randn(3, 256)]
    x, layout = pack_batch(rows)
    agree(ours(x, layout), layer(x, ~pairwise_mask(layout)[0]))
    race("EncoderBlock(256, 4), 48 documents in rows of 1,024, forward and backward", draw)


def chart() -> None:
    shares, figure = [0.0, 0.2, 0.4, 0.6, 0.8], Figure((9, 3.6), layout="constrained")
    figure.suptitle("2 x EncoderBlock(384, 12), 8 x 256", fontsize=10)
    for axes, (train, mode) in zip(figure.subplots(1, 2), MODES.items(), strict=True):
        names = [OURS, BERT, "BERT, sorted into 4 groups"] + ([] if train else [NESTED])
        masks = [partial(even_mask, 8, 256, share) for share in shares]
        found = [measure(contenders(names, mask, train=train, depth=2)) for mask in masks]
        for name in names:
            times = [median(each[name]) * 1e3 for each in found]
            axes.plot([100 * share for share in shares], times, marker="o", label=name)
        axes.set(title=mode, xlabel="padding (% of the batch)", ylabel="ms", ylim=0)
    axes.legend(fontsize=8)
    figure.savefig(path := Path(__file__).parents[1] / "docs" / "padding.png", dpi=110)
    print(f"\nwrote {path.name}")
