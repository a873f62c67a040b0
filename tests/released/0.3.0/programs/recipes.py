import torch
import torch.nn.functional as F
from torch import nn
import maskedlayers as ml
from maskedlayers.functional import ctc_loss, masked_loss, masked_mean, next_token_loss
from maskedlayers.models import GPT, SequenceEncoder


def collate(examples):
    sequences, labels = zip(*examples)
    return *ml.pad_batch(sequences), torch.tensor(labels)


dataset = [([4, 9, 2], 0), ([7], 1), ([3, 3], 0)]
loader = torch.utils.data.DataLoader(dataset, batch_size=3, collate_fn=collate)
tokens, mask, labels = next(iter(loader))

encoder, head = SequenceEncoder(10, 32, num_heads=4, num_layers=2), nn.Linear(32, 5)
tags, _ = ml.pad_batch([[1, 0, 4], [2], [0, 0]])
loss = masked_loss(F.cross_entropy, head(encoder.encode(tokens, mask)), tags, mask)

gpt = GPT(10, 32, num_heads=4, num_layers=2)
is_answer = torch.tensor([[0, 1, 1], [0, 0, 0], [0, 1, 0]], dtype=torch.bool)
loss = gpt(tokens, mask, target_mask=is_answer)

micro_batches = [ml.pad_batch([[1, 2, 3, 4], [5, 6]]), ml.pad_batch([[7, 8]])]
targets = sum((ml.token_positions(mask) > 0).sum() for _, mask in micro_batches)
for tokens, mask in micro_batches:
    loss = next_token_loss(gpt(tokens, mask), tokens, mask, reduction="sum")
    (loss / targets.clamp(min=1)).backward()

acoustic = ml.MaskedSequential(
    ml.MaskedConv1d(40, 64, 5, stride=2, padding=2),
    ml.Residual(ml.MaskedBatchNorm(64), nn.GELU(), ml.MaskedConv1d(64, 64, 3, padding="same")),
    ml.MaskedRNN(nn.GRU(64, 32, bidirectional=True)),
    nn.Linear(64, 28),
    nn.LogSoftmax(dim=-1),
)
frames, mask = ml.pad_batch([torch.randn(80, 40), torch.randn(45, 40)])
letters, letter_mask = ml.pad_batch([[8, 5, 12, 12, 15], [8, 9]])  # 0 is CTC's blank
real = acoustic.output_mask(mask)  # The stride has shortened the sequences.
loss = ctc_loss(acoustic(frames, mask), letters, real, letter_mask)

attention = ml.CausalSelfAttention(64, 8, num_kv_heads=2, rotary=ml.RotaryEmbedding(8), bias=False)
feed_forward = ml.GatedFeedForward(64)
block = ml.DecoderBlock(64, attention=attention, feed_forward=feed_forward, norm=nn.RMSNorm(64))
