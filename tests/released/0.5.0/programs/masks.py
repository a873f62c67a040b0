import torch
import maskedlayers as ml

tokens, mask = ml.pad_batch([[4, 5, 6], [7]])
assert torch.equal(mask, ml.lengths_to_mask([3, 1]))
