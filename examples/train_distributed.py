"""Train a GPT to count, on several CPU processes with batches of different lengths.

Run: torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_distributed.py
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from tqdm import trange

from maskedlayers import BalancedSampler, pad_batch, token_positions
from maskedlayers.models import GPT

BATCH_SIZE = 16  # For each rank


def counting(rows: int) -> list[torch.Tensor]:
    firsts, lengths = torch.randint(50, (rows,)), torch.randint(1, 20, (rows,))
    return [(first + torch.arange(n)) % 50 for first, n in zip(firsts, lengths, strict=True)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=4)
args = parser.parse_args()
if not dist.is_torchelastic_launched():
    parser.error("start this with torchrun; --help shows how")

dist.init_process_group("gloo")
torch.manual_seed(0)  # Every rank has the same dataset, and the sampler gives each its share.
texts = counting(1600)
sampler = BalancedSampler([len(text) for text in texts], BATCH_SIZE)
loader = DataLoader(texts, BATCH_SIZE, sampler=sampler, collate_fn=pad_batch)
model = DistributedDataParallel(GPT(50, 32, num_heads=2, num_layers=2))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for epoch in trange(args.epochs, desc="epochs", disable=dist.get_rank() > 0):
    sampler.set_epoch(epoch)
    for tokens, mask in loader:
        # DDP averages over ranks. Divide by the targets of all ranks, so that each counts alike.
        targets = (token_positions(mask) > 0).sum()
        dist.all_reduce(targets)
        loss = model(tokens, mask, target_mask=mask, reduction="sum")
        optimizer.zero_grad()
        (loss * dist.get_world_size() / targets.clamp(min=1)).backward()
        optimizer.step()

if dist.get_rank() == 0:
    tokens, mask = pad_batch(counting(200))
    print(f"loss on new rows: {model.module(tokens, mask, target_mask=mask):.3f}")
dist.barrier()
dist.destroy_process_group()
