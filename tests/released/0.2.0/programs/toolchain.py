import torch
from torchinfo import summary

from maskedlayers.models import GPT

model = GPT(100, 32, num_heads=4, num_layers=2)
summary(model, input_size=(2, 16), dtypes=[torch.long])
summary(model, input_size=[(2, 16), (2, 16)], dtypes=[torch.long, torch.bool])

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
    model(torch.zeros(2, 16, dtype=torch.long))
print(counter.get_total_flops())
