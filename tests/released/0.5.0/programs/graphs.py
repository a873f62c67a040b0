import math

import torch
import torch.nn.functional as F

import maskedlayers as ml
from maskedlayers.models import GPT, SequenceEncoder

TIME = 64  # No text is longer.


def collate(texts):
    tokens, mask = ml.pad_batch(texts)
    sides = (0, TIME - tokens.shape[1])
    max_tokens = 256 * math.ceil(mask.sum() / 256)
    return F.pad(tokens, sides), F.pad(mask, sides), max_tokens


def loss_of(tokens, mask, max_tokens):
    with torch.autocast(device, torch.bfloat16):
        return model(tokens, ml.Layout(mask, max_tokens=max_tokens), target_mask=mask)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = GPT(100, 64, num_heads=4, num_layers=2).to(device)
optimizer = torch.optim.AdamW(model.parameters())
if device == "cuda":
    loss_of = torch.compile(loss_of, fullgraph=True, mode="reduce-overhead")

texts = [torch.randint(100, (length,)) for length in torch.randint(2, 40, (96,))]
loader = torch.utils.data.DataLoader(texts, batch_size=32, collate_fn=collate, drop_last=True)
for tokens, mask, max_tokens in loader:
    optimizer.zero_grad()
    loss_of(tokens.to(device), mask.to(device), max_tokens).backward()
    optimizer.step()

import onnxruntime


class Skipping(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens, mask):
        return self.encoder(tokens, ml.Layout(mask, max_tokens=mask.sum().item()))


encoder = SequenceEncoder(100, 64, num_heads=4, num_layers=1).eval()
axes = {0: torch.export.Dim("batch", max=4096), 1: torch.export.Dim("time", max=512)}
example = ml.pad_batch(texts[:4])
options = {"dynamic_shapes": (axes, axes), "dynamo": True}
torch.onnx.export(Skipping(encoder).eval(), example, "encoder.onnx", **options)
session = onnxruntime.InferenceSession("encoder.onnx")


def embed(texts, group_size=16):
    order = torch.tensor([len(text) for text in texts]).argsort()
    vectors = []
    for group in order.split(group_size):
        tokens, mask = ml.pad_batch([texts[index] for index in group])
        (out,) = session.run(None, {"tokens": tokens.numpy(), "mask": mask.numpy()})
        vectors.append(torch.from_numpy(out))
    return torch.cat(vectors)[order.argsort()]  # Back in the order of the texts


assert torch.allclose(embed(texts), encoder(*ml.pad_batch(texts)), atol=1e-4)
