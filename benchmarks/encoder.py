"""A stack of encoder blocks against torch's, transformers' and x-transformers'."""

from functools import partial
from pathlib import Path

import torch
import transformers
import x_transformers
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.harness import Work, agree, even_mask, medians, race, skewed_mask, step
from maskedlayers import EncoderBlock, MaskedSequential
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
        run = torch.compile(model, fullgraph=True) if name.endswith("compiled") else model
        forward = partial(run, x, given)
    elif name.startswith("nn.TransformerEncoder"):
        model = torch_encoder(nested=name == NESTED)
        forward = partial(model, x, src_key_padding_mask=~mask if padded else None)
    elif name == "transformers BERT":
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
    return step(model, forward, train=train)


def contenders(
    mask: Tensor, train: bool, names: list[str], dim: int = 384, heads: int = 12, depth: int = 6
) -> dict[str, Work]:
    x = torch.randn(*mask.shape, dim)
    return {name: contender(name, x, mask, heads, depth, train) for name in names}


def main() -> None:
    mask = skewed_mask(32, 256)
    title = f"6 x EncoderBlock(384, 12), 32 x 256, {mask.float().mean():.0%} real"
    race(f"{title}, forward and backward", contenders(mask, True, NAMES), 120)

    # The machine's rate is that of the largest product in the block, timed in the same rounds.
    lengths, dim = mask.sum(1), 384
    a, b = torch.randn(int(lengths.sum()), dim), torch.randn(4 * dim, dim)
    product = {"one matrix product": lambda: a @ b.T}
    found = race(f"{title}, inference", contenders(mask, False, [*NAMES, NESTED]) | product, 60)
    rate = 2 * len(a) * b.numel() / found["one matrix product"]
    flops = 6 * int((24 * lengths * dim**2 + 4 * lengths**2 * dim).sum())
    share = flops / found["maskedlayers"] / rate
    print(f"  the real tokens' FLOPs run at {share:.0%} of that product's {rate / 1e9:.0f} GFLOP/s")

    full = torch.ones(16, 128, dtype=torch.bool)
    race("the same, 16 x 128, no padding, inference", contenders(full, False, [*NAMES, NESTED]))
    race("the same, 16 x 128, no padding, forward and backward", contenders(full, True, NAMES))
    toy = contenders(even_mask(32, 32), True, NAMES, dim=64, heads=4, depth=2)
    race("2 x EncoderBlock(64, 4), 32 x 32, half padding, forward and backward", toy, 5)


def compiled() -> None:
    names = ["maskedlayers", "maskedlayers, compiled"]
    for train, mode in ((True, "forward and backward"), (False, "inference")):
        race(f"the skewed batch, {mode}", contenders(skewed_mask(32, 256), train, names))
    full = torch.ones(16, 128, dtype=torch.bool)
    race("16 x 128, no padding, inference", contenders(full, False, names))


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
