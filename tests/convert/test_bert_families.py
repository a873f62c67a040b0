"""Where RoBERTa, XLM-RoBERTa, DistilBERT and MPNet differ from BERT."""

import pytest
import torch
import transformers
from torch import nn

import maskedlayers as ml
from maskedlayers.convert import from_transformers, to_transformers
from tests.cases import MASKS, close
from tests.convert.sources import KIN, PAD, assert_same_outputs, inputs_for, shaken, small


@pytest.mark.parametrize("name", KIN)
def test_a_trained_model_goes_back(name):
    source = small(name)
    ours, inputs = from_transformers(source), inputs_for(source, MASKS["left"])
    before = ours(**inputs)
    before.square().mean().backward()
    torch.optim.Adam(ours.parameters(), 0.05).step()
    assert (ours(**inputs) - before).abs().max() > 0.01
    assert_same_outputs(to_transformers(ours, source), ours, inputs)


@pytest.mark.parametrize("name", ["roberta", "mpnet"])
def test_a_real_token_with_the_pad_id_counts_as_a_position(name):
    source, tokens = small(name), torch.tensor([[5, PAD, 6, 7]])
    actual = from_transformers(source).encode(tokens)
    close(actual, source(tokens, position_ids=torch.tensor([[2, 3, 4, 5]]))[0])
    assert (actual - source(tokens)[0]).abs().max() > 0.01


@pytest.mark.parametrize(("name", "pad"), [("roberta", 0), ("roberta", 1), ("mpnet", 0)])
def test_a_vocabulary_that_is_half_the_pad_id_converts_both_ways(name, pad):
    source = small(name, vocab_size=2, pad_token_id=pad)
    word = 1 - source.embeddings.padding_idx  # MPNet's is 1, whatever its config says.
    inputs = {"tokens": torch.full((1, 5), word), "mask": torch.ones(1, 5).bool()}
    ours = shaken(from_transformers(source))
    assert_same_outputs(to_transformers(ours, source), ours, inputs)


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("roberta", {}, 5),
        ("roberta", {"pad_token_id": 3}, 3),
        ("mpnet", {}, 5),
        ("distilbert", {}, 7),
    ],
)
def test_max_length_is_the_longest_row_that_the_source_takes(name, options, limit):
    source = small(name, max_position_embeddings=7, **options)
    ours, tokens = from_transformers(source), torch.randint(4, 30, (1, limit + 1))
    assert ours.max_length == limit
    close(ours.encode(tokens[:, :limit]), source(tokens[:, :limit])[0])
    with pytest.raises((IndexError, RuntimeError)):
        source(tokens)
    with pytest.raises(ValueError, match=f"max_length={limit}"):
        ours(tokens)


def test_the_positions_that_no_word_gets_keep_their_values():
    source = small("roberta")
    table = source.embeddings.position_embeddings.weight
    before, ours = table.detach().clone(), shaken(from_transformers(source)).bfloat16()
    to_transformers(ours, source)
    close(table, torch.cat([before[:2], ours.layers.positions.weight.float()]), 0)


def test_mpnets_bias_reaches_far_and_learns_from_every_block():
    source = small("mpnet", max_position_embeddings=152).double()
    ours, tokens = from_transformers(source), torch.randint(2, 30, (1, 150))
    actual, expected = ours.encode(tokens), source(tokens)[0]
    close(actual, expected, 1e-9)
    (actual.square().mean() + expected.square().mean()).backward()
    bias = ours.layers[3].attention.score_bias
    close(bias.weight.grad, source.encoder.relative_attention_bias.weight.grad, 1e-9)


@pytest.mark.parametrize("name", ["distilbert", "mpnet-tagger"])
def test_a_family_without_token_types_refuses_them(name):
    tokens = torch.tensor([[2, 3]])
    with pytest.raises(ValueError, match="no token types"):
        from_transformers(small(name))(tokens, token_types=torch.zeros_like(tokens))


@pytest.mark.parametrize("name", ["roberta", "xlm-roberta", "distilbert", "mpnet"])
def test_every_base_model_takes_a_pool(name):
    source, tokens = small(name), torch.randint(2, 30, (2, 5))
    close(from_transformers(source, pool=ml.MaskedFirstPool())(tokens), source(tokens)[0][:, 0])


@pytest.mark.parametrize("name", ["classifier", *KIN])
def test_each_dropout_acts_where_the_sources_does(name):
    """A rate of 1 drops everything, so that training mode gives one result to compare."""
    source = small(name).train()
    dropouts = [part for part in source.modules() if isinstance(part, nn.Dropout)]
    for chosen in dropouts:
        for part in dropouts:
            part.p = float(part is chosen)
        assert_same_outputs(source, from_transformers(source))


def test_distilberts_sinusoidal_positions_convert():
    config = small("distilbert", sinusoidal_pos_embds=True).config
    source = transformers.DistilBertModel(config).eval()
    assert_same_outputs(source, from_transformers(source))


@pytest.mark.parametrize(
    ("name", "path"), [("tagger", "classifier"), ("roberta-classifier", "classifier.out_proj")]
)
def test_a_deeper_head_is_refused_by_name(name, path):
    source = small(name)
    source.set_submodule(path, nn.Sequential(nn.Linear(16, 2)))
    with pytest.raises(ValueError, match=f"cannot convert '{path}'"):
        from_transformers(source)
