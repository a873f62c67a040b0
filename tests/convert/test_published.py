"""Published weights, which `make test-hub` downloads."""

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoTokenizer

import maskedlayers as ml
from maskedlayers.convert import from_transformers, to_transformers
from tests.cases import close
from tests.convert.sources import assert_same_outputs, assert_same_text, shaken

pytestmark = pytest.mark.hub
TEXTS = ["Shall I compare thee to a summer's day?", "The", "Two roads diverged in a"]


def load(auto, name):
    source = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
    return source, from_transformers(source), AutoTokenizer.from_pretrained(name)


def batch(rows, side="right"):
    return dict(zip(("tokens", "mask"), ml.pad_batch(rows, side=side), strict=True))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models_agree(name):
    source, ours, tokenizer = load("AutoModelForCausalLM", name)
    prompts = tokenizer(TEXTS).input_ids
    for side in ("left", "right"):
        assert_same_outputs(source, ours, batch(prompts, side), 5e-4)
    assert_same_text(source, ours, prompts, 24, tokenizer.eos_token_id)


def test_a_model_in_bfloat16_converts_unless_a_hook_changes_it():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    assert from_transformers(source).embedding.weight.dtype == torch.bfloat16
    source.model.layers[7].mlp.register_forward_hook(lambda module, inputs, output: output * 1.01)
    with pytest.raises(ValueError, match=r"layers\.7\.mlp"):
        from_transformers(source)


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
@torch.no_grad()
def test_an_embedder_agrees_with_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    name = f"sentence-transformers/{name}"
    source, ours, tokenizer = load("AutoModel", name)
    texts = [*TEXTS, " ".join(TEXTS * 10)]  # Longer than MPNet's position buckets reach.
    inputs = batch(tokenizer(texts).input_ids)
    assert_same_outputs(source, ours, inputs)
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    close(nn.functional.normalize(ours(**inputs)), expected, 1e-5)


def test_roberta_agrees_up_to_its_limit():
    source, ours, tokenizer = load("AutoModel", "FacebookAI/roberta-base")
    for side in ("left", "right"):
        assert_same_outputs(source, ours, batch(tokenizer(TEXTS).input_ids, side))
    longest = tokenizer([" ".join(TEXTS * 40)], truncation=True, max_length=512).input_ids
    assert ours.max_length == len(longest[0]) == 512
    assert_same_outputs(source, ours, batch(longest))


def test_distilbert_agrees_and_tells_praise_from_blame():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    source, ours, tokenizer = load("AutoModelForSequenceClassification", name)
    rows = tokenizer(["A wonderful film.", "It was dull, and far too long."]).input_ids
    for side in ("left", "right"):
        assert_same_outputs(source, ours, batch(rows, side))
    labels = [source.config.id2label[label] for label in ours(**batch(rows)).argmax(-1).tolist()]
    assert labels == ["POSITIVE", "NEGATIVE"]


def test_the_cross_encoder_agrees_and_prefers_the_answer():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    source, ours, tokenizer = load("AutoModelForSequenceClassification", name)
    passages = ["About 3.7 million people live in Berlin.", "Cats sleep a lot."]
    pairs = tokenizer(["How many people live in Berlin?"] * 2, passages)
    inputs = {**batch(pairs.input_ids), "token_types": ml.pad_batch(pairs.token_type_ids)[0]}
    assert_same_outputs(source, ours, inputs)
    answer, other = ours(**inputs)
    assert answer > 5 > -5 > other


def test_the_tagger_agrees_and_finds_the_names():
    source, ours, tokenizer = load("AutoModelForTokenClassification", "dslim/bert-base-NER")
    inputs = batch(tokenizer(["Clara lives in Berlin", *TEXTS]).input_ids)
    assert_same_outputs(source, ours, inputs)
    tags = [source.config.id2label[tag] for tag in ours(**inputs)[0, 1:5].argmax(-1).tolist()]
    assert tags == ["B-PER", "O", "O", "B-LOC"]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_agrees_and_goes_back(name, tmp_path):
    source, ours, tokenizer = load("AutoModelForSeq2SeqLM", name)
    texts = [f"translate English to German: {text}" for text in TEXTS]
    texts[1] = f"summarize: {' '.join(TEXTS * 10)}"  # Longer than the position buckets reach.
    prompts, targets = tokenizer(texts).input_ids, tokenizer(texts[::-1]).input_ids
    for side in ("left", "right"):
        context, context_mask = ml.pad_batch(prompts, side=side)
        inputs = {**batch(targets, side), "context": context, "context_mask": context_mask}
        assert_same_outputs(source, ours, inputs, 5e-4)
    assert_same_text(source, ours, prompts, 24, tokenizer.eos_token_id)

    for target in (shaken(source), type(source)(source.config)):
        to_transformers(ours, target).save_pretrained(tmp_path)
        assert_same_outputs(type(source).from_pretrained(tmp_path), ours, inputs, 5e-4)
