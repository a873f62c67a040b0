import itertools

import pytest
import torch
import transformers
from torch import nn

import maskedlayers as ml
from maskedlayers.convert import from_transformers
from maskedlayers.models import GPT, Seq2Seq

PROMPTS, SOURCES = [[1, 2, 3], [2], [3, 1]], [[1], [3, 3, 2, 1], [2, 1]]


def lively(model):
    for parameter in model.parameters():
        if parameter.ndim == 2:
            nn.init.normal_(parameter, std=0.4)
    return model.double().eval()


def rows(tokens, mask):
    return [row[real].tolist() for row, real in zip(tokens, mask, strict=True)]


@torch.no_grad()
def best_of_all(model, prompt, penalty, **context):
    """Of every text of up to 3 tokens, where 0 ends one."""
    scores = {}
    for text in itertools.product(range(4), repeat=3):
        text = text[: text.index(0) + 1] if 0 in text else text
        logits = model(torch.tensor([prompt + list(text)]), **context)[0, len(prompt) - 1 : -1]
        scores[text] = logits.log_softmax(-1)[range(len(text)), text].sum() / len(text) ** penalty
    return list(max(scores, key=scores.get))


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("kind", [GPT, Seq2Seq])
def test_enough_beams_find_what_an_exhaustive_search_finds(kind, penalty):
    model, given = lively(kind(4, 8, num_heads=2, num_layers=1)), {}
    contexts = [{"context": torch.tensor([s])} if kind is Seq2Seq else {} for s in SOURCES]
    if kind is Seq2Seq:
        given["context"], given["context_mask"] = ml.pad_batch(SOURCES, side="left")
    options = {"max_new_tokens": 3, "eos_token_id": 0, "num_beams": 64, "length_penalty": penalty}
    expected = [best_of_all(model, p, penalty, **c) for p, c in zip(PROMPTS, contexts, strict=True)]
    assert rows(*ml.generate(model, *ml.pad_batch(PROMPTS), **options, **given)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"num_beams": 3, "length_penalty": 2.0, "repetition_penalty": 1.5},
        {"num_beams": 4, "length_penalty": -0.5, "eos_token_id": [0, 5]},
        {"repetition_penalty": 2.0},
    ],
    ids=str,
)
def test_each_row_is_what_transformers_gives_for_it_alone(options):
    config = transformers.GPT2Config(
        vocab_size=7, n_embd=16, n_layer=1, n_head=2, eos_token_id=0, bos_token_id=0
    )
    source, options = lively(transformers.GPT2LMHeadModel(config)), {"eos_token_id": 0, **options}
    expected = [
        source.generate(torch.tensor([p]), max_new_tokens=8, pad_token_id=0, **options)[
            0, len(p) :
        ].tolist()
        for p in PROMPTS
    ]
    cache, batch = ml.KVCache(), ml.pad_batch(PROMPTS, value=4)
    for own in (None, cache):
        found = ml.generate(
            from_transformers(source), *batch, max_new_tokens=8, cache=own, **options
        )
        assert rows(*found) == expected
    assert cache.lengths.tolist() == [len(p + e) for p, e in zip(PROMPTS, expected, strict=True)]


@pytest.mark.parametrize("num_beams", [1, 3])
def test_a_context_is_encoded_once_and_dropped_with_its_row(num_beams):
    model, calls = lively(Seq2Seq(4, 8, num_heads=2, num_layers=1)), []

    def end_row_i_at_step_2i(logits, tokens, mask):
        ends = 2 * (tokens[:, 0] - 1) == tokens.shape[1] - 1
        return logits.index_copy(
            1, torch.tensor([0]), torch.where(ends, 99.0, -99.0)[:, None].double()
        )

    def run(prompts, sources):
        given = dict(zip(("context", "context_mask"), ml.pad_batch(sources), strict=True))
        options = {"eos_token_id": 0, "num_beams": num_beams, "edit_logits": end_row_i_at_step_2i}
        return rows(
            *ml.generate(model, torch.tensor(prompts), max_new_tokens=6, **options, **given)
        )

    expected = [run([[i + 1]], [source])[0] for i, source in enumerate(SOURCES)]
    model.decoder[2].cross_attention.k_proj.register_forward_hook(lambda *_: calls.append(1))
    assert run([[1], [2], [3]], SOURCES) == expected
    assert ([len(row) for row in expected], len(calls)) == ([1, 3, 5], 1)


def test_beams_do_not_sample():
    with pytest.raises(ValueError, match="does not sample"):
        ml.generate(nn.Identity(), torch.tensor([[1]]), max_new_tokens=1, num_beams=2, top_k=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 4097}, "at most 4096"),
        ({"num_beams": 10**5}, "at most 4096"),
        ({"num_beams": 2, "length_penalty": 10**9}, "from -32 to 32"),
        ({"num_beams": 2, "length_penalty": -1e4}, "from -32 to 32"),
        ({"num_beams": 2, "length_penalty": torch.nan}, "from -32 to 32"),
    ],
    ids=str,
)
def test_options_past_their_limit_are_refused_before_any_work(options, message):
    with pytest.raises(ValueError, match=message):
        ml.generate(nn.Identity(), torch.tensor([[1]]), max_new_tokens=3, **options)


@pytest.mark.parametrize("penalty", [-32, 32])
def test_the_limits_can_be_reached(penalty):
    model = lively(GPT(4, 8, num_heads=2, num_layers=1))
    options = {"max_new_tokens": 3, "eos_token_id": 0, "num_beams": 4096, "length_penalty": penalty}
    found = ml.generate(model, torch.tensor(PROMPTS[:1]), **options)
    assert rows(*found) == [best_of_all(model, PROMPTS[0], penalty)]


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize(("batch", "count"), [(0, 3), (2, 0)])
def test_no_prompts_or_no_new_tokens_give_an_empty_batch(batch, count, num_beams):
    model, cache = GPT(4, 8, num_heads=2, num_layers=1), ml.KVCache()
    options = {"max_new_tokens": count, "num_beams": num_beams, "cache": cache}
    new, mask = ml.generate(model, torch.ones(batch, 3).long(), **options)
    assert (new.shape, mask.shape) == ((batch, 0), (batch, 0))
    assert (new.dtype, mask.dtype, cache.lengths.tolist()) == (torch.long, torch.bool, [3] * batch)


def test_short_results_are_filled_with_the_pad_token():
    def end_prompt_1(logits, tokens, mask):
        logits[:, 0] = torch.where(tokens[:, 0] == 1, 99.0, -99.0)
        return logits

    options = {"eos_token_id": 0, "pad_token_id": -1, "num_beams": 2, "edit_logits": end_prompt_1}
    model = GPT(4, 8, num_heads=2, num_layers=1)
    new, mask = ml.generate(model, torch.tensor([[1], [2]]), max_new_tokens=3, **options)
    assert (new[0].tolist(), mask.sum(1).tolist()) == ([0, -1, -1], [1, 3])
