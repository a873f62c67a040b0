"""accelerate's offloading, and peft's adapters on embeddings."""

import accelerate
import peft
import pytest
import torch

import maskedlayers as ml
from maskedlayers.convert import from_transformers
from tests.cases import CASES, MASKS, close, each_case
from tests.convert.sources import small

HOLES = MASKS["holes"]


@each_case(lambda case: case not in (CASES["gpt"], CASES["seq2seq"]))
@pytest.mark.parametrize("buffers", [False, True])
@torch.no_grad()
def test_an_offloaded_layer_is_right(case, buffers):
    layer, x = case.build().eval(), case.input(HOLES)
    expected = layer(x, HOLES)
    close(accelerate.cpu_offload(layer, "cpu", buffers)(x, HOLES), expected)


@pytest.mark.parametrize("name", ["gpt", "seq2seq"])
@torch.no_grad()
def test_an_offloaded_head_is_refused(name):
    model = accelerate.cpu_offload(CASES[name].build(), "cpu")
    with pytest.raises(ValueError, match="Keep the embedding on a real device"):
        model(CASES[name].input(HOLES), HOLES)


def test_a_gpt_whose_layers_alone_are_offloaded_generates():
    model, prompts = CASES["gpt"].build(), ml.pad_batch([[1, 2, 3], [4]])
    expected = ml.generate(model, *prompts, max_new_tokens=5)
    accelerate.cpu_offload(model.layers, "cpu")
    close(ml.generate(model, *prompts, max_new_tokens=5), expected, 0)


@pytest.mark.parametrize("name", ["classifier", "gpt2"])
@pytest.mark.parametrize("kind", ["lora", "tokens"])
def test_trainable_tokens_are_refused(name, kind):
    model = from_transformers(small(name))
    config = peft.TrainableTokensConfig(target_modules=["embedding"], token_indices=[1])
    if kind == "lora":
        indices = {"embedding": [1]}
        config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=indices)
    with pytest.raises(ValueError, match="modules_to_save"):
        peft.get_peft_model(model, config)


@pytest.mark.parametrize("name", ["classifier", "gpt2"])
def test_an_embedding_that_is_saved_whole_gives_the_models_own_output(name):
    model, tokens = from_transformers(small(name)).eval(), torch.randint(9, HOLES.shape)
    types = {"token_types": tokens % 2} if name == "classifier" else {}
    expected = model(tokens, HOLES, **types)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embedding"])
    close(peft.get_peft_model(model, config)(tokens, HOLES, **types), expected)


@pytest.mark.parametrize("name", ["classifier", "llama"])
def test_a_conversion_keeps_the_padding_idx(name):
    source = small(name)
    source.get_input_embeddings().padding_idx = 2
    model = from_transformers(source)
    embedding = getattr(model, "bert", model).embedding
    embedding(torch.tensor([[1, 2, 3]])).sum().backward()
    assert embedding.weight.grad[1:4].any(1).tolist() == [True, False, True]
