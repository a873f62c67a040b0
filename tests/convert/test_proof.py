"""A conversion compares itself with its source."""

import copy

import accelerate
import pytest
import torch
from torch import nn

from maskedlayers.convert import from_transformers, to_transformers
from tests.cases import close
from tests.convert.sources import assert_same_outputs, each_source, small


def nudge(module, inputs, output):
    return output * 1.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("gpt2", "transformer.h.0.mlp"),
        ("llama", "model.layers.1.mlp"),
        ("bert", "embeddings.token_type_embeddings"),
        ("classifier", "bert.pooler"),
        ("tagger", "classifier"),
        ("roberta-classifier", "classifier.dense"),
        ("distilbert-classifier", "pre_classifier"),
        ("mpnet", "encoder.relative_attention_bias"),
        ("t5", "encoder.block.1.layer.1.DenseReluDense"),
    ],
)
def test_a_hook_that_changes_the_output_is_refused_by_name(name, part, dtype):
    source = small(name).to(dtype).train()
    source.get_submodule(part).register_forward_hook(nudge)
    with pytest.raises(ValueError, match=f"differ on a few tokens.*hook.*{part}"):
        from_transformers(source)
    assert all(module.training for module in source.modules())


def test_transformers_own_hooks_are_not_blamed():
    source = small("gpt2")
    source(torch.tensor([[1]]), output_hidden_states=True)
    source.lm_head.register_forward_hook(nudge)
    with pytest.raises(ValueError, match=r"on source\.lm_head\."):
        from_transformers(source)


def test_a_hook_that_only_looks_is_no_obstacle():
    source = small("llama")
    source.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert_same_outputs(source, from_transformers(source))


def test_a_setting_that_the_config_does_not_show_is_refused():
    source = small("llama")
    source.model.norm.variance_epsilon = 0.5
    with pytest.raises(ValueError, match="differ on a few tokens"):
        from_transformers(source)


def test_a_slow_rotary_wave_that_was_changed_is_refused():
    source = small("llama", head_dim=16, rope_theta=1e6)
    source.model.rotary_emb.inv_freq[-1] /= 2
    with pytest.raises(ValueError, match="inv_freq"):
        from_transformers(source)


@each_source
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_it_raises_no_false_alarm_and_changes_nothing(name, options, dtype):
    source = small(name, **options).to(dtype).train()
    source.get_input_embeddings().eval()

    def snapshot():
        tensors = [*source.parameters(), *source.buffers(), torch.get_rng_state()]
        return tensors, [torch.tensor(part.training) for part in source.modules()]

    before = copy.deepcopy(snapshot())
    with torch.autocast("cpu"):
        ours = from_transformers(source)
        to_transformers(ours, source)
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)
    assert {p.dtype for p in ours.parameters()} == {dtype}
    assert all(part.training for part in ours.modules())


def test_a_hook_that_draws_leaves_the_random_state_alone():
    source = small("gpt2")
    source.lm_head.register_forward_hook(lambda module, inputs, output: output + 0 * torch.rand(1))
    before = torch.get_rng_state()
    from_transformers(source)
    close(torch.get_rng_state(), before, 0)


@pytest.mark.parametrize("kernel", ["flash_attention_2", "flex_attention"])
def test_a_source_whose_kernel_cannot_run_here_converts_and_keeps_it(kernel):
    source = small("llama")
    source.config._attn_implementation = kernel
    ours = from_transformers(source)
    assert source.config._attn_implementation == kernel
    source.config._attn_implementation = "sdpa"
    assert_same_outputs(source, ours)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"reorder_and_upcast_attn": True, "attn_implementation": "eager"}),
        ("llama", {"return_dict": False}),
        ("bert", {"chunk_size_feed_forward": 3}),
    ],
)
def test_options_that_change_no_result_are_no_obstacle(name, options):
    source = small(name, **options)
    before, plain = source.config.to_dict(), small(name)
    plain.load_state_dict(source.state_dict())
    assert_same_outputs(plain, from_transformers(source))
    assert source.config.to_dict() == before


def test_an_offloaded_source_is_refused(tmp_path):
    source, partly = small("llama"), small("llama")
    ours = from_transformers(source)
    accelerate.disk_offload(source, tmp_path, execution_device=torch.device("cpu"))
    partly.model.layers[1].to("meta")
    for each in (source, partly):
        with pytest.raises(ValueError, match="offloaded"):
            from_transformers(each)
        with pytest.raises(ValueError, match="offloaded"):
            to_transformers(ours, each)


def test_a_source_with_few_positions_and_words_converts():
    source = small("gpt2", max_position_embeddings=2, vocab_size=2)
    tokens = torch.tensor([[1, 0]])
    close(from_transformers(source)(tokens), source(tokens).logits)


def test_a_classifier_that_was_given_a_new_head_converts_with_it():
    source = small("classifier")
    source.classifier = nn.Linear(16, 7)
    assert_same_outputs(source, from_transformers(source))
