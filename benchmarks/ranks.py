"""Two processes that train with DDP, with torch's sampler and with ours."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import maskedlayers as ml
from benchmarks.harness import MIN_ROUNDS
from maskedlayers.models import GPT

ROWS, TIME, STEPS = 8, 512, 10  # The rows are those of one rank, and the steps those of one round.


def skewed_lengths(count: int, longest: int) -> Tensor:
    """Log-normal, with a median of a fifth of the `longest`."""
    return (longest / 5 * (0.8 * torch.randn(count)).exp()).ceil().clamp(2, longest).long()


def samplers(lengths: Tensor, rows: int, ranks: int, rank: int) -> dict[str, DistributedSampler]:
    place = {"num_replicas": ranks, "rank": rank}
    return {
        "DistributedSampler": DistributedSampler(lengths, **place),
        "BalancedSampler": ml.BalancedSampler(lengths, rows, **place),
    }


def fullest_tokens(lengths: Tensor, rows: int, ranks: int) -> list[int]:
    """For each sampler, the tokens of each step's fullest rank, added up."""
    each_rank = [samplers(lengths, rows, ranks, rank).values() for rank in range(ranks)]
    orders = torch.tensor([[list(sampler) for sampler in own] for own in each_rank])
    return lengths[orders].unflatten(2, (-1, rows)).sum(3).amax(0).sum(1).tolist()


def train(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    torch.manual_seed(0)
    model = DistributedDataParallel(GPT(1000, 256, num_heads=4, num_layers=4))
    optimizer, ratios = torch.optim.AdamW(model.parameters()), []

    def seconds(sampler: DistributedSampler) -> float:
        dist.barrier()
        start = time.perf_counter()
        for tokens, mask in DataLoader(texts, ROWS, sampler=sampler, collate_fn=ml.pad_batch):
            optimizer.zero_grad()
            model(tokens, mask, target_mask=mask).backward()
            optimizer.step()
        return time.perf_counter() - start

    for _ in range(1 + MIN_ROUNDS):  # The first round warms up.
        lengths = skewed_lengths(2 * ROWS * STEPS, TIME)
        texts = [torch.randint(1000, (length,)) for length in lengths]
        torchs, ours = map(seconds, samplers(lengths, ROWS, 2, rank).values())
        drawn, dealt = fullest_tokens(lengths, ROWS, 2)
        ratios.append((torchs / ours, drawn / dealt))
    if rank == 0:
        timed, predicted = torch.tensor(ratios[1:]).median(0).values
        print(f"\nA GPT of 4 layers and dim 256 on 2 ranks of {ROWS} rows ({MIN_ROUNDS} rounds)")
        print(f"  BalancedSampler's speed-up: {timed:.2f}x; tokens alone predict {predicted:.2f}x")
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (os.path.join(folder, "store"),), nprocs=2)
    print("\nSimulated: the mean rank's share of the fullest rank's tokens, as drawn and as dealt")
    for rows, longest in ((32, 512), (8, 2048), (4, 4096)):
        for ranks in (8, 64, 512):
            lengths = skewed_lengths(rows * ranks * max(512 // ranks, 2), longest)
            shares = (lengths.sum() / ranks / each for each in fullest_tokens(lengths, rows, ranks))
            print(f"  {ranks:3} ranks of {rows:2} rows:", *(f"{each:5.0%}" for each in shares))
