"""Training and decoding a GPT-2 with random weights, against transformers."""

import random
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.harness import (
    OURS,
    PLAIN_PRODUCT,
    Draw,
    Work,
    full_mask,
    race,
    skewed_mask,
    step,
    with_plain_product,
)
from maskedlayers import generate, token_positions
from maskedlayers.convert import from_transformers

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FLATTENED, PADDED = "transformers, flattened, with logits_to_keep", "transformers, padded"


def one_prompt() -> Tensor:
    return full_mask(1, random.randint(24, 40))


def compare_generation(
    title: str, source: nn.Module, draw_mask: Callable[[], Tensor], count: int, **options: int
) -> None:
    source.eval().generation_config.eos_token_id = None  # So that both always make `count` tokens.
    ours, options = from_transformers(source), {"max_new_tokens": count, **options}

    def draw() -> dict[str, Work]:
        mask = draw_mask().flip(1)
        tokens = torch.randint(1000, mask.shape)
        given = {"attention_mask": mask.long(), "do_sample": False, "pad_token_id": 0, **options}

        def mine() -> Tensor:
            return generate(ours, tokens, mask, **options)[0]

        def theirs() -> Tensor:
            return source.generate(tokens, **given)[:, -count:]

        return {OURS: mine, PLAIN_PRODUCT: with_plain_product(mine), "transformers": theirs}

    race(f"{title}, {count} new tokens", draw, 2, same=True)


def decoding() -> None:
    config = transformers.GPT2Config(
        vocab_size=1000, n_embd=128, n_head=4, n_layer=4, bos_token_id=0, eos_token_id=0
    )
    source, title = transformers.GPT2LMHeadModel(config), "GPT-2 of 4 layers and dim 128"
    many, few = partial(skewed_mask, 16, 32), partial(skewed_mask, 4, 32)
    compare_generation(f"{title}, one prompt of 24 to 40", source, one_prompt, 100)
    compare_generation(f"{title}, 16 skewed prompts", source, many, 100)
    compare_generation(f"{title}, 4 prompts, 4 beams", source, few, 40, num_beams=4)


def training_steps() -> Draw:
    """The loss on the second half of each row, and its backward pass. Flattening is not timed."""
    config = transformers.GPT2Config(n_embd=384, n_head=6, n_layer=6, use_cache=False, **NO_DROPOUT)
    source = transformers.GPT2LMHeadModel(config)
    ours = from_transformers(source)

    def draw() -> dict[str, Work]:
        mask = skewed_mask(16, 256)
        tokens, positions = torch.randint(config.vocab_size, mask.shape), token_positions(mask)
        scored = mask & (positions >= mask.sum(1, keepdim=True) // 2) & (positions > 0)
        labels, targets = tokens.masked_fill(~scored, -100), tokens[scored]
        one_row = {
            "input_ids": tokens[mask][None],
            "position_ids": positions[mask][None],
            "logits_to_keep": scored[mask][1:].nonzero()[:, 0],
        }

        def flattened() -> Tensor:
            return F.cross_entropy(source(**one_row).logits[0], targets)

        def padded() -> Tensor:
            return source(tokens, attention_mask=mask.long(), labels=labels).loss

        mine = step(ours, lambda: ours(tokens, mask, target_mask=scored), train=True)
        return {
            OURS: mine,
            PLAIN_PRODUCT: with_plain_product(mine),
            FLATTENED: step(source, flattened, train=True),
            PADDED: step(source, padded, train=True),
        }

    return draw


def training() -> None:
    title = "GPT-2 of 6 layers and dim 384, 16 x 256 skewed, loss on each row's second half"
    race(f"{title}, and backward", training_steps(), same=True)
