import copy
import pickle

import accelerate
import pytest
import safetensors.torch
import torch
import torchinfo
import transformers
from torch import nn

import maskedlayers as ml
from maskedlayers.convert import from_transformers
from tests.cases import MASKS, close
from tests.convert.sources import (
    KIN,
    LLAMA3,
    alone,
    assert_same_outputs,
    assert_same_text,
    each_source,
    inputs_for,
    is_headless,
    shaken,
    small,
)


@each_source
def test_outputs_agree(name, options, path):
    source = small(name, **options)
    ours = from_transformers(source)
    for padding in ("left", "right"):
        assert_same_outputs(source, ours, inputs_for(source, MASKS[padding]))
    if source.can_generate():
        assert_same_text(source, ours, [[1, 2, 3, 4], [5], [6, 7]], 8)
    if name != "t5":
        with pytest.raises(ValueError, match="max_length=20"):
            ours(torch.ones(1, 21).long())


@each_source
def test_packed_documents_give_what_each_gives_alone(name, options):
    source = small(name, **options)
    inputs = inputs_for(source, MASKS["right"])
    expected, ours = list(alone(source, **inputs)), from_transformers(source)
    packed = {}
    for key, mask in (("token_types", "mask"), ("tokens", "mask"), ("context", "context_mask")):
        if key in inputs:
            rows = [row[real] for row, real in zip(inputs[key], inputs[mask], strict=True)]
            packed[key], packed[mask] = ml.pack_batch(rows)
    if is_headless(source) or name.endswith("classifier"):
        expected = torch.stack([x.mean(0) if is_headless(source) else x for x in expected])
    else:
        expected = torch.cat(expected)[None]
    close(ours(**packed), expected)
    for part in ours.modules():  # A layer with a hook is given the batch in another form.
        part.register_forward_hook(lambda *_: None)
    close(ours(**packed), expected)


@each_source
def test_the_result_trains_saves_and_leaves_its_source_alone(name, options, tmp_path):
    source = small(name, **options).double().train()
    before, ours = copy.deepcopy(source.state_dict()), from_transformers(source)
    inputs = inputs_for(source, MASKS["right"])
    assert all(part.training for part in ours.modules())
    ours(**inputs).square().mean().backward()
    assert all(p.grad is not None and p.dtype == torch.float64 for p in ours.parameters())
    torch.optim.SGD(ours.parameters(), 0.1).step()
    close(source.state_dict(), before, 0)

    safetensors.torch.save_file(ours.state_dict(), tmp_path / "weights")
    with torch.device("meta"):
        empty = small(name, **options)
    again = from_transformers(empty)
    # A clone is aligned in memory as the original is, so that products round alike.
    saved = safetensors.torch.load_file(tmp_path / "weights")
    again.load_state_dict({key: value.clone() for key, value in saved.items()}, assign=True)
    close(again.eval()(**inputs), ours.eval()(**inputs), 0)
    count = sum(p.numel() for p in ours.parameters())
    assert torchinfo.summary(ours, input_data=inputs, verbose=0).total_params == count


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_source_that_lost_its_ties_on_the_meta_device_takes_saved_weights(name):
    source = small(name)
    with accelerate.init_empty_weights():
        empty = small(name)
    ours = from_transformers(empty)
    ours.load_state_dict(from_transformers(source).state_dict(), assign=True)
    assert_same_outputs(source, ours)


@pytest.mark.parametrize("name", ["llama", "classifier", "mpnet-classifier", "t5"])
def test_the_result_pickles_and_compiles_in_one_graph(name):
    source = small(name, **({"rope_scaling": LLAMA3} if name == "llama" else {}))
    ours = pickle.loads(pickle.dumps(from_transformers(source)))
    ours.load_state_dict(from_transformers(shaken(source)).state_dict())
    assert_same_outputs(source, torch.compile(ours, fullgraph=True, backend="eager"))


def test_a_copy_of_t5_learns_its_position_bias_from_every_block():
    source = small("t5").double()
    ours, tokens = copy.deepcopy(from_transformers(source)), torch.randint(30, (2, 5))
    ours(tokens, context=tokens).square().mean().backward()
    source(tokens, decoder_input_ids=tokens).logits.square().mean().backward()
    for side in ("encoder", "decoder"):
        theirs = source.get_submodule(f"{side}.block.0.layer.0.SelfAttention")
        bias = ours.get_submodule(f"{side}.1.attention.score_bias")
        close(bias.weight.grad, theirs.relative_attention_bias.weight.grad, 1e-6)


def test_a_source_with_its_last_layer_cut_off_converts():
    source = small("bert")
    del source.encoder.layer[-1]
    assert_same_outputs(source, from_transformers(source))


@pytest.mark.parametrize("name", ["gpt2", "classifier", "t5", *KIN])
def test_dropout_that_was_turned_off_in_the_source_stays_off(name):
    source = small(name).train()
    inputs = inputs_for(source, MASKS["right"])
    ours = from_transformers(source)
    assert not torch.equal(ours(**inputs), ours(**inputs))
    for part in source.modules():
        for setting in ("p", "dropout", "dropout_prob"):
            if isinstance(getattr(part, setting, None), float):
                setattr(part, setting, 0.0)
    assert_same_outputs(source, from_transformers(source))


def test_a_t5_that_was_loaded_in_float16_computes_in_float32(tmp_path):
    small("t5").save_pretrained(tmp_path)
    source = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=torch.float16)
    assert {p.dtype for p in source.parameters()} == {torch.float16, torch.float32}
    ours = from_transformers(source)
    assert_same_outputs(source.float(), ours)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "'linear'"),
        ("llama", {"hidden_act": "relu2"}, "'relu2'"),
        ("bert", {"is_causal": True}, "is_causal"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("roberta", {"is_decoder": True}, "is_decoder"),
        ("xlm-roberta", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("distilbert", {"activation": "relu2"}, "'relu2'"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets=64"),
        ("t5", {"feed_forward_proj": "gated-relu2"}, "'relu2'"),
        ("mistral", {"num_key_value_heads": 2}, "MistralForCausalLM"),
    ],
)
def test_what_would_differ_is_refused_by_name(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_transformers(small(name, **options))


def test_a_model_with_another_head_is_not_sent_to_a_class_that_loses_it():
    source = transformers.BertForQuestionAnswering(small("bert").config)
    with pytest.raises(TypeError, match="only if it was saved from that class") as error:
        from_transformers(source)
    assert "AutoModel" not in str(error.value)


def test_no_weight_is_dropped_silently():
    source = small("gpt2")
    source.lm_head.bias = nn.Parameter(torch.ones(30))
    with pytest.raises(ValueError, match=r"lm_head\.bias"):
        from_transformers(source)


def test_a_swapped_activation_or_layer_is_refused():
    source = small("llama")
    source.model.layers[1].mlp.act_fn = nn.ReLU()
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.act_fn"):
        from_transformers(source)
    source.model.layers[1].mlp = nn.Identity()
    with pytest.raises(ValueError, match=r"Identity.*was replaced"):
        from_transformers(source)
