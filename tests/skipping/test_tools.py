"""A model that skips its padding stays the model that it was, for every tool."""

import copy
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
from torch import nn

import maskedlayers as ml
from maskedlayers.convert import from_transformers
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


def test_importing_the_package_imports_neither_transformers_nor_flash_attention():
    program = "import sys, maskedlayers; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "maskedlayers.skipping" in done.stdout.split()
    assert not {"transformers", "torch.nn.attention.varlen"} & set(done.stdout.split())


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


def test_a_class_that_is_patched_later_is_followed(monkeypatch):
    (model, twin), given = pair("llama", "language"), batch()
    kind, before = type(twin.model.layers[0]), twin(**given).loss
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: 2 * own(*args, **kwargs))
    assert_same_and_cheaper(model, twin, given)
    assert not torch.allclose(twin(**given).loss, before)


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


@torch.no_grad()
def test_the_weights_may_be_offloaded():
    (model, twin), given = pair("llama", "language"), batch()
    close(accelerate.cpu_offload(model, "cpu")(**given).loss, twin(**given).loss)


def test_it_still_converts():
    (model, twin), given = pair("gpt2", "language"), batch("right")
    found = from_transformers(model)(given["input_ids"], MASKS["right"])
    close(found[MASKS["right"]], twin(**given).logits[MASKS["right"]])


@pytest.mark.parametrize("name", ["bert", "gemma3_text"])
def test_it_adds_one_wait_and_uploads_no_more_for_more_layers(name, accelerator):
    def counts(model):
        with counting() as counted:
            model(**given).loss.backward()
        return counted

    given = {key: each.to(accelerator) for key, each in batch().items()}
    models = pair(name, "masked" if name == "bert" else "language")
    found, before = (counts(each.to(accelerator)) for each in models)
    assert found.waits == before.waits + 1 and found.uploads <= before.uploads + 5, found


def for_answers():
    return transformers.BertForQuestionAnswering(plain("bert", "base").config)


def eager():
    model = plain("bert", "base")
    model.set_attn_implementation("eager")
    return model


def offloaded():
    return accelerate.cpu_offload(plain("bert", "base"), "cpu")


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
    "mpnet": (lambda: plain("mpnet", "base"), "no layer.*from_transformers"),
    "t5": (t5, "T5Stack.*from_transformers"),
    "llama 4": (lambda: plain("llama4_text", "language"), "fail on a packed row"),
    "answers": (for_answers, "softmax over all slots.*masked_log_softmax"),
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
    with pytest.raises(ValueError, match=message):
        ml.skip_padding(holder)
    assert classes(holder) == before
    assert all(part.training for part in holder.modules())


def test_other_modules_and_transformers_4_are_refused(monkeypatch):
    for other in (nn.Linear(2, 2), "bert-base-uncased"):
        with pytest.raises(TypeError, match="no transformers model"):
            ml.skip_padding(other)
    model = plain("bert", "base")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(RuntimeError, match="needs transformers 5"):
        ml.skip_padding(model)
