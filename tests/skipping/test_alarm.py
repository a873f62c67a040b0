"""A backward pass raises if the loss has read a slot that was skipped, and never otherwise."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import masked_max, masked_mean
from tests.accelerator.device import counting
from tests.cases import close
from tests.skipping.models import MASKS, batch, pair

pytestmark = pytest.mark.usefixtures("packs_any_batch")
MASK = MASKS["right"]
MESSAGE = r"without the mask.*label smoothing.*BiLSTM.*skip_padding\(model, enabled=False\)"


def outputs(model, device="cpu"):
    given = {key: each.to(device) for key, each in batch("right", labels=False).items()}
    return model(**given, output_hidden_states=True)


def bilstm(hidden):
    lstm = nn.LSTM(32, 4, batch_first=True, bidirectional=True)
    return lstm(hidden)[0][MASK].square().sum()


READERS = {
    "mean": lambda out: out.hidden_states[-1].mean(1).square().sum(),
    "an earlier layer": lambda out: out.hidden_states[1].mean(1).square().sum(),
    "bilstm": lambda out: bilstm(out.hidden_states[-1]),
    "outside loss": lambda out: F.cross_entropy(out.logits.mT, torch.ones(4, 40).long()),
    "logits edited in place": lambda out: out.logits.div_(2).logsumexp(2).mean(),
    "entropy": lambda out: (out.logits.softmax(2) * out.logits.log_softmax(2)).sum(2).mean(),
    "splade": lambda out: out.logits.relu().log1p().sum(1).square().mean(),
    "one entry": lambda out: -out.logits[1, 20, 3],
}


@pytest.mark.parametrize("loss", READERS.values(), ids=READERS)
@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_a_loss_that_reads_the_padding_raises(loss, name, reentrant):
    model, _ = pair(name, "masked" if name == "bert" else "language")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with pytest.raises(RuntimeError, match=MESSAGE):
        loss(outputs(model.train())).backward()
    model(**batch()).loss.backward()  # Nothing is left over for the next step.
    loss(outputs(ml.skip_padding(model, enabled=False))).backward()


def test_so_does_one_on_hidden_states_that_were_edited_in_place(device):
    hidden = outputs(pair("bert", "base")[0].to(device), device).last_hidden_state
    hidden /= 2
    with pytest.raises(RuntimeError, match=MESSAGE):
        hidden.square().sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_so_does_trainers_label_smoothing_on_scored_padding(tmp_path):
    def train(labels):
        rows = [{k: each[row] for k, each in (given | labels).items()} for row in range(4)]
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    given, model = batch("right"), pair("llama", "language")[0]
    options = {"label_smoothing_factor": 0.1, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
    assert train({}) > 0
    with pytest.raises(RuntimeError, match=MESSAGE):
        train({"labels": given["input_ids"]})


def renormalised(hidden):
    weights = hidden[..., 0].softmax(1) * MASK
    return (hidden * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1)


MASKED = {
    "mean": lambda hidden: masked_mean(hidden, MASK),
    "max": lambda hidden: masked_max(hidden, MASK),
    "product": lambda hidden: F.normalize(hidden, dim=2) * MASK[..., None],
    "softmax": lambda hidden: (hidden[..., :1] - 1e4 * ~MASK[..., None]).softmax(1) * hidden,
    "cleared in place": lambda hidden: hidden.masked_fill_(~MASK[..., None], 0),
    "renormalised": renormalised,
    "first": lambda hidden: hidden[:, 0],
}


@pytest.mark.parametrize("pool", MASKED.values(), ids=MASKED)
def test_a_masked_loss_gives_the_models_own_gradients(pool):
    def gradient(model):
        torch.manual_seed(1)
        loss = pool(outputs(model).hidden_states[-1].clone()).sin().sum()
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)

    close(*map(gradient, pair("bert", "base")), 1e-3)


def test_so_does_a_divergence_between_two_passes_raise():
    model, given = pair("llama", "language")[0], batch("right", labels=False)
    first = model(**given).logits.log_softmax(2)
    second = model(**given | {"input_ids": given["input_ids"] - 1}).logits.log_softmax(2)
    with pytest.raises(RuntimeError, match=MESSAGE):
        F.kl_div(first, second, log_target=True, reduction="sum").backward()


@pytest.mark.parametrize("how", ["weights", "autocast"])
@pytest.mark.filterwarnings("error")
def test_in_half_precision_a_faint_share_warns_once_for_hidden_states_and_raises_for_logits(how):
    def step(output, faint):
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            out = outputs(model)
        slots = out.logits if output == "logits" else out.hidden_states[1]
        (slots * torch.where(MASK, 1, faint)[..., None]).sum().backward()

    model = pair("llama", "language")[0].to(torch.bfloat16 if how == "weights" else None)
    step("hidden", 0)
    with pytest.warns(match="cannot be told from rounding.*check_skipping"):
        step("hidden", 1e-3)
    step("hidden", 1e-3)
    for output, faint in (("hidden", 0.1), ("logits", 1e-5)):
        with pytest.raises(RuntimeError, match=MESSAGE):
            step(output, faint)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_inf_are_left_to_the_scaler(value):
    model, _ = pair("llama", "language")
    logits = outputs(model).logits
    gradient = torch.ones_like(logits)
    gradient[..., 0] = value
    logits.backward(gradient)
    assert not model.lm_head.weight.grad.isfinite().all()


def test_batched_and_second_gradients_work():
    def derivatives(model):
        torch.manual_seed(1)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            pooled = masked_mean(outputs(model).last_hidden_state, MASK)[:, 0]
        weight = model.get_input_embeddings().weight
        options = {"is_grads_batched": True, "retain_graph": True}
        (each,) = torch.autograd.grad(pooled, weight, torch.eye(4), **options)
        (first,) = torch.autograd.grad(pooled.sum(), weight, create_graph=True)
        return each, torch.autograd.grad(first.square().sum(), weight)

    close(*map(derivatives, pair("bert", "base")), 1e-3)


@pytest.mark.parametrize(("reentrant", "most"), [(False, 1), (True, 4)])
def test_a_backward_pass_waits_once_or_once_for_each_reentrant_layer(reentrant, most, accelerator):
    model = pair("llama", "language")[0].to(accelerator).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = model(**{key: each.to(accelerator) for key, each in batch().items()}).loss
    with counting() as counts:
        loss.backward()
    assert counts.waits == most, counts
