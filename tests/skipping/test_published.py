"""Published models give what they gave before."""

import copy

import pytest
import torch
import transformers

import maskedlayers as ml
from tests.cases import close
from tests.skipping.models import rows_seen

pytestmark = pytest.mark.hub
TEXTS = ["Hi.", "The capital of France is", "A much longer sentence goes on and on. " * 6, "Why?"]


def test_minilm_gives_the_same_vectors_inside_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = model.encode(TEXTS, convert_to_tensor=True)
    with rows_seen(ml.skip_padding(model)) as seen:
        close(model.encode(TEXTS, convert_to_tensor=True), expected, 1e-5)
    assert 0 < max(seen) < 100


@pytest.mark.parametrize("side", ["left", "right"])
def test_smollm_gives_the_same_loss_gradients_and_text(side):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    stored = transformers.AutoModelForCausalLM.from_pretrained(name)
    twin = copy.deepcopy(stored).float()
    model = ml.skip_padding(stored).float()  # It is checked in bfloat16, as it loads.
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with rows_seen(model) as seen:
        losses = [each(**batch, labels=labels).loss for each in (model, twin)]
    close(*losses)
    assert 0 < max(seen) < 100
    for loss in losses:
        loss.backward()
    close(*([weight.grad for weight in each.parameters()] for each in (model, twin)), 1e-3)
    if side == "left":
        options = {"max_new_tokens": 12, "do_sample": False}
        assert torch.equal(*(each.generate(**batch, **options) for each in (model, twin)))
