import torch
from transformers import LlamaConfig, LlamaForCausalLM

import maskedlayers as ml

model = LlamaForCausalLM(LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=64))
tokens, mask = ml.pad_batch([[5, 6, 7, 8, 9, 10], [11]])
batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, -100)}
before = model(**batch).loss
ml.skip_padding(model)
assert torch.allclose(model(**batch).loss, before)
