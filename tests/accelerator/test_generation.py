"""On an accelerator, generation gives what it does on the CPU, and seldom waits for the device."""

import pytest
import torch

import maskedlayers as ml
from maskedlayers.models import GPT, Seq2Seq
from tests.accelerator.device import Generator, counting, without_float64
from tests.cases import close

VOCAB = 30
SIZES = {"6 layers": (6, [9, 3, 5, 1]), "1 layer": (1, [2, 40]), "12 rows": (3, range(1, 13))}
each_size = pytest.mark.parametrize(("layers", "lengths"), SIZES.values(), ids=SIZES)


def request(kind, layers, lengths, device):
    """A model, uneven prompts, and a context if the model takes one."""
    model = kind(VOCAB, 16, num_heads=2, num_layers=layers).to(device)
    mask = ml.lengths_to_mask(list(lengths))
    tokens, mask = torch.randint(VOCAB, mask.shape).to(device), mask.to(device)
    context = {"context": tokens.flip(0), "context_mask": mask.flip(0)} if kind is Seq2Seq else {}
    return {"model": model, "tokens": tokens, "mask": mask, **context}


def one_step(run):
    """The uploads and waits that a fifth token adds to `run(max_new_tokens)`, and their places."""
    with counting() as four:
        run(4)
    with counting() as five:
        run(5)
    return five.uploads - four.uploads, five.waits - four.waits, five.places - four.places


def end_row_0_at(step):
    """An `edit_logits` that does not use the host. Token 0 ends the first row, and no other."""

    def edit(logits, tokens, mask):
        logits[:, 0].fill_(-torch.inf)
        if tokens.shape[1] == step:
            logits[0, 0].fill_(1e9)
        return logits

    return edit


@each_size
@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.5}, {"temperature": 0.8, "top_k": 9, "top_p": 0.9}],
    ids=["greedy", "penalty", "sampling"],
)
def test_a_step_uploads_three_times_and_waits_once(layers, lengths, options, accelerator):
    given = request(GPT, layers, lengths, accelerator) | options
    uploads, waits, places = one_step(lambda count: ml.generate(**given, max_new_tokens=count))
    assert uploads <= 3 and waits == 1, places


def test_so_does_a_step_of_a_stream_into_the_callers_cache(accelerator):
    given = request(GPT, 6, [9, 3, 5, 1], accelerator)
    steps = ml.stream(**given, max_new_tokens=3, cache=ml.KVCache())
    next(steps)
    with counting() as counts:
        next(steps)
    assert counts.uploads <= 3 and counts.waits == 1, counts


@each_size
def test_so_does_a_step_after_a_row_has_left(layers, lengths, accelerator):
    given = request(GPT, layers, lengths, accelerator)
    given |= {"eos_token_id": 0, "edit_logits": end_row_0_at(max(lengths))}
    uploads, waits, places = one_step(lambda count: ml.generate(**given, max_new_tokens=count))
    assert uploads <= 3 and waits == 1, places


@pytest.mark.parametrize("shared", [False, True], ids=["leaves", "stays as padding"])
def test_a_row_that_finishes_costs_no_wait(shared, accelerator):
    given = request(GPT, 6, [9, 3, 5, 1], accelerator)
    given |= {"eos_token_id": 0, "edit_logits": end_row_0_at(9)}
    steps = ml.stream(**given, max_new_tokens=3, cache=ml.KVCache() if shared else None)
    next(steps)
    with counting() as counts:
        _, real = next(steps)
    assert real.tolist() == [False, True, True, True]
    assert counts.waits == 1, counts


@each_size
@pytest.mark.parametrize(("kind", "most"), [(GPT, 3), (Seq2Seq, 4)])
@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_a_step_with_beams_waits_three_times_or_four_with_a_context(
    layers, lengths, kind, most, penalty, accelerator
):
    given = request(kind, layers, lengths, accelerator)
    given |= {"num_beams": 3, "repetition_penalty": penalty}
    _, waits, places = one_step(lambda count: ml.generate(**given, max_new_tokens=count))
    assert 1 <= waits <= most, places


@pytest.mark.parametrize("kind", [GPT, Seq2Seq])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("search", ["greedy", "beams", "sampling"])
def test_the_tokens_are_those_of_the_cpu(kind, shared, search, accelerator):
    def run(device, generator):
        torch.manual_seed(0)
        given = request(kind, 2, [4, 1, 3], device)
        given |= {"eos_token_id": 0, "edit_logits": end_row_0_at(5), "repetition_penalty": 1.5}
        if search == "sampling":
            given |= {"top_k": 9, "generator": [generator().manual_seed(i) for i in range(3)]}
        given |= {"num_beams": 3 if search == "beams" else 1}
        return ml.generate(**given, max_new_tokens=5, cache=ml.KVCache() if shared else None)

    with without_float64():
        found = run(accelerator, Generator)
    assert {tensor.device.type for tensor in found} == {accelerator}
    close(found, run("cpu", torch.Generator), 0)


def test_a_users_model_passes_the_probe(accelerator):
    class Mine(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, tokens, mask, cache):
            return self.inner(tokens, mask, cache=cache)

    given = request(GPT, 2, [4, 1, 3], accelerator) | {"max_new_tokens": 4}
    close(ml.generate(**given | {"model": Mine(given["model"])}), ml.generate(**given), 0)
