"""A stack of encoder blocks against torch's, transformers' and x-transformers'."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
import x_transformers
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.harness import Work, agree, even_mask, medians, race, skewed_mask, step
from maskedlayers import EncoderBlock, Layout, MaskedSequential, pack_batch, pairwise_mask
from maskedlayers.convert import from_torch

NAMES = ["maskedlayers", "nn.TransformerEncoder", "transformers BERT", "x-transformers"]
NESTED = "nn.TransformerEncoder, nested"


def contender(name: str, x: Tensor, mask: Tensor, heads: int, depth: int, train: bool) -> Work:
    dim, padded = x.shape[-1], not mask.all()
    given = mask if padded else None  # Every peer is fastest with no mask at all.

    def torch_encoder(nested: bool) -> nn.Module:
        # The nested fast path takes only post-norm layers, which do the same arithmetic.
        layer = nn.TransformerEncoderLayer(
            dim, heads, 4 * dim, 0.0, "gelu", batch_first=True, norm_first=not nested
        )
        return nn.TransformerEncoder(layer, depth, enable_nested_tensor=nested)

    torch.manual_seed(0)
    if name.startswith("maskedlayers"):
        model = MaskedSequential(*(EncoderBlock(dim, heads) for _ in range(depth)))
        twin = torch_encoder(nested=False)
        model.load_state_dict(from_torch(twin, causal=False).state_dict())
        with torch.no_grad():
            agree(model(x[:2], mask[:2])[mask[:2]], twin(x[:2], None, ~mask[:2])[mask[:2]])
        # Off the CPU, it is a Layout that skips the padding.
        forward = partial(model, x, Layout(mask) if padded and not x.is_cpu else given)
    elif name.startswith("nn.TransformerEncoder"):
        model = torch_encoder(nested=name == NESTED)
        forward = partial(model, x, src_key_padding_mask=~mask if padded else None)
    elif name.startswith("transformers BERT"):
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
        model = transformers.BertModel(config).encoder

        def forward() -> Tensor:
            return model(x, attention_mask=mask[:, None, None] if padded else None)[0]
    else:
        model = x_transformers.Encoder(
            dim=dim, depth=depth, heads=heads, attn_dim_head=dim // heads, attn_flash=True
        )
        forward = partial(model, x, mask=given)
    if name.endswith("compiled"):
        forward = torch.compile(forward, fullgraph=name.startswith("maskedlayers"))
    return step(model, forward, train=train)


def contenders(
    mask: Tensor, train: bool, names: list[str], dim: int = 384, heads: int = 12, depth: int = 6
) -> dict[str, Work]:
    x = torch.randn(*mask.shape, dim)
    return {name: contender(name, x, mask, heads, depth, train) for name in names}


def main() -> None:
    mask = skewed_mask(32, 256)
    title = f"6 x EncoderBlock(384, 12), 32 x 256, {mask.float().mean():.0%} real"
    race(f"{title}, forward and backward", contenders(mask, True, NAMES), 60)

    # The machine's rate is that of the block's largest product, in the faster of two forms.
    lengths, dim = mask.sum(1), 384
    a, b = torch.randn(1, 1, int(lengths.sum()), dim), torch.randn(4 * dim, dim)
    products = {
        "one product, by BLAS": lambda: a @ b.T,
        "one product, as a convolution": lambda: F.conv2d(
            a.permute(0, 3, 1, 2), b[..., None, None]
        ),
    }
    works = contenders(mask, False, [*NAMES, NESTED])
    without = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)(works["maskedlayers"])
    found = race(f"{title}, inference", works | {"maskedlayers, by BLAS": without} | products, 60)
    rate = 2 * a.shape[2] * b.numel() / min(found[name] for name in products)
    flops = 6 * int((24 * lengths * dim**2 + 4 * lengths**2 * dim).sum())
    share = flops / found["maskedlayers"] / rate
    print(
        f"  the real tokens' FLOPs run at {share:.0%} of the faster one's {rate / 1e9:.0f} GFLOP/s"
    )

    full = torch.ones(16, 128, dtype=torch.bool)
    race("the same, 16 x 128, no padding, inference", contenders(full, False, [*NAMES, NESTED]))
    race("the same, 16 x 128, no padding, forward and backward", contenders(full, True, NAMES))


def small() -> None:
    toy = contenders(even_mask(32, 32), True, NAMES, dim=64, heads=4, depth=2)
    race("2 x EncoderBlock(64, 4), 32 x 32, half padding, forward and backward", toy, 5)
    toy = contenders(even_mask(32, 32), False, [*NAMES, NESTED], dim=64, heads=4, depth=2)
    race("the same, inference", toy, 3)
    one = contenders(torch.ones(1, 16, dtype=torch.bool), False, NAMES, dim=128, heads=4, depth=4)
    race("one request: 4 x EncoderBlock(128, 4), 1 x 16", one, 3)


def compiled() -> None:
    names = [f"{name}, compiled" for name in NAMES[:3]] + [NAMES[0]]
    race(
        "the skewed batch, forward and backward", contenders(skewed_mask(32, 256), True, names), 40
    )
    names = [names[0], NESTED, NAMES[0]]
    race("the skewed batch, inference", contenders(skewed_mask(32, 256), False, names))


def packed() -> None:
    x, layout = pack_batch(
        [torch.randn(n, 256) for n in skewed_mask(48, 300).sum(1).tolist()], 1024
    )
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True, norm_first=True)
    ours, blocked = from_torch(layer, causal=False), ~pairwise_mask(layout).repeat_interleave(4, 0)
    blocked &= ~torch.eye(1024, dtype=torch.bool)  # Padding must see something.
    agree(ours(x, layout)[layout.mask], layer(x, blocked)[layout.mask])
    contenders = {
        "maskedlayers": step(ours, lambda: ours(x, layout), train=True),
        "torch, with a block-diagonal mask": step(layer, lambda: layer(x, blocked), train=True),
    }
    race("EncoderBlock(256, 4), 48 documents in rows of 1,024, forward and backward", contenders)


def chart() -> None:
    shares, figure = [0.0, 0.2, 0.4, 0.6, 0.8], Figure((9, 3.6), layout="constrained")
    for axes, train in zip(figure.subplots(1, 2), (True, False), strict=True):
        names = NAMES if train else [*NAMES, NESTED]
        found = [medians(contenders(even_mask(8, 256, s), train, names), 0) for s in shares]
        for name in names:
            times = [each[name] * 1e3 for each in found]
            axes.plot([100 * s for s in shares], times, marker="o", label=name)
        axes.set(xlabel="padding (% of the batch)", ylabel="ms", ylim=0)
        axes.set_title("forward and backward" if train else "inference")
    axes.legend(fontsize=8)
    figure.savefig(path := Path(__file__).parents[1] / "docs" / "padding.png", dpi=110)
    print(f"\nwrote {path.name}")
