"""A model that skips its padding stays the model that it was, for every tool."""

import copy
import functools
import inspect
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.utils.dataclasses import get_module_class_from_name
from torch import nn

import maskedlayers as ml
from benchmarks import architectures
from maskedlayers.convert import from_transformers
from maskedlayers.skipping.classes import is_changed
from tests.accelerator.device import counting
from tests.cases import close
from tests.skipping.models import MASKS, assert_same_and_cheaper, batch, pair, plain, rows_seen


def classes(model):
    return [type(part) for part in model.modules()]


def test_it_returns_what_it_was_given_and_a_second_call_changes_nothing():
    holder = nn.ModuleDict({"text": plain("bert", "base"), "other": plain("gpt2", "language")})
    before, state = repr(holder), copy.deepcopy(holder.state_dict())
    signature, random = inspect.signature(holder.text.forward), torch.get_rng_state()
    assert ml.skip_padding(holder.train()) is holder
    once = classes(holder)
    assert classes(ml.skip_padding(holder)) == once
    assert (repr(holder), inspect.signature(holder.text.forward)) == (before, signature)
    assert all(part.training for part in holder.modules())
    close((holder.state_dict(), torch.get_rng_state()), (state, random), 0)


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(model):
    """As `DataParallel` makes one for each device."""
    twin = model._replicate_for_data_parallel()
    twin._parameters = {
        k: v if v is None else nn.Parameter(v + 0) for k, v in model._parameters.items()
    }
    twin._modules = {name: replica(part) for name, part in model._modules.items()}
    return twin


@pytest.mark.parametrize("make", [copy.deepcopy, through_a_file, replica])
def test_a_copy_skips_and_is_independent(make):
    model, twin = pair("qwen3", "language")
    copied = make(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert_same_and_cheaper(copied, twin, batch())


def test_what_it_saves_loads_without_this_package(tmp_path):
    model, twin = pair("bert", "masked")
    for name, each in (("changed", model), ("plain", twin)):
        each.save_pretrained(tmp_path / name)
    files = [
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("changed", "plain")
    ]
    assert files[0] == files[1]
    assert json.loads(files[0]["config.json"])["architectures"] == ["BertForMaskedLM"]


def test_importing_the_package_does_not_import_transformers():
    program = "import sys, maskedlayers; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "maskedlayers.skipping" in done.stdout.split()
    assert "transformers" not in done.stdout.split()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"], ids=str)
def test_lora_trains_the_same(when, targets):
    def tuned(model):
        torch.manual_seed(1)
        options = {"task_type": "CAUSAL_LM", "target_modules": targets, "init_lora_weights": False}
        return peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))

    model, twin = pair("llama", "language")
    model = ml.skip_padding(tuned(twin)) if when == "before" else tuned(model)
    assert_same_and_cheaper(model, twin := tuned(twin), batch())
    assert_same_and_cheaper(
        *(m.merge_and_unload().requires_grad_() for m in (model, twin)), batch()
    )


@pytest.mark.filterwarnings("ignore")
def test_trainer_takes_the_same_steps(tmp_path):
    given = batch()
    rows = [{key: each[row] for key, each in given.items()} for row in range(4)] * 2
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
    options |= {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, **options)
    model, twin = pair("llama", "language")
    start = copy.deepcopy(twin.lm_head.weight)
    with rows_seen(model) as seen:
        for each in (model, twin):
            transformers.Trainer(each, arguments, train_dataset=rows).train()
    close(model.state_dict(), twin.state_dict())
    assert min(seen) < 40 and not torch.allclose(twin.lm_head.weight, start)


def test_an_adapter_that_wraps_a_whole_attention_runs_as_before():
    def tuned(model):
        torch.manual_seed(1)
        config = peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)

    given = batch()
    close(*(tuned(each)(**given).loss for each in pair("llama", "language")))


