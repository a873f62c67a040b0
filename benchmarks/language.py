"""Training and decoding a GPT-2 with random weights, against transformers."""

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.harness import Work, agree, race, skewed_mask, step
from maskedlayers import generate, token_positions
from maskedlayers.convert import from_transformers

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def compare_generation(
    title: str, source: nn.Module, mask: Tensor, count: int, **options: int
) -> None:
    source.eval().generation_config.eos_token_id = None  # So that both always make `count` tokens.
    ours, tokens, mask = from_transformers(source), torch.randint(1000, mask.shape), mask.flip(1)

    def theirs() -> Tensor:
        given = {"attention_mask": mask.long(), "do_sample": False, "pad_token_id": 0, **options}
        return source.generate(tokens, max_new_tokens=count, **given)[:, -count:]

    def mine() -> Tensor:
        return generate(ours, tokens, mask, max_new_tokens=count, **options)[0]

    assert torch.equal(mine(), theirs())
    race(f"{title}, {count} new tokens", {"maskedlayers": mine, "transformers generate": theirs})


def decoding() -> None:
    config = transformers.GPT2Config(
        vocab_size=1000, n_embd=128, n_head=4, n_layer=4, bos_token_id=0, eos_token_id=0
    )
    source, title = transformers.GPT2LMHeadModel(config), "GPT-2 of 4 layers and dim 128"
    compare_generation(f"{title}, one prompt", source, torch.ones(1, 16) == 1, 100)
    compare_generation(f"{title}, 16 skewed prompts", source, skewed_mask(16, 32), 100)
    compare_generation(f"{title}, 4 prompts, 4 beams", source, skewed_mask(4, 32), 40, num_beams=4)


def training_steps(mask: Tensor, check: bool = True) -> dict[str, Work]:
    """The loss on the second half of each row, and its backward pass."""
    config = transformers.GPT2Config(n_embd=384, n_head=6, n_layer=6, use_cache=False, **NO_DROPOUT)
    source = transformers.GPT2LMHeadModel(config)
    ours, tokens = from_transformers(source), torch.randint(config.vocab_size, mask.shape)
    positions, lengths = token_positions(mask), mask.sum(1)
    scored = mask & (positions >= lengths[:, None] // 2) & (positions > 0)
    labels = tokens.masked_fill(~scored, -100)

    def padded(rows: Tensor) -> Tensor:
        own = rows, slice(int(lengths[rows].max()))
        given = {"attention_mask": mask[own].long(), "num_items_in_batch": scored.sum()}
        return source(tokens[own], labels=labels[own], **given).loss

    def flattened() -> Tensor:
        return source(
            tokens[mask][None], position_ids=positions[mask][None], labels=labels[mask][None]
        ).loss

    def flattened_by_hand() -> Tensor:
        keep = scored[mask][1:].nonzero()[:, 0]
        out = source(tokens[mask][None], position_ids=positions[mask][None], logits_to_keep=keep)
        return F.cross_entropy(out.logits[0], tokens[scored])

    losses = {
        "maskedlayers": lambda: ours(tokens, mask, target_mask=scored),
        "transformers, flattened": flattened,
        "the same, with logits_to_keep": flattened_by_hand,
        "transformers, sorted into 4 batches": lambda: sum(map(padded, lengths.argsort().chunk(4))),
        "transformers, padded": lambda: padded(torch.arange(len(mask))),
    }
    if check:
        with torch.no_grad():
            first, *others = (loss() for loss in losses.values())
        for other in others:
            agree(first, other)
    return {
        name: step(ours if name == "maskedlayers" else source, loss, train=True)
        for name, loss in losses.items()
    }


def training() -> None:
    title = "GPT-2 of 6 layers and dim 384, 16 x 256 skewed, loss on each row's second half"
    race(f"{title}, and backward", training_steps(skewed_mask(16, 256)))
