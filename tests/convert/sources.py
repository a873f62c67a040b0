"""Tiny models of each architecture that converts, and how to compare one with ours."""

import copy

import pytest
import torch
import transformers
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close

AUTO = {
    "bert": ("bert", transformers.AutoModel),
    "classifier": ("bert", transformers.AutoModelForSequenceClassification),
    "tagger": ("bert", transformers.AutoModelForTokenClassification),
    "t5": ("t5", transformers.AutoModelForSeq2SeqLM),
}
KIN = {
    f"{family}{suffix}": (family, AUTO[like][1])
    for family in ("roberta", "xlm-roberta", "distilbert", "mpnet")
    for suffix, like in (("", "bert"), ("-classifier", "classifier"), ("-tagger", "tagger"))
}
AUTO |= KIN
PAD = 1  # RoBERTa and MPNet give this id no position, and keep two positions that no word gets.
FAMILY_SIZES = {key: {"max_position_embeddings": 22} for key in ("roberta", "xlm-roberta", "mpnet")}
FAMILY_SIZES["distilbert"] = {"hidden_dim": 24}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 30}
SIZES |= {"max_position_embeddings": 20, "intermediate_size": 24}
T5_SIZES = {"d_model": 16, "num_layers": 2, "num_heads": 4, "vocab_size": 30, "d_kv": 6, "d_ff": 24}
T5_SIZES |= {"decoder_start_token_id": 0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
BUCKETS = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
SOURCES = [
    ("gpt2", {}),
    ("gpt2", {"n_inner": 20, "activation_function": "relu", "tie_word_embeddings": False}),
    ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_theta": 50.0}),
    ("llama", {"head_dim": 6, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    ("llama", {"head_dim": 16, "rope_theta": 50.0, "rope_scaling": LLAMA3}),
    ("bert", {}),
    ("classifier", {"num_labels": 3}),
    ("tagger", {"num_labels": 5}),
    ("t5", {}),
    ("t5", FLAN | BUCKETS),
    *((name, {"num_labels": 3}) for name in KIN),
]
IDS = [f"{name}{index}" for index, (name, _) in enumerate(SOURCES)]
each_source = pytest.mark.parametrize(("name", "options"), SOURCES, ids=IDS)


def small(name, **options):
    kind, auto = AUTO.get(name, (name, transformers.AutoModelForCausalLM))
    sizes = T5_SIZES if name == "t5" else SIZES | FAMILY_SIZES.get(kind, {})
    settings = {**sizes, "bos_token_id": None, "eos_token_id": None, **copy.deepcopy(options)}
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    if name == "t5" and "tie_word_embeddings" in options:  # Only a checkpoint unties T5's head.
        model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
    return shaken(model).eval()


def shaken(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model


def is_headless(source):
    return type(source).__name__.endswith("Model") and not source.can_generate()


def inputs_for(source, mask):
    """Random tokens, and whatever else this architecture takes."""
    lowest = PAD + 1 if source.base_model_prefix in ("roberta", "mpnet") else 0
    inputs = {"tokens": torch.randint(lowest, 30, mask.shape), "mask": mask}
    if getattr(source.config, "type_vocab_size", 0) > 1:
        inputs["token_types"] = torch.randint(2, mask.shape)
    if source.config.model_type == "t5":
        inputs |= {"context": torch.randint(30, mask.shape), "context_mask": mask.flip(0)}
    return inputs


def alone(source, tokens, mask, token_types=None, context=None, context_mask=None):
    """The source's output for each row, run without padding."""
    for row, real in enumerate(mask):
        inputs = {"input_ids": tokens[row, real][None]}
        if token_types is not None:
            inputs["token_type_ids"] = token_types[row, real][None]
        if context is not None:
            inputs["decoder_input_ids"] = inputs["input_ids"]
            inputs["input_ids"] = context[row, context_mask[row]][None]
        yield source(**inputs)[0][0]


@torch.no_grad()
def assert_same_outputs(source, ours, inputs=None, tolerance=1e-4):
    inputs = inputs or inputs_for(source, MASKS["right"])
    actual = (ours.encode if is_headless(source) else ours)(**inputs)
    for row, real, expected in zip(actual, inputs["mask"], alone(source, **inputs), strict=True):
        close(row if expected.ndim == 1 else row[real], expected, tolerance)


def assert_same_text(source, ours, prompts, count, end=None):
    """For T5 the prompts are the contexts, and each row starts from one token."""
    (tokens, mask), starts = ml.pad_batch(prompts), prompts
    options = {"max_new_tokens": count, "eos_token_id": end}
    if source.config.is_encoder_decoder:
        starts = [[source.config.decoder_start_token_id]] * len(prompts)
        options |= {"context": tokens, "context_mask": mask}
    new, mask = ml.generate(ours, *ml.pad_batch(starts), **options)
    for prompt, start, row, real in zip(prompts, starts, new, mask, strict=True):
        tokens = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(tokens), "do_sample": False}
        expected = source.generate(tokens, max_new_tokens=count, **options)
        assert start + row[real].tolist() == expected[0].tolist()
