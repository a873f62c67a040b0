"""One graph for every mask, with `max_tokens`: in ONNX Runtime, and as a CUDA graph."""

from collections.abc import Callable
from functools import partial

import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import Dim

from benchmarks.encoder import (
    BERT,
    SKEWED,
    SORTED,
    TORCH,
    bert_encoder,
    our_encoder,
    sorted_groups,
    torch_encoder,
)
from benchmarks.harness import MODES, OURS, Work, agree, as_users_run, race, step
from maskedlayers import Layout

SIZES = DIM, _, _ = 384, 12, 6
MAX_TOKENS = 2560  # A skewed batch has at most 30% of 32 x 256, and this is the next 256.
BOUNDED, COUNTED = f"{OURS}, max_tokens={MAX_TOKENS}", f"{OURS}, max_tokens from the mask"
PLAIN = "our blocks with a plain mask"


class Calling(nn.Module):
    """A `model`, and how to call it on a batch and its mask."""

    def __init__(
        self, model: nn.Module, call: Callable[[nn.Module, Tensor, Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.call(self.model, x, mask)


def contenders() -> dict[str, nn.Module]:
    ours = our_encoder(*SIZES)
    return {
        BOUNDED: Calling(ours, lambda m, x, mask: m(x, Layout(mask, max_tokens=MAX_TOKENS))),
        COUNTED: Calling(ours, lambda m, x, mask: m(x, Layout(mask, max_tokens=mask.sum().item()))),
        PLAIN: Calling(ours, lambda m, x, mask: m(x, mask)),
        BERT: Calling(bert_encoder(*SIZES), lambda m, x, mask: m(x, mask[:, None, None])[0]),
        TORCH: Calling(torch_encoder(*SIZES), lambda m, x, mask: m(x, None, ~mask)),
    }


def in_onnx_runtime(model: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    axes = {0: Dim("batch"), 1: Dim("time")}
    example = torch.randn(32, 256, DIM), SKEWED()
    program = torch.onnx.export(
        model.eval(), example, dynamic_shapes=(axes, axes), dynamo=True, verbose=False
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise one model's idle threads would slow the next model down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return lambda x, mask: torch.tensor(
        session.run(None, {"x": x.numpy(), "mask": mask.numpy()})[0]
    )


def onnx() -> None:
    """Sorting is not timed."""
    runs = {name: in_onnx_runtime(model) for name, model in contenders().items() if name != TORCH}

    def in_groups(name: str, groups: list[tuple[Tensor, Tensor]]) -> Work:
        return lambda: [runs[name](*group) for group in groups]

    def draw() -> dict[str, Work]:
        x, mask = torch.randn(32, 256, DIM), SKEWED()
        works: dict[str, Work] = {name: partial(run, x, mask) for name, run in runs.items()}
        works |= {name: in_groups(BERT, sorted_groups(x, mask, n)) for name, n in SORTED.items()}
        return works | {
            f"{OURS}, the same, sorted into 8 groups": in_groups(COUNTED, sorted_groups(x, mask, 8))
        }

    works = draw()
    for name in (BOUNDED, COUNTED):
        agree(works[name](), works[PLAIN]())
    race("6 x EncoderBlock(384, 12) in ONNX Runtime, 32 x 256 skewed", draw)


def cuda_graphs() -> None:
    models = {name: model for name, model in contenders().items() if name not in (COUNTED, PLAIN)}
    for train, mode in MODES.items():
        torch.compiler.reset()
        runs = {
            name: torch.compile(model, mode="reduce-overhead") for name, model in models.items()
        }

        def draw(runs: dict = runs, train: bool = train) -> dict[str, Work]:
            x, mask = torch.randn(32, 256, DIM), SKEWED()
            return {
                name: step(run, partial(new_step, run, x, mask), train=train)
                for name, run in runs.items()
            }

        for _ in range(3):  # A graph is compiled, warmed up, and only then recorded.
            for work in draw().values():
                as_users_run()(work)()
        race(f"6 x EncoderBlock(384, 12), reduce-overhead, 32 x 256 skewed, {mode}", draw, 2)


def new_step(run: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    torch.compiler.cudagraph_mark_step_begin()
    return run(x, mask)
