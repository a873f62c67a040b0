import torch

import maskedlayers as ml
from maskedlayers.models import GPT

model = GPT(100, 32, num_heads=4, num_layers=2)
texts = [[5, 6, 7], [8, 9], [10, 11, 12, 13]]
tokens, layout = ml.pack_batch(texts, max_length=6)  # Two rows
logits = model(tokens, layout)
assert torch.allclose(logits[0, 3:5], model(torch.tensor([[8, 9]]))[0], atol=1e-5)

means = ml.functional.masked_mean(logits, layout & (ml.token_positions(layout) >= 2))

is_answer, _ = ml.pack_batch([[0, 1, 1], [0, 1], [0, 0, 0, 1]], max_length=6)
model(tokens, layout, target_mask=is_answer).backward()


def collate(rows):
    tokens, mask = ml.pad_batch(rows)
    return tokens, ml.Layout(mask)


device = "cuda" if torch.cuda.is_available() else "cpu"
for tokens, layout in torch.utils.data.DataLoader(texts, batch_size=2, collate_fn=collate):
    model.to(device)(tokens.to(device), layout.to(device))
model.cpu()

from transformers import DataCollatorWithFlattening

batch = DataCollatorWithFlattening()([{"input_ids": text} for text in texts])
starts = batch["position_ids"] == 0
layout = ml.Layout(torch.ones_like(starts), documents=starts.cumsum(1))
loss = model(batch["input_ids"], layout, target_mask=batch["labels"] != -100)

observations, done = torch.randn(4, 32, 8), torch.rand(4, 32) < 0.1
episodes = done.cumsum(1) - done.long()
policy = ml.MaskedSequential(ml.MaskedRNN(torch.nn.GRU(8, 16)), ml.DecoderBlock(16, 2))
features = policy(observations, ml.Layout(torch.ones_like(done), documents=episodes))
