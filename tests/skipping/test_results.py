"""A model that skips its padding gives what it gave before."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import maskedlayers as ml
from benchmarks.architectures import batches, results, sizes_for
from tests.cases import close
from tests.conftest import force, force_faster_products
from tests.skipping.models import (
    FAMILIES,
    MASKS,
    MODELS,
    assert_same_and_cheaper,
    batch,
    pair,
    plain,
    rows_seen,
    training_step,
)

pytestmark = pytest.mark.usefixtures("packs_any_batch")
each_padding = pytest.mark.parametrize("padding", MASKS)


@pytest.mark.parametrize(("name", "head"), MODELS)
def test_outputs_losses_gradients_and_shapes_are_the_models_own(name, head, monkeypatch):
    force("large", monkeypatch)
    model, twin = pair(name, head)
    for given in batches(head):
        with rows_seen(model) as seen:
            found = results(model, given)
        close(found, results(twin, given), 1e-3)
        assert 0 < max(seen) < given["input_ids"].numel()


@each_padding
@pytest.mark.parametrize("name", ["bert", "modernbert", "qwen3", "gemma3_text"])
def test_so_they_are_on_each_device(name, padding, device):
    model, twin = pair(name, "masked" if "bert" in name else "language")
    given = {key: each.to(device) for key, each in batch(padding).items()}
    assert_same_and_cheaper(model.to(device), twin.to(device), given, 1e-3)


@pytest.mark.parametrize("key", ["labels", "shift_labels"])
@each_padding
def test_labels_may_score_any_of_the_padding(key, padding):
    (model, twin), given = pair("llama", "language"), batch(padding)
    given[key] = torch.randint(64, (4, 40)).where(torch.rand(4, 40) < 0.1, -100)
    close(model(**given).loss, twin(**given).loss)
    given[key] = given["input_ids"]
    close(model(**given).loss, twin(**given).loss)


@each_padding
def test_a_next_token_loss_outside_the_model_is_the_same(padding):
    given = batch(padding)
    labels = given.pop("labels")
    logits = [each(**given).logits[:, :-1].mT for each in pair("gpt2", "language")]
    close(*(F.cross_entropy(each, labels[:, 1:]) for each in logits))


@each_padding
def test_labels_may_come_with_the_last_logits_alone(padding):
    given = batch(padding) | {"logits_to_keep": 20}
    given["labels"] = given["input_ids"][:, -20:]
    close(*(each(**given).loss for each in pair("llama", "language")))


class TwoPasses(transformers.LlamaForCausalLM):
    """It takes no other keywords, and gives a float for each token."""

    def forward(self, input_ids, attention_mask, unmasked=False):
        hidden = self.model(input_ids, attention_mask)[0]
        return self.lm_head(self.model(input_ids)[0] if unmasked else hidden)[..., 0]


def test_a_subclass_skips_and_may_use_its_head_as_it_likes():
    model, given = TwoPasses(plain("llama", "base").config).eval(), batch(labels=False)
    expected = model(**given)[MASKS["left"]], model(**given, unmasked=True)
    with rows_seen(ml.skip_padding(model)) as seen:
        found = model(**given)[MASKS["left"]]
    close((found, model(**given, unmasked=True)), expected)
    assert max(seen) < 100


def test_a_multimodal_model_skips_in_its_text_layers():
    (model, twin), given = pair("gemma3", "language"), batch()
    with rows_seen(model) as seen:
        close(model(**given).loss, twin(**given).loss)
    assert max(seen) < 100


def test_a_classifier_may_find_its_last_token_in_the_padding():
    given = batch("right", labels=False)
    given["input_ids"][1, :20] = 5
    close(*(each(**given).logits for each in pair("llama", "sequence")))


def test_a_multiple_choice_head_skips():
    twin = transformers.BertForMultipleChoice(plain("bert", "base").config).eval()
    given = {key: each.view(2, 2, 40) for key, each in batch(labels=False).items()}
    expected = twin(**given).logits
    with rows_seen(ml.skip_padding(twin)) as seen:
        close(twin(**given).logits, expected)
    assert max(seen) < 100


def test_an_encoder_decoder_skips_in_its_encoder():
    (model, twin), given = pair("bart", "masked"), batch("right")
    with rows_seen(model.get_encoder()) as seen:
        close(model(**given).logits, twin(**given).logits)
    assert max(seen) < 100


@pytest.mark.parametrize("name", FAMILIES[6:])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate_gives_the_same_tokens(name, options):
    given = batch(labels=False) | options | {"max_new_tokens": 6, "do_sample": False}
    close(*(each.generate(**given) for each in pair(name, "language")), 0)


@pytest.mark.parametrize("hooked", [None, 1, 3], ids=["plain", "hook on a giver", "on a taker"])
@pytest.mark.filterwarnings("ignore:.*has a hook")
def test_layers_may_share_their_keys(hooked):
    if not hasattr(transformers, "Gemma4TextConfig"):
        pytest.skip("this transformers has no Gemma 4")
    options = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0}
    options |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    config = transformers.Gemma4TextConfig(**sizes_for(transformers.Gemma4TextConfig()) | options)
    twin = transformers.Gemma4ForCausalLM(config).eval()
    model, given = ml.skip_padding(copy.deepcopy(twin)), batch()
    if hooked is not None:
        model.model.layers[hooked].mlp.register_forward_hook(lambda *_: None)
    with rows_seen(model) as seen:
        close(training_step(model, given), training_step(twin, given), 1e-3)
    assert min(seen) < 100
    given = batch(labels=False) | {"max_new_tokens": 6, "do_sample": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "skip_padding")
        close(*(each.generate(**given) for each in (model, twin)), 0)


@pytest.mark.parametrize("vocabulary", [1, 4, 9])
def test_a_vocabulary_may_be_tiny(vocabulary):
    config = plain("bert", "base").config
    config.vocab_size, config.pad_token_id = vocabulary, 0
    twin, mask = transformers.BertModel(config).eval(), MASKS["right"]
    model, ids = ml.skip_padding(copy.deepcopy(twin)), torch.randint(vocabulary, mask.shape)
    close(*(each(ids, mask)[0][mask] for each in (model, twin)))


@pytest.mark.parametrize("where", ["model", "model.norm", "lm_head"])
@pytest.mark.parametrize("other", ["another model", "its base model", "a 4-D mask"])
def test_a_hook_may_run_another_changed_model(where, other):
    def hook(*_):
        given = four_d if other == "a 4-D mask" else padded
        found.append((second.model if other == "its base model" else second)(**given)[0])

    (model, twin), (second, second_twin) = pair("llama", "language"), pair("llama", "language")
    padded, found, ids = batch(labels=False), [], torch.randint(3, 64, (4, 40))
    four_d = {"input_ids": ids, "attention_mask": torch.ones(4, 1, 40, 40).tril().bool()}
    model.get_submodule(where).register_forward_pre_hook(hook)
    close(model(ids).logits, twin(ids).logits)
    given = batch("right")
    close(model(**given).loss, twin(**given).loss)
    logits = model(**given).logits
    assert torch.equal(logits[1, 20], logits[0, 0])  # Its own head still skips.
    if other == "a 4-D mask":
        close(found[1], second_twin(**four_d)[0])


def test_a_prompt_and_the_vocabulary_head_skip():
    def work(model):
        with FlopCounterMode(display=False) as counter:
            model(**given, use_cache=True)
        counts = counter.get_flop_counts()
        return torch.tensor([sum(counts[f"LlamaForCausalLM.{n}"].values()) for n in parts])

    given, parts = batch(labels=False), ("lm_head", "model.layers.0.mlp")
    found, before = map(work, pair("llama", "language"))
    assert (found < 0.5 * before).all()


@each_padding
def test_the_padding_stays_finite_and_not_zero(padding):
    model, _ = pair("bert", "base")
    hidden = model(**batch(padding, labels=False)).last_hidden_state
    assert (hidden / hidden.norm(dim=-1, keepdim=True)).isfinite().all()


def test_embeddings_and_positions_may_be_given():
    (model, twin), given = pair("qwen3", "language"), batch("holes")
    given["position_ids"] = ml.token_positions(given["attention_mask"])
    given["inputs_embeds"] = torch.randn(*given.pop("input_ids").shape, 32)
    for each in (model, twin):
        each.get_input_embeddings().requires_grad_(False)
    assert_same_and_cheaper(model, twin, given)


AS_BEFORE = {
    "a 4-D mask": lambda given: {"attention_mask": ml.pairwise_mask(MASKS["left"])[:, None]},
    "no mask": lambda given: {"attention_mask": None},
    "no padding": lambda given: {"attention_mask": torch.ones(4, 40)},
    "chosen logits": lambda given: {"logits_to_keep": torch.tensor([3, 9])},
    "attention weights": lambda given: {"output_attentions": True},
    "router logits": lambda given: {"output_router_logits": True},
}


@pytest.mark.parametrize("change", AS_BEFORE.values(), ids=AS_BEFORE)
def test_what_cannot_be_made_cheaper_runs_as_before(change):
    given = batch(labels=False)
    close(*(each(**given | change(given)).logits for each in pair("mixtral", "language")), 0)


def test_a_chunk_after_a_past_is_the_same():
    def in_two(model):
        ids, mask = given["input_ids"], given["attention_mask"]
        past = model(ids[:, :25], mask[:, :25], use_cache=True).past_key_values
        return model(ids[:, 25:], mask, past_key_values=past).logits[mask[:, 25:] == 1]

    given = batch("holes")
    close(*map(in_two, pair("mistral", "language")))


class AddsMean(nn.Module):
    def forward(self, x):
        return x + x.mean(1, keepdim=True)


def test_a_hook_or_a_foreign_module_inside_a_layer_sees_the_batch():
    (model, twin), given, shapes = pair("llama", "language"), batch(), []
    for each in (model, twin):
        first, second, third = each.model.layers[:3]
        first.mlp = nn.Sequential(first.mlp, AddsMean())
        second.mlp.register_forward_hook(lambda _, args, out: out.cumsum(1))
        for part in (third, each.lm_head):
            part.register_forward_hook(lambda _, args, out: shapes.append(out.shape[:2]))
    close(model(**given).loss, twin(**given).loss)
    assert shapes == [(4, 40)] * 4


@pytest.mark.parametrize("name", ["bert", "qwen3"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_faster_products(name, reentrant, monkeypatch):
    model, twin = pair(name, "masked" if name == "bert" else "language")
    taken = force_faster_products(monkeypatch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_and_cheaper(model.train(), twin.train(), batch())
    weight = next(each for key, each in model.named_parameters() if "query" in key or "q_" in key)
    assert sum(each is weight for each in taken) == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
@pytest.mark.filterwarnings("ignore:.*has a hook")
def test_a_checkpoint_does_in_its_second_pass_what_it_did_in_the_first(reentrant, hooked_in):
    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        hook = partial(model.bert.encoder.layer[1].output.register_forward_hook, lambda *_: None)
        with hook() if hooked_in == "forward" else nullcontext():
            loss = model(**given).loss
        with hook() if hooked_in == "backward" else nullcontext():
            loss.backward()
        return [each.grad for each in model.parameters()]

    model = transformers.BertForMaskedLM(plain("bert", "base").config)
    model, given = ml.skip_padding(model), batch()
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    close(gradients(), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(reentrant, monkeypatch):
    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        model(**given).loss.backward()
        return [each.grad for each in model.parameters()]

    force_faster_products(monkeypatch)
    model = transformers.BertForMaskedLM(plain("bert", "base").config)
    model, given = ml.skip_padding(model), batch()
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    close(gradients(), expected)


@pytest.mark.parametrize("how", ["autocast", "weights"])
@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_half_precision_keeps_its_dtypes_and_stays_close(name, how, device):
    twin = plain(name, "masked" if name == "bert" else "language").to(device)
    given = {key: each.to(device) for key, each in batch("right").items()}
    twin = twin.bfloat16() if how == "weights" else twin
    with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
        expected = twin(**given)
        found = ml.skip_padding(twin)(**given)
    assert found.logits.dtype == expected.logits.dtype
    close(found.loss, expected.loss, 2e-2)
    found.loss.backward()
    assert all(each.grad.isfinite().all() for each in twin.parameters())


def test_no_output_is_a_view_as_an_edit_of_one_would_drop_the_hooks_of_fsdp():
    out = pair("llama", "language")[0](**batch(), output_hidden_states=True)
    assert not any(each._is_view() for each in (out.logits, *out.hidden_states))