@pytest.mark.parametrize("which", ["the model's class", "our subclass"])
def test_a_layer_whose_class_is_patched_later_runs_as_before_and_warns(which, monkeypatch):
    def patch(kind):
        own = kind.forward
        shifting = functools.wraps(own)(lambda self, x, **kwargs: own(self, x.roll(3, 1), **kwargs))
        monkeypatch.setattr(kind, "forward", shifting)

    (model, twin), given = pair("llama", "language"), batch()
    original = type(twin.model.layers[0])
    patch(original if which == "the model's class" else type(model.model.layers[0]))
    with pytest.warns(match=r"layers.0' \(LlamaDecoderLayer\) has had its class patched"):
        found = model(**given).loss
    if which == "our subclass":
        patch(original)
    close(found, twin(**given).loss)


def test_a_harmless_patch_skips_once_it_has_been_checked(monkeypatch):
    model, twin = pair("llama", "language")
    kind = type(twin.model.layers[0])
    own = kind.forward
    doubling = functools.wraps(own)(lambda *args, **kwargs: 2 * own(*args, **kwargs))
    monkeypatch.setattr(kind, "forward", doubling)
    assert_same_and_cheaper(ml.skip_padding(ml.skip_padding(model, enabled=False)), twin, batch())


class TwoBatches(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, other=None):
        first = self.model(input_ids, attention_mask).last_hidden_state
        if other is None:
            return first
        ids, real = other
        pairs = ml.causal_mask(real.shape[1]) & real[:, None, None]
        return self.model(ids, pairs).last_hidden_state[real]


def test_a_second_batch_with_a_4_d_mask_keeps_its_own_tokens():
    twin, given = TwoBatches(plain("llama", "language").config).eval(), batch("right", labels=False)
    other = torch.randint(3, 64, (4, 40)), MASKS["right"].flip(0)
    close(ml.skip_padding(copy.deepcopy(twin))(**given, other=other), twin(**given, other=other))


def test_a_model_that_is_built_from_a_changed_class_can_be_changed():
    model, twin = pair("llama", "language")
    fresh = type(model)(twin.config).eval()
    fresh.load_state_dict(twin.state_dict())
    assert_same_and_cheaper(ml.skip_padding(fresh), twin, batch())


def test_threads_share_a_model():
    (model, twin), inputs = pair("gpt2", "language"), [batch(each) for each in MASKS] * 4
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda given: model(**given).loss, inputs))
    close(found, [twin(**given).loss for given in inputs])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["compile", "compile each layer", "export"])
def test_it_compiles_and_exports_as_before(how):
    if how != "export" and torch.__version__ < (2, 7):
        pytest.skip("transformers' own layers are not one graph there")
    torch.compiler.reset()
    (model, twin), given = pair("llama", "language"), batch(labels=False) | {"use_cache": False}
    if how == "compile":
        model = torch.compile(model, fullgraph=True, backend="eager")
    elif how == "export":
        model = torch.export.export(model, (), given, strict=False).module()
    else:
        for layer in model.model.layers:
            layer.compile(fullgraph=True, backend="eager")
    close(model(**given).logits, twin(**given).logits)


def test_the_vocabulary_may_be_resized():
    model, twin = pair("llama", "language")
    for each in (model, twin):
        torch.manual_seed(1)
        each.resize_token_embeddings(80)
    assert_same_and_cheaper(model, twin, batch())
    with torch.no_grad():
        assert not model(**batch("right")).logits[1, 20].any()  # The new head skips too.


@torch.no_grad()
def test_the_weights_may_be_offloaded():
    (model, twin), given = pair("llama", "language"), batch()
    close(accelerate.cpu_offload(model, "cpu")(**given).loss, twin(**given).loss)


def test_it_still_converts():
    (model, twin), given = pair("gpt2", "language"), batch("right")
    found = from_transformers(model)(given["input_ids"], MASKS["right"])
    close(found[MASKS["right"]], twin(**given).logits[MASKS["right"]])


