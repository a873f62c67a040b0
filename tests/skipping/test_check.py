"""`check_skipping` compares the user's own call with and without the change."""

import copy
import functools
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import masked_mean
from maskedlayers.testing import LeakError, check_skipping, sandbox
from tests.accelerator import device as simulated
from tests.cases import close
from tests.skipping.models import MASKS, batch, pair, plain, rows_seen

MASK = MASKS["right"]
each_state = pytest.mark.parametrize("changed", [False, True], ids=["unchanged", "changed"])


def state_of(model):
    parts = [(type(part), part.training, set(vars(part))) for part in model.modules()]
    rates = [part.p for part in model.modules() if isinstance(part, nn.Dropout)]
    return parts, rates, [id(each.grad) for each in model.parameters()]


def with_dropout(changed, name="bert"):
    config = plain(name, "base").config
    config.attention_dropout = 0.1
    model = transformers.AutoModel.from_config(config)
    return ml.skip_padding(model) if changed else model


USES = {
    "pooled": lambda hidden: masked_mean(hidden, MASK),
    "real tokens": lambda hidden: {"tokens": [hidden[MASK.to(hidden.device)]]},
    "number": lambda hidden: nn.Dropout()(hidden[:, 0]).abs().sum().item(),
    "array": lambda hidden: hidden[:, 0].detach().numpy(),
    "object": lambda hidden: SimpleNamespace(first=hidden[:, 0], names=numpy.array(["a"])),
    "sparse": lambda hidden: hidden[:, 0].relu().to_sparse(),
    "text": lambda hidden: [str(each) for each in hidden[:, 0].argmax(1).tolist()],
}


@each_state
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_right_call_passes_and_gives_the_share_that_was_computed(changed, use):
    model, given = with_dropout(changed), batch("right", labels=False)
    before, random = state_of(model), torch.get_rng_state()
    with rows_seen(model) as seen:
        share = check_skipping(model, lambda: use(model(**given)[0]))
    assert share == pytest.approx(seen[-1] / MASK.numel()) and share < 0.5
    assert state_of(model) == before and torch.equal(torch.get_rng_state(), random)


LEAKS = {
    "mean": lambda hidden: hidden.mean(1),
    "everything": lambda hidden: hidden,
    "number": lambda hidden: hidden.sin().mean().item(),
    "array": lambda hidden: hidden.amax(1).numpy(),
    "text": lambda hidden: str(hidden.argmax(1).tolist()),
    "beside a large result": lambda hidden: (hidden[:, 0] * 1e9, hidden.mean(1)),
    "among fillers": lambda hidden: nn.functional.pad(hidden.mean(1), (0, 99), value=-1e9),
    "inside an object": lambda hidden: (hidden[:, 0], SimpleNamespace(mean=hidden.mean(1))),
    "length": lambda hidden: hidden[hidden > 0],
}


@each_state
@pytest.mark.parametrize("use", LEAKS.values(), ids=LEAKS)
@torch.no_grad()
def test_a_call_that_reads_the_padding_is_found_without_gradients(changed, use):
    model, given = with_dropout(changed), batch("right", labels=False)
    before = state_of(model)
    with pytest.raises(LeakError, match="only what your program uses, such as a loss"):
        check_skipping(model, lambda: use(model(**given)[0]))
    assert state_of(model) == before


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_call_may_take_a_training_step(name, reentrant):
    def step(pool):
        loss = pool(model(**given)[0]).sin().sum()
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return loss

    model, given = with_dropout(True, name), batch("right", labels=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**given)[0][MASK].sum().backward()
    before, weights = state_of(model), copy.deepcopy(model.state_dict())
    assert check_skipping(model, lambda: step(USES["pooled"])) < 0.5
    with pytest.raises(LeakError, match="the loss reads the padding"):
        check_skipping(model, lambda: step(LEAKS["mean"]))
    assert state_of(model) == before
    close(model.state_dict(), weights, 0)


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
def test_it_packs_any_batch_on_each_device_and_allows_for_rounding(precision, device, monkeypatch):
    if device == simulated.NAME:  # torch can make it no generator, and it draws from the CPU's.
        monkeypatch.setattr(sandbox, "generator", lambda seed, _: torch.Generator())
    model = plain("llama", "language").to(device)
    model = model.bfloat16() if precision == "bfloat16" else model
    given = {key: each.to(device) for key, each in batch("right", labels=False).items()}

    @torch.autocast(device, torch.bfloat16, enabled=precision == "autocast")
    def call():
        return model(**given).logits.float()[MASK.to(device)]

    assert check_skipping(model, call) < 0.5


def test_it_tells_when_nothing_is_skipped_and_leaves_the_warning_to_come():
    model, given = pair("llama", "language")[0], batch()
    model.set_attn_implementation("eager")
    for run in (lambda call: check_skipping(model, call), lambda call: call() * 0 + 1):
        with pytest.warns(match="'eager'"):
            assert run(lambda: model(**given).loss) == 1


def test_a_check_that_would_prove_nothing_says_so():
    (model, other), given = pair("llama", "language"), batch()
    for call in (
        lambda: model(given["input_ids"]).logits,
        lambda: model(given["input_ids"], torch.ones(4, 40)).logits,
        lambda: other(**given).loss,
    ):
        with pytest.raises(ValueError, match="never ran this model on padding"):
            check_skipping(model, call)
    with pytest.raises(ValueError, match="ran the model only the first time"):
        check_skipping(model, functools.cache(lambda: model(**given).loss))
    with pytest.raises(ValueError, match=r"cannot compare call\(\)\[1\], which is a set"):
        check_skipping(model, lambda: (loss := model(**given).loss, {loss}))
    with pytest.raises(ValueError, match="returned no tensor"):
        check_skipping(model, lambda: model(**given).loss.backward())
    with pytest.raises(TypeError, match="a function without arguments"):
        check_skipping(model, model(**given).loss)


def test_a_call_may_return_gradients_of_which_some_are_zero_in_theory():
    model, given = plain("bert", "masked"), batch()
    weights = list(model.parameters())
    assert check_skipping(model, lambda: torch.autograd.grad(model(**given).loss, weights)) < 0.6


@torch.no_grad()
def test_it_also_changes_the_models_that_are_not_changed_yet():
    both, given = nn.ModuleList(pair("bert", "base")), batch("right", labels=False)
    before = state_of(both)
    with pytest.raises(LeakError):
        check_skipping(both, lambda: (both[0](**given)[0][MASK], both[1](**given)[0].mean(1)))
    assert state_of(both) == before
