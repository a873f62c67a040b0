import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import maskedlayers as ml
from maskedlayers.convert import from_transformers, to_transformers
from tests.cases import MASKS, close
from tests.convert.sources import (
    FLAN,
    LLAMA3,
    assert_same_outputs,
    each_source,
    inputs_for,
    shaken,
    small,
)


@each_source
def test_the_source_takes_new_weights_and_saves_them(name, options, tmp_path):
    source = small(name, **options)
    ours, parameters = shaken(from_transformers(source)), list(source.parameters())
    assert to_transformers(ours, source) is source
    assert all(a is b for a, b in zip(parameters, source.parameters(), strict=True))
    assert_same_outputs(source, ours)
    source.save_pretrained(tmp_path)
    shaken(ours)  # The two share no memory.
    assert_same_outputs(type(source).from_pretrained(tmp_path), from_transformers(source))


@each_source
def test_there_and_back_is_exact(name, options):
    source, other = small(name, **options), small(name, **options)
    if getattr(source, "pooler", None) is not None:
        other.pooler = source.pooler  # It is no part of our model.
    if source.base_model_prefix in ("roberta", "mpnet"):  # Nor are the first two positions.
        ours, theirs = (each.base_model.embeddings.position_embeddings for each in (source, other))
        theirs.weight.data[:2] = ours.weight.data[:2]
    close(to_transformers(from_transformers(source), other).state_dict(), source.state_dict(), 0)


def test_the_source_keeps_its_dtype_and_what_is_frozen():
    source = small("llama")
    target = small("llama").bfloat16().requires_grad_(False)
    to_transformers(from_transformers(source), target)
    torch.testing.assert_close(target.state_dict(), source.bfloat16().state_dict(), rtol=0, atol=0)
    assert not any(p.requires_grad for p in target.parameters())


@pytest.mark.parametrize("name", ["gpt2", "llama", "classifier", "mpnet-classifier", "t5"])
def test_lora_goes_back_once_it_is_merged(name):
    source = small(name)
    inputs = inputs_for(source, MASKS["right"])
    heads = ["classifier"] if name.endswith("classifier") else None
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=heads)
    tuned = peft.get_peft_model(from_transformers(source), config)
    before = tuned(**inputs)
    before.square().mean().backward()
    torch.optim.Adam(tuned.parameters(), 0.05).step()
    assert (tuned(**inputs) - before).abs().max() > 0.01
    with pytest.raises(ValueError, match="merge_and_unload"):
        to_transformers(tuned, source)
    to_transformers(copy.deepcopy(tuned).merge_and_unload(), source)
    assert_same_outputs(source, tuned, inputs)


def test_a_t5_with_added_words_goes_back():
    source = small("t5")
    source.resize_token_embeddings(32, mean_resizing=False)  # Three names now share one module.
    ours, table = shaken(from_transformers(source)), source.shared.weight
    assert_same_outputs(to_transformers(ours, source), ours)
    assert source.shared.weight is source.lm_head.weight is table


def flan_from_its_config():
    config = small("t5", **FLAN).config
    source = transformers.T5ForConditionalGeneration(config).eval()
    assert source.lm_head.weight is source.shared.weight
    return source


def test_a_flan_t5_built_from_its_config_gets_the_models_head_and_saves_it(tmp_path):
    ours, source = from_transformers(small("t5", **FLAN)), flan_from_its_config()
    assert_same_outputs(to_transformers(ours, source), ours)
    source.save_pretrained(tmp_path)
    assert_same_outputs(type(source).from_pretrained(tmp_path), ours)


def test_a_head_stays_tied_if_the_models_is_or_if_the_call_is_refused():
    source = flan_from_its_config()
    to_transformers(shaken(from_transformers(source)), source)
    assert source.lm_head.weight is source.shared.weight
    other = from_transformers(small("t5", **FLAN, layer_norm_epsilon=0.5))
    assert_refused_unwritten(other, source, "differ on a few tokens")
    assert source.lm_head.weight is source.shared.weight
    assert_refused_unwritten(other, small("t5", feed_forward_proj="gated-gelu"), "no place for")


def test_a_model_with_checkpointed_blocks_goes_back():
    source = small("t5")
    ours = from_transformers(source)
    for index in (1, 2):
        ours.encoder[index] = checkpoint_wrapper(ours.encoder[index])
    ours.load_state_dict(from_transformers(small("t5")).state_dict())
    assert_same_outputs(to_transformers(ours, source), ours)


def assert_refused_unwritten(ours, source, message):
    before = copy.deepcopy(source.state_dict())
    with pytest.raises(ValueError, match=message):
        to_transformers(ours, source)
    close(source.state_dict(), before, 0)


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "message"),
    [
        ("gpt2", {"num_hidden_layers": 3}, {}, "no place for"),
        ("gpt2", {"num_hidden_layers": 1}, {}, "lacks"),
        ("gpt2", {"tie_word_embeddings": False}, {}, r"no place for embedding\.head"),
        ("gpt2", {"num_attention_heads": 2}, {}, "differ on a few tokens"),
        ("gpt2", {"activation_function": "relu"}, {}, "differ on a few tokens"),
        ("llama", {"vocab_size": 31}, {}, r"has shape \(31, 16\)"),
        ("llama", {"rope_theta": 1e6}, {}, "base="),
        ("llama", {}, {"rope_scaling": LLAMA3}, "stretch="),
        ("classifier", {"num_labels": 3}, {}, "classifier.weight' has shape"),
        ("t5", {"relative_attention_max_distance": 64}, {}, "max_distance=64"),
    ],
)
def test_a_source_with_other_settings_is_refused(name, ours, theirs, message):
    assert_refused_unwritten(from_transformers(small(name, **ours)), small(name, **theirs), message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.layers.append(nn.Tanh()), "differ on a few tokens"),
        (lambda model: model.layers[1].register_forward_hook(lambda *a: -a[2]), "model.layers.1"),
        (lambda model: setattr(model.layers[1].attention, "window", 15), "window=15"),
        (lambda model: model.to("meta"), "model is on the meta device"),
    ],
)
def test_a_change_that_is_not_in_the_weights_is_refused(change, message):
    ours = from_transformers(small("llama"))
    change(ours)
    assert_refused_unwritten(ours, small("llama"), message)


def test_weights_with_nowhere_to_go_are_refused():
    ours = from_transformers(small("bert"), pool=ml.MaskedAttentionPool(16))
    assert_refused_unwritten(ours, small("bert"), r"no place for pool\.proj")
    assert_refused_unwritten(from_transformers(small("gpt2")), small("llama"), "no place for")
    with pytest.raises(ValueError, match="source is on the meta device"):
        to_transformers(from_transformers(small("llama")), small("llama").to("meta"))


def test_a_weight_too_large_for_the_source_is_refused():
    ours = from_transformers(small("llama"))
    nn.init.constant_(ours.layers[-1].weight, 1e5)
    assert_refused_unwritten(ours, small("llama").half(), "overflows the source's torch.float16")


def test_swapped_arguments_are_refused():
    source = small("gpt2")
    with pytest.raises(TypeError, match="our model first"):
        to_transformers(source, from_transformers(source))
