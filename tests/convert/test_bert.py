import pytest
import torch

import maskedlayers as ml
from maskedlayers.convert import from_transformers, to_transformers
from tests.cases import MASKS, close
from tests.convert.sources import assert_same_outputs, inputs_for, small


def test_bert_takes_a_pool_and_its_types_default_to_zero():
    source, tokens = small("bert"), torch.randint(30, (2, 5))
    close(from_transformers(source)(tokens), source(tokens)[0].mean(1))
    close(from_transformers(source, pool=ml.MaskedFirstPool())(tokens), source(tokens)[0][:, 0])
    for name in ("gpt2", "classifier"):
        with pytest.raises(ValueError, match="pool= is for BertModel"):
            from_transformers(small(name), pool=ml.MaskedFirstPool())


def test_its_parts_make_a_stack_that_computes_the_same():
    source, tokens = small("bert"), torch.randint(30, (2, 5))
    ours = from_transformers(source)
    close(ml.MaskedSequential(ours.embedding, *ours.layers)(tokens), source(tokens)[0])


def test_the_padding_may_hold_any_type(path):
    source = small("tagger")
    inputs = inputs_for(source, MASKS["left"])
    inputs["token_types"][~inputs["mask"]] = -100
    assert_same_outputs(source, from_transformers(source), inputs)


@pytest.mark.parametrize(
    ("types", "message"),
    [
        (torch.tensor([[0, 2]]), "from 0 to 1.*token_types"),
        (torch.tensor([[0, -1]]), "from 0 to 1.*token_types"),
        (torch.tensor([[0]]), r"token_types \(1, 1\)"),
        (torch.tensor([[0.0, 1.0]]), "integer tensor"),
        ([[0, 1]], "pad_batch"),
    ],
)
def test_bad_types_are_refused(types, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_transformers(small("classifier"))(torch.tensor([[1, 2]]), token_types=types)


def saved_by_the_first_release(source):
    state = from_transformers(source).state_dict()
    state["layers.0.weight"] = state.pop("layers.positions.weight") + state["embedding.types"][0]
    del state["embedding.types"]
    return state


def test_a_state_dict_without_types_keeps_those_of_the_source():
    source = small("bert")
    holder = torch.nn.ModuleDict({"bert": from_transformers(source)})
    state = {f"bert.{name}": value for name, value in saved_by_the_first_release(source).items()}
    for _ in range(2):
        holder.load_state_dict(state)
        assert_same_outputs(source, holder.bert)
    assert_same_outputs(to_transformers(holder.bert, small("bert")), holder.bert)


def test_a_state_dict_without_types_loads_on_the_meta_device():
    source, tokens = small("bert"), torch.randint(30, (2, 5))
    ours = from_transformers(small("bert").to("meta"))
    ours.load_state_dict(saved_by_the_first_release(source), assign=True)
    close(ours.encode(tokens), source(tokens)[0])


def test_a_partial_state_dict_is_not_taken_for_an_old_one():
    source = small("bert")
    ours = from_transformers(source)
    state = {name: value for name, value in ours.state_dict().items() if "layers" in name}
    ours.load_state_dict(state, strict=False)
    assert_same_outputs(source, ours)
