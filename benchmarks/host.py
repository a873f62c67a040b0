"""The host's time for a call on a GPU, measured without one.

A GPU that waits for its launches is only as fast as the Python that makes them. Here the models are
so small that their arithmetic takes no time. Our layers take their CUDA route, on a FlashAttention
kernel that only copies. So this counts Python and torch's dispatch, and no real kernel or wait.
"""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

from benchmarks.encoder import TORCH, our_encoder, torch_encoder
from benchmarks.harness import MODES, OURS, Work, race, step
from maskedlayers import lengths_to_mask, skip_padding
from maskedlayers.core.attention import flash
from maskedlayers.skipping import plan

DIM, HEADS, DEPTH, SECONDS = 16, 2, 6, 4
Run = Callable[[nn.Module, Tensor, Tensor], Tensor]


@contextmanager
def like_a_gpu() -> Iterator[None]:
    def forward(q: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        return q.clone(), *(q.new_empty(0) for _ in range(4))

    def backward(gradient: Tensor, *saved: Tensor, **_: object) -> tuple[Tensor, ...]:
        return tuple(each.clone() for each in saved[:3])  # Those have the shapes of q, k and v.

    with ExitStack() as undo:
        kernels = torch.library.Library("aten", "IMPL")
        undo.callback(kernels._destroy)
        kernels.impl("_flash_attention_forward", forward, "CPU")
        kernels.impl("_flash_attention_backward", backward, "CPU")
        undo.enter_context(mock.patch.object(flash, "_has_kernel", lambda device: True))
        undo.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        undo.callback(torch.backends.mha.set_fastpath_enabled, True)
        torch.backends.mha.set_fastpath_enabled(False)  # CUDA's autocast turns it off.
        yield


def compare(title: str, contenders: dict[str, tuple[nn.Module, Run]]) -> None:
    def draw(train: bool) -> dict[str, Work]:
        x, mask = torch.randn(2, 5, DIM), lengths_to_mask([5, random.randint(1, 2)])
        lowered = torch.autocast("cpu", torch.bfloat16)
        return {
            name: step(model, lowered(partial(run, model, x, mask)), train=train)
            for name, (model, run) in contenders.items()
        }

    with like_a_gpu():
        for train, mode in MODES.items():
            race(f"The host's time for {title}, {mode}", partial(draw, train), SECONDS)


def blocks() -> None:
    ours = our_encoder(DIM, HEADS, DEPTH), lambda model, x, mask: model(x, mask)
    theirs = torch_encoder(DIM, HEADS, DEPTH), lambda model, x, mask: model(x, None, ~mask)
    compare(f"{DEPTH} x EncoderBlock", {OURS: ours, TORCH: theirs})


def skipping() -> None:
    def run(model: nn.Module, _: Tensor, mask: Tensor) -> Tensor:
        return model(input_ids=mask.long(), attention_mask=mask).last_hidden_state[:, 0]

    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=DIM,
        num_hidden_layers=DEPTH,
        num_attention_heads=HEADS,
        intermediate_size=4 * DIM,
        **rates,
    )
    bert = transformers.BertModel(config)
    contenders = {OURS: (skip_padding(copy.deepcopy(bert)), run), "unchanged": (bert, run)}
    with mock.patch.object(plan, "is_worth_packing", lambda x: False):
        compare("BERT with skip_padding, on a batch too small to pack", contenders)
    compare("BERT with skip_padding, packing", contenders)


def main() -> None:
    blocks()
    skipping()
