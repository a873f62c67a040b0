"""`skip_padding`, and conversion with dropout, against the same model in its best form."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from benchmarks.harness import (
    AUTOCAST,
    MODES,
    OURS,
    Draw,
    Work,
    agree,
    full_mask,
    race,
    skewed_mask,
    step,
    without_cudnn,
)
from maskedlayers import skip_padding, token_positions
from maskedlayers.convert import from_transformers

SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "attn_implementation": "sdpa"}
SORTED = {f"sorted into {groups} groups": groups for groups in (4, 8, 16)}
SKIPPING, CONVERTED = f"{OURS}, skip_padding", f"{OURS}, converted"
Batch = dict[str, Tensor]


def bert(dropout: float = 0.0) -> nn.Module:
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(intermediate_size=1536, **rates, **SIZES)
    return transformers.BertForSequenceClassification(config)


def qwen3(dim: int = 384, depth: int = 6, kv_heads: int = 2) -> nn.Module:
    heads = {"num_attention_heads": dim // 64, "num_key_value_heads": kv_heads, "head_dim": 64}
    sizes = SIZES | {"hidden_size": dim, "num_hidden_layers": depth, "intermediate_size": 3 * dim}
    config = transformers.Qwen3Config(vocab_size=16_000, use_cache=False, **heads, **sizes)
    return transformers.Qwen3ForCausalLM(config)


def in_groups(batch: Batch, groups: int) -> list[Batch]:
    """Sorted by length, and cut into groups that are only as wide as their longest row."""
    lengths = batch["attention_mask"].sum(1)
    parts = [(rows, int(lengths[rows].max())) for rows in lengths.argsort().chunk(groups)]
    return [
        {key: x[rows, :width] if x.ndim == 2 else x[rows] for key, x in batch.items()}
        for rows, width in parts
    ]


def flattened(batch: Batch) -> Batch:
    real = batch["attention_mask"] == 1
    ids, positions = batch["input_ids"][real][None], token_positions(real)[real][None]
    labels = {"labels": ids.masked_fill(positions == 0, -100)} if "labels" in batch else {}
    return {"input_ids": ids, "position_ids": positions, **labels}


def contenders(
    model: nn.Module,
    draw_mask: Callable[[], Tensor],
    *,
    train: bool,
    convert: bool = False,
    groups: bool = True,
    min_slots: int | None = None,
) -> Draw:
    """In training the model gives its loss, and otherwise its logits. Sorting is not timed."""
    ours = skip_padding(copy.deepcopy(model), min_slots=min_slots)
    is_decoder = model.can_generate()
    converted = from_transformers(model) if convert else None

    def run(model: nn.Module, *batches: Batch) -> Work:
        return step(model, *(lambda b=b: model(**b)[0] for b in batches), train=train)

    def draw() -> dict[str, Work]:
        mask = draw_mask()
        ids = torch.randint(1, 16_000, mask.shape) * mask
        batch = {"input_ids": ids, "attention_mask": mask.long()}
        if train:
            batch["labels"] = ids.masked_fill(~mask, -100) if is_decoder else ids[:, 0] % 2
        works = {SKIPPING: run(ours, batch), "padded": run(model, batch)}
        if converted is not None:
            loss = partial(nn.functional.cross_entropy, target=batch["labels"])
            works[CONVERTED] = step(converted, lambda: loss(converted(ids, mask)), train=True)
        if groups and not mask.all():
            forms = {name: in_groups(batch, count) for name, count in SORTED.items()}
            forms |= {"flattened": [flattened(batch)]} if is_decoder else {}
            works |= {name: without_cudnn(run(model, *parts)) for name, parts in forms.items()}
        return works

    mask = skewed_mask(4, 64)
    check = {"input_ids": 7 * mask.long(), "attention_mask": mask.long()}
    with torch.no_grad():
        agree(*(each.eval()(**check).logits[:, 0] for each in (ours, model)))
    return draw


def skewed(rows: int = 32, time: int = 256) -> None:
    for name, make in (("BERT", bert), ("Qwen3", qwen3)):
        for train, mode in MODES.items():
            draw = contenders(make(), partial(skewed_mask, rows, time), train=train)
            race(f"{name} of 6 layers and dim 384, {rows} x {time} skewed, {mode}", draw)


def large() -> None:
    """Large enough to fill a GPU."""
    for train, mode in MODES.items():
        model = transformers.BertForSequenceClassification(transformers.BertConfig())
        draw = contenders(model, partial(skewed_mask, 128, 512), train=train)
        race(f"BERT of 12 layers and dim 768 with dropout 0.1, 128 x 512 skewed, {mode}", draw)
        draw = contenders(qwen3(1024, 12, 8), partial(skewed_mask, 64, 512), train=train)
        race(f"Qwen3 of 12 layers and dim 1,024, 64 x 512 skewed, {mode}", draw)


def threshold() -> None:
    """Where skipping starts to gain on a GPU. For this it is made to pack a batch of any size."""
    model = transformers.BertForSequenceClassification(transformers.BertConfig())
    for rows in (32, 48, 64, 96, 128, 192) if AUTOCAST else (8, 12, 16, 24, 32):
        for train, mode in MODES.items():
            masks = partial(skewed_mask, rows, 256)
            draw = contenders(model, masks, train=train, groups=False, min_slots=0)
            race(f"BERT-base, {rows} x 256 skewed, always packed, {mode}", draw)


def others() -> None:
    for train, mode in MODES.items():
        draw = contenders(bert(), partial(full_mask, 16, 128), train=train)
        race(f"BERT of 6 layers and dim 384, 16 x 128 with no padding, {mode}", draw, 10)
    draw = contenders(bert(), partial(skewed_mask, 4, 24), train=False)
    race("BERT of 6 layers and dim 384, 4 x 24 skewed, inference", draw, 1)


def dropout() -> None:
    draw = contenders(bert(0.1), partial(skewed_mask, 32, 256), train=True, convert=True)
    race("BERT of 6 layers and dim 384 with dropout 0.1, 32 x 256 skewed, training", draw)
