import torch
import torch.nn.functional as F
from torch import nn
import maskedlayers as ml
from maskedlayers.functional import ctc_loss, masked_log_softmax, masked_loss
from maskedlayers.functional import masked_mean, masked_sum, next_token_loss
from maskedlayers.models import GPT, SequenceEncoder


def collate(examples):
    sequences, labels = zip(*examples)
    return *ml.pad_batch(sequences), torch.tensor(labels)


dataset = [([4, 9, 2], 0), ([7], 1), ([3, 3], 0)]
loader = torch.utils.data.DataLoader(dataset, batch_size=3, collate_fn=collate)
tokens, mask, labels = next(iter(loader))


class TokenBudget:
    def __init__(self, lengths, budget):
        self.lengths, self.budget = lengths, budget

    def __iter__(self):
        batch, used = [], 0
        for index in torch.randperm(len(self.lengths)).tolist():
            if batch and used + self.lengths[index] > self.budget:
                yield batch
                batch, used = [], 0
            batch.append(index)
            used += self.lengths[index]
        yield batch


sampler = TokenBudget([len(text) for text, _ in dataset], budget=4)
loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
assert all(real.sum() <= 4 for _, real, _ in loader)

encoder, head = SequenceEncoder(10, 32, num_heads=4, num_layers=2), nn.Linear(32, 5)
tags, _ = ml.pad_batch([[1, 0, 4], [2], [0, 0]])
loss = masked_loss(F.cross_entropy, head(encoder.encode(tokens, mask)), tags, mask)

gpt = GPT(10, 32, num_heads=4, num_layers=2)
is_answer = torch.tensor([[0, 1, 1], [0, 0, 0], [0, 1, 0]], dtype=torch.bool)
loss = gpt(tokens, mask, target_mask=is_answer)

student, teacher = torch.randn(3, 3, 5).log_softmax(-1), torch.randn(3, 3, 5).softmax(-1)
loss = masked_loss(F.kl_div, student, teacher, mask, reduction="sum") / mask.sum()

logits, targets = torch.randn(2, 3), torch.tensor([[1, 0, torch.nan], [torch.nan, 1, 1]])
weighted = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 5.0, 2.0]))
loss = masked_loss(weighted, logits, targets, ~targets.isnan())


def log_probs(model, tokens, mask, is_answer):
    options = {"target_mask": is_answer, "head": model.embedding.logits, "reduction": "none"}
    each = -next_token_loss(model.encode(tokens, mask), tokens, mask, **options)
    return each, masked_sum(each, mask)


# For several samples, repeat each prompt. The padding between it and its answer does no harm.
prompts, real = tokens.repeat_interleave(4, 0), mask.repeat_interleave(4, 0)
answers, answered = ml.generate(gpt, prompts, real, max_new_tokens=5, temperature=1.0)
texts, is_answer = torch.cat([prompts, answers], 1), torch.cat([real & False, answered], 1)
each, totals = log_probs(gpt, texts, torch.cat([real, answered], 1), is_answer)
assert totals.shape == (12,) and torch.equal(each < 0, is_answer)

scores = nn.Linear(32, 2)(encoder.encode(tokens, mask))  # Starts and ends
spans = masked_log_softmax(scores, mask[..., None], dim=1)
loss = F.nll_loss(spans, torch.tensor([[1, 2], [0, 0], [0, 1]]))
assert mask.gather(1, spans.argmax(1)).all()


class Latents(ml.MaskedPool):
    def __init__(self, dim, num_heads, count):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(count, dim))
        self.attention = ml.CrossAttention(dim, num_heads)

    def forward(self, x, mask=None):
        return self.attention(self.queries.expand(len(x), -1, -1), context=x, context_mask=mask)


model = ml.MaskedSequential(nn.Embedding(10, 32), Latents(32, 4, 2), ml.EncoderBlock(32, 4))
assert model(tokens, mask).shape == (3, 2, 32)

articles = [[[4, 9], [2], [5, 5, 1]], [[7, 3]]]
sentences = encoder(*ml.pad_batch([sentence for each in articles for sentence in each]))
vectors = masked_mean(*ml.pad_batch(sentences.split([len(each) for each in articles])))

from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

for index, layer in enumerate(encoder.layers):
    if isinstance(layer, ml.EncoderBlock):
        encoder.layers[index] = checkpoint_wrapper(layer)
encoder(tokens, mask).sum().backward()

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
