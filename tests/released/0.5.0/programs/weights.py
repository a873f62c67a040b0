import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.convert import from_torch, from_transformers, to_transformers

source = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, batch_first=True), 2).eval()
encoder = from_torch(source, causal=False)

x, mask = torch.randn(2, 5, 32), ml.lengths_to_mask([5, 3])
assert torch.allclose(encoder(x, mask)[mask], source(x, None, ~mask)[mask], atol=1e-5)

decoder = from_torch(nn.TransformerDecoderLayer(32, 4), causal=True, batch_first=True)
y = decoder(torch.randn(2, 4, 32), context=encoder(x, mask), context_mask=mask)

from transformers import GPT2Config, GPT2LMHeadModel

config = GPT2Config(vocab_size=50, n_embd=32, n_head=4, n_layer=2, bos_token_id=0, eos_token_id=0)
source = GPT2LMHeadModel(config)
saved = from_transformers(source).state_dict()

with torch.device("meta"):
    empty = GPT2LMHeadModel(config)
model = from_transformers(empty)
model.load_state_dict(saved, assign=True)

to_transformers(model, source).save_pretrained("tuned")

from peft import LoraConfig, get_peft_model

tuned = get_peft_model(from_transformers(source), LoraConfig(target_modules=["q_proj", "v_proj"]))
# Train `tuned` as you would the model, and then merge the adapters.
to_transformers(tuned.merge_and_unload(), source)

from transformers import Trainer, TrainingArguments
from torch import nn

import maskedlayers as ml


class ForTrainer(nn.Module):
    accepts_loss_kwargs = True  # Trainer then counts the targets of all accumulated batches.

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, mask, labels, num_items_in_batch=None):
        targets = labels != -100
        mean = self.model(input_ids, mask, target_mask=targets)
        share = 1 if num_items_in_batch is None else targets.sum() / num_items_in_batch.clamp(min=1)
        return {"loss": mean * share}


def collate(rows):
    tokens, mask = ml.pad_batch([row["input_ids"] for row in rows])
    targets = ml.token_positions(mask) > 0  # Nothing predicts a row's first token.
    return {"input_ids": tokens, "mask": mask, "labels": tokens.masked_fill(~targets, -100)}


dataset = [{"input_ids": list(range(start, start + 3 + start % 5))} for start in range(32)]
arguments = TrainingArguments("runs", num_train_epochs=2, learning_rate=1e-3)
Trainer(ForTrainer(model), arguments, collate, dataset).train()
to_transformers(model, source).save_pretrained("tuned")
