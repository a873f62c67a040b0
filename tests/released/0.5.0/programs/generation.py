import torch

import maskedlayers as ml
from maskedlayers.models import GPT, Seq2Seq

model = GPT(100, 32, num_heads=4, num_layers=2)
tokens, mask = ml.pad_batch([[5, 6, 7, 8], [9]])
new_tokens, new_mask = ml.generate(model, tokens, mask, max_new_tokens=10, eos_token_id=2)
replies = [row[real].tolist() for row, real in zip(new_tokens, new_mask)]

for token, real in ml.stream(model, tokens, mask, max_new_tokens=3, temperature=0.8):
    print(token[real])

cache = ml.KVCache()
ml.generate(model, tokens, mask, max_new_tokens=5, cache=cache)

before, question = cache.lengths, ml.pad_batch([[11], [12, 13]])
ml.generate(model, *question, max_new_tokens=5, top_k=20, cache=cache)
cache.truncate(before)  # Take that turn back, and try it again.
ml.generate(model, *question, max_new_tokens=5, top_k=20, cache=cache)

translator, start = Seq2Seq(100, 32, num_heads=4, num_layers=2), torch.ones(2, 1, dtype=torch.long)
ml.generate(translator, start, context=tokens, context_mask=mask, max_new_tokens=5, num_beams=4)
