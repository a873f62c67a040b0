import torch
from transformers import LlamaConfig, LlamaForCausalLM

import maskedlayers as ml

model = LlamaForCausalLM(LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=64))
tokens, mask = ml.pad_batch([[5, 6, 7, 8, 9, 10, 11, 12], [13], [14, 15]])
batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, -100)}
before = model(**batch).loss
ml.skip_padding(model)
assert torch.allclose(model(**batch).loss, before)

from maskedlayers.testing import check_skipping


def embed():
    hidden = model.model(input_ids=tokens, attention_mask=mask).last_hidden_state
    return ml.functional.masked_mean(hidden, mask)


print(f"The layers computed {check_skipping(model, embed):.0%} of the slots.")
