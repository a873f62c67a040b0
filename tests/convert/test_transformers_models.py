import copy

import pytest
import safetensors.torch
import torch
import torchinfo
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import maskedlayers as ml
from maskedlayers.convert import from_transformers
from tests.cases import MASKS, close

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 30}
SIZES |= {"max_position_embeddings": 20, "intermediate_size": 24}
SIZES |= {"bos_token_id": None, "eos_token_id": None}
SOURCES = [
    ("gpt2", {}),
    ("gpt2", {"n_inner": 20, "activation_function": "relu", "tie_word_embeddings": False}),
    ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_theta": 50.0}),
    ("llama", {"head_dim": 6, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    ("bert", {}),
]
each_source = pytest.mark.parametrize(("name", "options"), SOURCES, ids=str)


def small(name, **options):
    auto = AutoModel if name == "bert" else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(name, **SIZES, **options))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.eval()


def assert_same_outputs(source, ours, tokens, mask, tolerance):
    expected = source(tokens, attention_mask=mask, position_ids=ml.token_positions(mask))[0]
    actual = getattr(ours, "encode", ours)(tokens, mask)
    close(actual[mask], expected[mask], tolerance)


def assert_same_text(source, ours, prompts, count, end=None):
    new, mask = ml.generate(ours, *ml.pad_batch(prompts), max_new_tokens=count, eos_token_id=end)
    for prompt, row, real in zip(prompts, new, mask, strict=True):
        tokens = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(tokens), "do_sample": False}
        expected = source.generate(tokens, max_new_tokens=count, **options)
        assert prompt + row[real].tolist() == expected[0].tolist()


@each_source
@pytest.mark.parametrize("padding", ["left", "right"])
def test_outputs_agree(name, options, padding, path):
    source, mask = small(name, **options), MASKS[padding]
    ours = from_transformers(source)
    assert_same_outputs(source, ours, torch.randint(30, mask.shape), mask, 1e-4)
    if name != "bert":
        assert_same_text(source, ours, [[1, 2, 3, 4], [5], [6, 7]], 8)
    with pytest.raises(ValueError, match="max_length=20"):
        ours(torch.ones(1, 21).long())


@each_source
def test_the_result_trains_saves_and_leaves_its_source_alone(name, options, tmp_path):
    source, tokens = small(name, **options).double().train(), torch.randint(30, (2, 5))
    before, ours = copy.deepcopy(source.state_dict()), from_transformers(source)
    assert all(part.training for part in ours.modules())
    ours(tokens).square().mean().backward()
    assert all(p.grad is not None and p.dtype == torch.float64 for p in ours.parameters())
    torch.optim.SGD(ours.parameters(), 0.1).step()
    close(source.state_dict(), before, 0)

    safetensors.torch.save_file(ours.state_dict(), tmp_path / "weights")
    again = from_transformers(source)
    again.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    close(again.eval()(tokens), ours.eval()(tokens), 0)
    count = sum(p.numel() for p in ours.parameters())
    assert torchinfo.summary(ours, input_data=tokens, verbose=0).total_params == count


def test_bert_takes_a_pool():
    source, tokens = small("bert"), torch.randint(30, (2, 5))
    close(from_transformers(source)(tokens), source(tokens)[0].mean(1))
    close(from_transformers(source, pool=ml.MaskedFirstPool())(tokens), source(tokens)[0][:, 0])
    with pytest.raises(ValueError, match="pool= is for BertModel"):
        from_transformers(small("gpt2"), pool=ml.MaskedFirstPool())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "'linear'"),
        ("llama", {"hidden_act": "relu2"}, "'relu2'"),
        ("bert", {"is_causal": True}, "is_causal"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("mistral", {"num_key_value_heads": 2}, "MistralForCausalLM"),
    ],
)
def test_what_would_differ_is_refused_by_name(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_transformers(small(name, **options))


def test_no_weight_is_dropped_silently():
    source = small("gpt2")
    source.lm_head.bias = nn.Parameter(torch.ones(30))
    with pytest.raises(ValueError, match=r"lm_head\.bias"):
        from_transformers(source)


def test_a_swapped_activation_is_refused():
    source = small("llama")
    source.model.layers[1].mlp.act_fn = nn.ReLU()
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.act_fn"):
        from_transformers(source)


TEXTS = ["Shall I compare thee to a summer's day?", "The", "Two roads diverged in a"]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_published_language_models_agree(name):
    source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, ours = AutoTokenizer.from_pretrained(name), from_transformers(source)
    prompts = tokenizer(TEXTS).input_ids
    for side in ("left", "right"):
        assert_same_outputs(source, ours, *ml.pad_batch(prompts, side=side), 5e-4)
    assert_same_text(source, ours, prompts, 24, tokenizer.eos_token_id)


@pytest.mark.hub
@torch.no_grad()
def test_minilm_agrees_with_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    source = AutoModel.from_pretrained(name, dtype=torch.float32)
    ours, batch = (
        from_transformers(source),
        ml.pad_batch(AutoTokenizer.from_pretrained(name)(TEXTS).input_ids),
    )
    assert_same_outputs(source, ours, *batch, 1e-4)
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True)
    close(nn.functional.normalize(ours(*batch)), expected, 1e-5)