@pytest.mark.parametrize("name", ["bert", "gemma3_text"])
@pytest.mark.usefixtures("packs_any_batch")
def test_it_adds_one_wait_to_each_pass_and_uploads_no_more_for_more_layers(name, accelerator):
    def counts(model):
        with counting() as counted:
            model(**given).loss.backward()
        return counted

    given = {key: each.to(accelerator) for key, each in batch().items()}
    models = pair(name, "masked" if name == "bert" else "language")
    found, before = (counts(each.to(accelerator)) for each in models)
    assert found.waits == before.waits + 2 and found.uploads <= before.uploads + 5, found


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_on_an_accelerator_a_small_batch_runs_exactly_as_before(name, accelerator):
    def step(model):
        with counting() as counted:
            out = model(**given)
            (out.loss + out.logits.mean()).backward()
        return out.logits, torch.tensor([counted.launches, counted.waits, counted.uploads])

    given = {key: each.to(accelerator) for key, each in batch().items()}
    models = [m.to(accelerator) for m in pair(name, "masked" if name == "bert" else "language")]
    with rows_seen(ml.skip_padding(models[0], enabled=False)) as seen:
        ml.skip_padding(models[0])
    assert min(seen) < 64  # The self-check still packs.
    close(*map(step, models), 0)


@pytest.mark.usefixtures("packs_any_batch")
def test_the_number_of_tokens_recurs_on_each_device(device):
    model, ids = pair("llama", "base")[0].to(device), torch.full((2, 300), 5).to(device)
    with rows_seen(model) as seen, torch.no_grad():
        for length in range(1, 200, 3):
            model(ids, ml.lengths_to_mask([300, length]).to(device))
    assert len(set(seen)) <= 16


def test_undoing_it_gives_every_module_its_old_class_and_attributes():
    (model, twin), given = pair("llama", "language"), batch()
    kept_by_a_trainer = model.forward
    for each in (model, twin):
        assert ml.skip_padding(each, enabled=False) is each
    assert classes(model) == classes(twin)
    assert [set(vars(p)) for p in model.model.modules()] == [
        set(vars(p)) for p in twin.model.modules()
    ]
    close(
        [run(**given).logits for run in (model, kept_by_a_trainer)], [twin(**given).logits] * 2, 0
    )
    assert_same_and_cheaper(ml.skip_padding(model), twin, given)


def test_undoing_it_keeps_a_class_that_a_tool_has_put_on_top():
    (model, twin), given = pair("llama", "language"), batch()
    for each in (model, twin):
        nn.utils.parametrize.register_parametrization(each.lm_head, "weight", nn.Tanh())
    close(ml.skip_padding(model, enabled=False)(**given).logits, twin(**given).logits, 0)
    assert not any(map(is_changed, model.modules()))


def test_accelerate_finds_every_layer_by_the_name_of_its_class():
    model = plain("llama", "language")
    model.model.layers[2].mlp.register_forward_hook(lambda *_: None)
    kind = get_module_class_from_name(ml.skip_padding(model), "LlamaDecoderLayer")
    assert all(isinstance(layer, kind) for layer in model.model.layers)


def test_the_self_check_never_evaluates_a_4_bit_layer():
    class Linear4bit(nn.Linear):
        def forward(self, x):
            assert self.training  # The real one would repack its weight on some CPUs.
            return super().forward(x)

    Linear4bit.__module__ = Linear4bit.forward.__module__ = "bitsandbytes.nn.modules"
    model = plain("llama", "language")
    for layer in model.model.layers:
        layer.mlp.up_proj.__class__ = Linear4bit
    twin = copy.deepcopy(model)
    assert not any(part.training for part in ml.skip_padding(model).modules())
    assert_same_and_cheaper(model.train(), twin.train(), batch())


def test_the_loss_function_keeps_its_name_or_may_be_a_method():
    class OwnLoss(transformers.LlamaForCausalLM):
        def loss_function(self, logits, labels, **_):
            return 2 * nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])

    model, twin = pair("llama", "language")
    assert model.loss_function.__name__ == twin.loss_function.__name__
    twin.__class__ = OwnLoss
    assert_same_and_cheaper(ml.skip_padding(copy.deepcopy(twin)), twin, batch())


