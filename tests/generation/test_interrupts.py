"""Ctrl-C, raised at one line after another of the package and of torch's gradient modes."""

import copy
import itertools
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

import maskedlayers as ml
from maskedlayers.models import GPT
from tests.cases import close

PROMPTS = ml.pad_batch([[1, 2], [3]])
OWN_LINES = ("maskedlayers.generation", "torch.autograd.grad_mode")
CACHES_LINES = ("maskedlayers.core.cache",)


class CtrlC:
    """Raises at the `n`-th line that runs in `modules`. A loop's later turns add little, so a line
    counts only the first few times that it is reached."""

    def __init__(self, n, modules):
        self.left, self.modules, self.visits, self.where = n, modules, Counter(), None

    def trace(self, frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(self.modules):
            return None
        line = frame.f_code.co_filename, frame.f_lineno
        self.visits[line] += event == "line"
        if event == "line" and self.visits[line] <= 3:
            self.left -= 1
            if self.left < 0:
                self.where = line
                raise KeyboardInterrupt
        return self.trace

    def run(self, function):
        """Whether `function` was interrupted."""
        before = sys.gettrace()
        sys.settrace(self.trace)
        try:
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False


@pytest.fixture
def model():
    model = GPT(7, 4, num_heads=1, num_layers=1, dropout=0.5)
    model.embedding.eval()
    return model


def modes(model):
    return torch.is_grad_enabled(), [part.training for part in model.modules()]


def fail_at_the_second_token(logits, tokens, mask):
    return logits + 0 / (tokens.shape[1] - 3)


def run(kind, model, cache, received):
    """Make one kind of call, and put the tokens that it hands over in `received`."""
    options = {"max_new_tokens": 2, "cache": cache}
    if kind == "stream":
        for token, _ in ml.stream(model, *PROMPTS, **options):
            received.append(token)
    elif kind == "failing":
        with suppress(ZeroDivisionError):
            ml.generate(model, *PROMPTS, edit_logits=fail_at_the_second_token, **options)
    else:
        new, _ = ml.generate(model, *PROMPTS, num_beams=2 if kind == "beams" else 1, **options)
        received += new.unbind(1)


KINDS = ["greedy", "beams", "stream", "failing"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_mode_is_back_and_other_threads_can_go_on(kind, model):
    before, pool = modes(model), ThreadPoolExecutor(1)
    for n in itertools.count():
        ctrl_c = CtrlC(n, OWN_LINES)
        if not ctrl_c.run(lambda: run(kind, model, None, [])):
            break
        assert modes(model) == before, ctrl_c.where
        # A hold that was left behind shows only now, as does a lock.
        pool.submit(ml.generate, model, *PROMPTS, max_new_tokens=0).result(timeout=60)
        assert modes(model) == before, ctrl_c.where
    pool.shutdown()
    assert (ctrl_c.where, n > 100) == (None, True)


@pytest.mark.parametrize("modules", [OWN_LINES, CACHES_LINES], ids=["generation", "cache"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_holds_just_what_the_caller_received(kind, modules, model):
    model.eval().requires_grad_(False)
    past, question = ml.KVCache(), torch.tensor([[4], [5]])
    model(torch.tensor([[6], [2]]), cache=past)

    def answer(cache):
        with torch.no_grad():
            return model(question, cache=cache), cache.lengths

    def expected(received):
        cache = copy.copy(past)
        if received:
            model(*PROMPTS, cache=cache)
            model(torch.stack(received, 1), cache=cache)
        return answer(cache)

    answers = {}
    for n in itertools.count():
        cache, received, ctrl_c = copy.copy(past), [], CtrlC(n, modules)
        interrupted = ctrl_c.run(lambda: run(kind, model, cache, received))  # noqa: B023
        if len(received) not in answers:
            answers[len(received)] = expected(received)
        try:
            close(answer(cache), answers[len(received)])
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"after Ctrl-C at {ctrl_c.where}") from error
        if not interrupted:
            break
    assert (ctrl_c.where, n > 50) == (None, True)


def test_an_interrupted_call_leaves_dropout_off_for_another_thread(model):
    before, inside, go_on = modes(model), threading.Event(), threading.Event()

    def pause(logits, tokens, mask):
        inside.set()
        go_on.wait(60)
        return logits

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ml.generate, model, *PROMPTS, max_new_tokens=1, edit_logits=pause)
        try:
            assert inside.wait(60)
            for n in itertools.count():
                ctrl_c = CtrlC(n, ("maskedlayers.generation.evaluating",))
                interrupted = ctrl_c.run(lambda: run("greedy", model, None, []))
                assert not any(part.training for part in model.modules()), ctrl_c.where
                if not interrupted:
                    break
        finally:
            go_on.set()
        other.result(timeout=60)
    assert modes(model) == before


def test_a_call_inside_a_call_leaves_dropout_off_until_the_outer_one_ends(model):
    before, seen = modes(model), []

    def look_ahead(logits, tokens, mask):
        ml.generate(model, tokens, mask, max_new_tokens=1)
        seen.append(modes(model))
        return logits

    ml.generate(model, *PROMPTS, max_new_tokens=1, edit_logits=look_ahead)
    assert seen == [(False, [False] * len(before[1]))]
    assert modes(model) == before
