"""Only parts that treat each token alone see the packed row, and a model says what stops it."""

import copy
import functools
import warnings
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

import maskedlayers as ml
from maskedlayers.testing import check_skipping
from tests.cases import close
from tests.skipping.models import MASKS, assert_same_and_cheaper, batch, pair, plain, training_step

pytestmark = pytest.mark.filterwarnings("error:skip_padding")


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in caught if "skip_padding" in str(each.message)]


def tuned(model, config):
    """With weights that have moved, as an untrained adapter changes nothing."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(config)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


class Shifting(nn.Linear):
    def forward(self, x):
        return super().forward(x.roll(1, 1))


class SecondAttention(nn.Sequential):
    def __init__(self):
        config = plain("bert", "base").config
        super().__init__(transformers.models.bert.modeling_bert.BertLayer(config))


MIXERS = {
    "TransformerEncoderLayer": lambda: nn.TransformerEncoderLayer(32, 2, 8, 0.0, batch_first=True),
    "Shifting": lambda: Shifting(32, 32),
    "Softmax": lambda: nn.Softmax(dim=1),
    "BertLayer": lambda: SecondAttention().eval(),
}


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_part_that_mixes_tokens_gives_the_models_own_results(name, index, padding):
    (model, twin), given, mixer = pair("llama", "language"), batch(padding), MIXERS[name]()
    for layer in (each.model.layers[index] for each in (model, twin)):
        layer.mlp = nn.Sequential(layer.mlp, copy.deepcopy(mixer))
    with pytest.warns(match=rf"'model.layers.{index}.mlp.1[.0]*' \({name}\) is not known"):
        close(training_step(model, given), training_step(twin, given), 1e-3)


def test_lily_gives_the_models_own_results():
    config, given = peft.LilyConfig(target_modules=["q_proj", "v_proj"], r=4), batch()
    with pytest.warns(match=r"layers.0.self_attn.q_proj' \(Linear\) is not known"):
        close(*(training_step(tuned(m, config), given) for m in pair("llama", "language")), 1e-3)


TARGETS = {"target_modules": ["q_proj", "down_proj"]}
ADAPTERS = {
    "dora": peft.LoraConfig(use_dora=True, lora_dropout=0.1, modules_to_save=["o_proj"], **TARGETS),
    "adalora": peft.AdaLoraConfig(total_step=9, **TARGETS),
    "boft": peft.BOFTConfig(**TARGETS),
    "fourierft": peft.FourierFTConfig(n_frequency=9, scaling=1.0, **TARGETS),
    "hra": peft.HRAConfig(**TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "ln_tuning": peft.LNTuningConfig(),
    "loha": peft.LoHaConfig(**TARGETS),
    "lokr": peft.LoKrConfig(**TARGETS),
    "oft": peft.OFTConfig(oft_block_size=8, **TARGETS),
    "vera": peft.VeraConfig(**TARGETS),
}


@pytest.mark.parametrize("config", ADAPTERS.values(), ids=ADAPTERS)
def test_the_adapters_that_we_trust_skip_and_are_exact(config):
    assert_same_and_cheaper(*(tuned(m, config) for m in pair("llama", "language")), batch(), 1e-3)


def test_parts_that_treat_each_token_alone_may_be_added():
    model, twin = pair("llama", "language")
    for layer in (each.model.layers[1] for each in (model, twin)):
        torch.manual_seed(1)
        linear = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
        norm = copy.deepcopy(layer.input_layernorm)
        layer.mlp = nn.Sequential(layer.mlp, nn.LayerNorm(32), linear, nn.GELU(), norm)
    assert_same_and_cheaper(model, twin, batch())


def assign_forward(part, home):
    def forward(self, x):
        return type(self).forward(self, x)

    forward.__module__ = home
    part.forward = forward.__get__(part)


def test_ligers_norms_and_mlps_skip():
    model, twin = pair("llama", "language")
    for layer in model.model.layers:
        assign_forward(layer.input_layernorm, "liger_kernel.transformers.rms_norm")
        assign_forward(layer.mlp, "liger_kernel.transformers.swiglu")
    assert_same_and_cheaper(model, twin, batch())


def hook(model):
    for layer in model.model.layers[1:]:
        layer.mlp.register_forward_hook(lambda *_: None)


def pruned(model):
    prune.l1_unstructured(model.model.layers[2].mlp.up_proj, "weight", 0.5)


def tiled(model):
    assign_forward(model.model.layers[0].mlp, "liger_kernel.transformers.tiled_mlp")


def quantized(model):
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


def prefix(model):
    return tuned(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def lora(model):
    return tuned(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def unchanged(model):
    return model


CAUSES = {
    r"'model.layers.1.mlp' \(LlamaMLP\) has a hook": (hook, {}),
    r"'model.layers.2.mlp.up_proj' \(Linear\) has a hook for pruning": (pruned, {}),
    r"'model.layers.0.mlp' \(LlamaMLP\) has had its forward replaced": (tiled, {}),
    r"'model.layers.0.self_attn.q_proj' \(Linear\) is quantized": (quantized, {}),
    "prefix tuning": (prefix, {}),
    "q_proj' .* adapter_names=": (lora, {"adapter_names": ["default", "__base__"] * 2}),
    "'eager', not 'sdpa'": (lambda model: model.set_attn_implementation("eager"), {}),
    "output_router_logits.*router_aux_loss_coef=0": (unchanged, {"output_router_logits": True}),
    "logits_to_keep": (unchanged, {"logits_to_keep": torch.tensor([3])}),
    "labels score all the padding": (unchanged, {"labels": torch.ones(4, 40).long()}),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_padded_call_that_does_not_skip_warns_once_for_each_model(cause):
    change, more = CAUSES[cause]
    if change is quantized and not hasattr(torch.ao.quantization, "quantize_dynamic"):
        pytest.skip("this torch has no quantize_dynamic")
    for _ in range(2):
        model, _ = pair("mixtral" if "router" in cause else "llama", "language")
        model, given = change(model) or model, batch(labels=False) | more
        without_padding = given | {"attention_mask": torch.ones(4, 40).long()}
        assert warnings_of(lambda model=model, given=without_padding: model(**given)) == []
        with pytest.warns(match=cause) as caught:
            model(**given)
            model(**given)
        assert len([each for each in caught if "skip_padding" in str(each.message)]) == 1


def test_a_second_kind_of_cause_warns_too():
    model, given = pair("llama", "language")[0], batch()
    hook(model)
    assert len(warnings_of(lambda: model(**given))) == 1
    model.set_attn_implementation("eager")
    assert len(warnings_of(lambda: model(**given))) == 1


@pytest.mark.skipif(torch.__version__ < (2, 7), reason="transformers' own models do not compile")
def test_decoding_steps_compiled_code_and_a_hybrids_other_layers_are_quiet():
    model, given = pair("mistral", "language")[0], batch(labels=False)
    assert warnings_of(lambda: model.generate(**given, max_new_tokens=3, num_beams=2)) == []
    hook(model)
    assert warnings_of(lambda: torch.compile(model, backend="eager")(**given)) == []
    assert warnings_of(lambda: pair("qwen3_next", "language")[0](**given)) == []


def test_a_small_batch_on_an_accelerator_is_quiet(accelerator):
    model = pair("llama", "language")[0].to(accelerator)
    hook(model)
    mask = MASKS["left"].to(accelerator)
    assert warnings_of(lambda: model(5 * mask, mask, output_attentions=True)) == []


def test_a_static_cache_and_a_padded_4_d_mask_warn():
    model, given = pair("llama", "language")[0], batch(labels=False)
    with pytest.warns(match="is a StaticCache"):
        model.generate(**given, max_new_tokens=2, cache_implementation="static")
    causal = ml.causal_mask(40).expand(4, 1, 40, 40)
    assert warnings_of(lambda: model(given["input_ids"], causal)) == []
    with pytest.warns(match="4-D attention_mask"):
        model(given["input_ids"], causal & MASKS["left"][:, None, None])


def test_a_patch_that_wraps_the_forward_of_a_part_is_not_trusted(monkeypatch):
    (model, twin), given = pair("llama", "language"), batch()
    kind = type(twin.model.layers[0].mlp)
    own = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(own)(lambda m, x: own(m, x.roll(1, 1))))
    with pytest.warns(match="LlamaMLP. is not known"):
        close(model(**given).loss, twin(**given).loss)


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_an_8_bit_layer_skips_unless_it_picks_outliers_from_the_batch(threshold):
    class Linear8bitLt(nn.Linear):
        state = SimpleNamespace(threshold=threshold)

        def forward(self, x):
            return super().forward(x)

    Linear8bitLt.__module__ = Linear8bitLt.forward.__module__ = "bitsandbytes.nn.modules"
    model, given = pair("llama", "language")[0], batch()
    model.model.layers[0].mlp.up_proj.__class__ = Linear8bitLt
    assert len(warnings_of(lambda: model(**given))) == (threshold > 0)


@pytest.mark.parametrize("how", ["in place", "wrapped"])
def test_a_layer_with_a_compiled_part_quietly_runs_as_before(how):
    torch.compiler.reset()
    (model, twin), given = pair("llama", "language"), batch() | {"use_cache": False}
    layer = model.model.layers[1]
    if how == "wrapped":
        layer.self_attn = torch.compile(layer.self_attn, backend="eager")
    else:
        layer.self_attn.compile(backend="eager")
    close(model(**given).loss, twin(**given).loss)


def test_labels_for_whole_sequences_mark_no_slot_whatever_their_shape():
    config = plain("bert", "base").config
    config.num_labels = 40
    model, given = transformers.BertForSequenceClassification(config).eval(), batch("right")
    given["labels"] = torch.rand(4, 40).round()
    assert check_skipping(model, lambda: model(**given).loss) < 0.5