def test_a_model_that_scores_the_padding_of_its_queries_is_refused(tmp_path):
    from sentence_transformers import MultiVectorEncoder

    plain("bert", "base").save_pretrained(tmp_path)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    model = MultiVectorEncoder(str(tmp_path), device="cpu", local_files_only=True)
    model[0].query_expansion = {"strategy": "fixed", "attend": False, "length": 8}
    with pytest.raises(ValueError, match="query_expansion with attend=False"):
        ml.skip_padding(model)
    model[0].query_expansion = {"strategy": "fixed", "attend": True, "length": 8}
    expected = model.encode_query(["a", "a a a"])
    close(ml.skip_padding(model).encode_query(["a", "a a a"]), expected)


def test_the_audit_fails_if_it_can_build_no_model(monkeypatch):
    monkeypatch.setattr(architectures, "MOST_PARAMETERS", 0)
    monkeypatch.setattr(sys, "argv", ["architectures", "bert"])
    with pytest.raises(SystemExit, match="no model could be built"):
        architectures.main()


def for_answers():
    return transformers.BertForQuestionAnswering(plain("bert", "base").config)


def eager():
    model = plain("bert", "base")
    model.set_attn_implementation("eager")
    return model


def offloaded():
    return accelerate.cpu_offload(plain("bert", "base"), "cpu")


def hooked():
    model = plain("bert", "base")
    for layer in model.encoder.layer:
        layer.output.register_forward_hook(lambda *_: None)
    return model


def replaced():
    model = plain("llama", "language")
    model.forward = model.forward
    return model


class MeanOfAllSlots(transformers.BertModel):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).last_hidden_state.mean(1)


class Predicting(MeanOfAllSlots):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).argmax(1)


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=8, d_ff=8, num_layers=1)
    return transformers.T5ForConditionalGeneration(config)


REFUSED = {
    "mpnet": (
        lambda: plain("mpnet", "base"),
        "no 'sdpa' attention for it. MPNet.*from_transformers",
    ),
    "t5": (t5, "T5Stack.*(SDPA|sdpa).*from_transformers"),
    "llama 4": (lambda: plain("llama4_text", "language"), "fail on a packed row"),
    "answers": (for_answers, "softmax over all slots.*masked_log_softmax"),
    "hooks": (hooked, r"'encoder.layer.0.output' \(BertOutput\) has a hook.*whole layer.$"),
    "replaced": (replaced, r"skip_padding\(trainer.model.base_model\)"),
    "eager": (eager, "set_attn_implementation"),
    "offloaded": (offloaded, "before accelerate"),
    "reads padding": (lambda: MeanOfAllSlots(plain("bert", "base").config), "other results"),
    "no floats": (lambda: Predicting(plain("bert", "base").config), "no floats to compare"),
    "half": (lambda: MeanOfAllSlots(plain("bert", "base").config).bfloat16(), "other results"),
}


@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_way_on_and_leaves_everything_as_it_was(make, message):
    holder = nn.ModuleList([plain("gpt2", "language"), make()]).train()
    before = classes(holder)
    with pytest.raises(ValueError, match=message) as refusal:
        ml.skip_padding(holder)
    assert ("from_transformers" in message) == ("MPNet" in str(refusal) or "T5" in str(refusal))
    assert classes(holder) == before
    assert all(part.training for part in holder.modules())


@pytest.mark.parametrize("version", ["4.57.1", "5.3.0"])
def test_other_modules_and_older_transformers_are_refused(version, monkeypatch):
    for other in (nn.Linear(2, 2), "bert-base-uncased"):
        with pytest.raises(TypeError, match="no transformers model"):
            ml.skip_padding(other)
    model = plain("bert", "base")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(RuntimeError, match=r"needs transformers 5\.4"):
        ml.skip_padding(model)
