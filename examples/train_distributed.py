"""Train a GPT to count, on several CPU processes with batches of different lengths.

Run: torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_distributed.py
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

from maskedlayers import lengths_to_mask, token_positions
from maskedlayers.functional import next_token_loss
from maskedlayers.models import GPT


def counting(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    mask = lengths_to_mask(torch.randint(0, 20, (rows,)))
    return (torch.randint(50, (rows, 1)) + torch.arange(mask.shape[1])) % 50, mask


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()
if not dist.is_torchelastic_launched():
    parser.error("start this with torchrun; --help shows how")

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # Each rank has its own data; DDP gives all the same weights.
model = DistributedDataParallel(GPT(50, 32, num_heads=2, num_layers=2))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for _ in trange(args.steps, desc="training", disable=dist.get_rank() > 0):
    tokens, mask = counting(16)
    # DDP averages over ranks. Divide by the targets of all ranks, so that every token counts alike.
    targets = (token_positions(mask) > 0).sum()
    dist.all_reduce(targets)
    loss = next_token_loss(model(tokens, mask), tokens, mask, reduction="sum")
    optimizer.zero_grad()
    (loss * dist.get_world_size() / targets.clamp(min=1)).backward()
    optimizer.step()

if dist.get_rank() == 0:
    tokens, mask = counting(200)
    print(f"loss on new rows: {next_token_loss(model.module(tokens, mask), tokens, mask):.3f}")
dist.barrier()
dist.destroy_process_group()
