"""Fine-tune a published encoder with transformers' Trainer, without computing its padding."""

import argparse
import random
import tempfile

import torch
import transformers

from maskedlayers import skip_padding
from maskedlayers.testing import check_skipping

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()
transformers.set_seed(0)

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
skip_padding(model)  # This is the only change to an ordinary script.

VERDICTS = [["dull", "awful", "a waste of time"], ["great", "moving", "worth every minute"]]
FILLERS = ["I saw it on Monday.", "The room was full.", "We went by bus.", "It ended at ten."]


def toy_review() -> dict[str, object]:
    """Most reviews are short and a few are long, so a batch is mostly padding."""
    label = random.randrange(2)
    fillers = random.choices(FILLERS, k=min(int(random.expovariate(0.5)), 12))
    text = " ".join([f"The film was {random.choice(VERDICTS[label])}.", *fillers])
    return {**tokenizer(text, truncation=True), "labels": label}


collate = transformers.DataCollatorWithPadding(tokenizer)
held_out = collate([toy_review() for _ in range(64)])
share = check_skipping(model, lambda: model(**held_out).logits)
print(f"The logits are the same, and the layers compute {share:.0%} of the slots.")

with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder, max_steps=args.steps, per_device_train_batch_size=32, save_strategy="no"
    )
    reviews = [toy_review() for _ in range(32 * args.steps)]
    transformers.Trainer(model, settings, collate, reviews).train()

with torch.no_grad():
    predicted = model.eval()(**held_out.to(model.device)).logits.argmax(1)
print(f"Held-out accuracy: {(predicted == held_out['labels']).float().mean():.0%}")
