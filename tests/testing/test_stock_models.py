"""Other people's models, against the truth from each row alone."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import maskedlayers as ml
from benchmarks.audit import ARCHITECTURES, LAYER_NORM, Architecture, audit, hidden_states
from maskedlayers.testing import LeakError, check_padding

pytestmark = pytest.mark.filterwarnings("ignore:the random code", "ignore:Support for mismatched")
PAGE = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text("utf-8")
ROWS = re.findall(r"^\| (.*) \| (.*) \| (.*) \|$", PAGE, re.MULTILINE)
VERDICTS = {name: sides for names, *sides in ROWS for name in names.split("; ")}


@pytest.mark.parametrize(
    ("name", "side", "culprit"),
    [
        ("GPT-2", "left", "wpe"),
        ("Llama", "left", None),
        ("MobileBERT", "right", "embeddings"),
        ("Wav2Vec2", "right", "feature_extractor.conv_layers.0.layer_norm"),
        ("Wav2Vec2, layer norm", "right", None),
        ("WavLM, layer norm", "right", None),
        ("Wav2Vec2-Conformer, layer norm", "right", "encoder.layers.0.conv_module.depthwise_conv"),
    ],
)
def test_the_verdict_agrees_with_the_rows_alone_and_the_docs(name, side, culprit):
    assert audit(name, side) == (culprit, culprit is not None)
    right, left = VERDICTS[name]
    assert {"right": right, "left": left}[side] == (f"`{culprit}`" if culprit else "clean")


def test_llamas_whole_output_passes_on_the_left_and_fails_in_holes():
    model = Architecture("llama", options={"attn_implementation": "eager"}).build()
    tokens, left = torch.randint(64, (3, 12)), ml.lengths_to_mask([12, 7, 9], side="left")

    def call(model, tokens, mask):
        return model(tokens, mask, output_attentions=True, output_hidden_states=True)

    with pytest.warns(match="not checked: it is a DynamicCache"):
        check_padding(model, tokens, left, call=call)
    with pytest.raises(LeakError, match=r"'layers\.0\.self_attn'"):
        check_padding(model, tokens, left.roll(2, 1), call=call)


def test_specaugment_and_layer_drop_do_not_hide_the_conformers_batch_norm():
    options = LAYER_NORM | {"conv_depthwise_kernel_size": 1, "num_hidden_layers": 1}
    model = Architecture("wav2vec2-conformer", options=options).build()
    x, lengths = ARCHITECTURES["Wav2Vec2"].make_input()
    with pytest.raises(LeakError, match=r"(?s)in training.*0\.conv_module\.batch_norm'"):
        check_padding(model, x, ml.lengths_to_mask(lengths), call=hidden_states)


def test_a_width_that_equals_the_length_does_not_mislead():
    config = transformers.PatchTSTConfig(
        context_length=32, d_model=32, patch_length=4, patch_stride=4, num_hidden_layers=1
    )
    x, mask = torch.randn(3, 32, 1), ml.lengths_to_mask([32, 16, 24])
    with pytest.raises(LeakError, match="Unsure") as caught:
        model = transformers.PatchTSTModel(config)
        check_padding(model, x, mask, call=lambda model, x, mask: model(x, mask[..., None]))
    assert caught.value.culprit == "encoder.layers.0"
    assert "No mask was passed to 'encoder.layers.0.self_attn'" in str(caught.value)


def test_a_clip_too_short_for_specaugment_is_checked_without_it():
    model = ARCHITECTURES["Wav2Vec2, layer norm"].build()
    with pytest.warns(match="not checked in training mode.*mask_length"):
        check_padding(model, torch.randn(2, 40), ml.lengths_to_mask([40, 25]), call=hidden_states)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_that_needs_its_end_token_passes():
    sizes = {"vocab_size": 9, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    model = transformers.BartForSequenceClassification(transformers.BartConfig(**sizes))
    tokens, mask = ml.pad_batch([[0, 5, 6, 7, 8, 2], [0, 4, 2]])
    with pytest.warns(match="amount of padding was not checked"):
        check_padding(model, tokens, mask, call=lambda m, x, k: m(x.masked_fill(~k, 1), k).logits)
