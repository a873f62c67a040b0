import torch
from torchinfo import summary
from maskedlayers import Layout, pad_batch
from maskedlayers.models import GPT, SequenceEncoder

tokens, mask = pad_batch([[1, 2, 3, 4, 5, 6, 7, 8], [1, 2]])
encoder = SequenceEncoder(100, 32, num_heads=4, num_layers=1)
summary(encoder, input_data=tokens, mask=Layout(mask), depth=2)

gpt = GPT(100, 32, num_heads=4, num_layers=2)
summary(gpt, input_size=[(2, 8), (2, 8)], dtypes=[torch.long, torch.bool], device="cpu", depth=1)

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
    gpt(tokens, mask)
print(counter.get_total_flops())  # Less than without the mask, as the padding is skipped.
