"""Two gloo processes over loopback, against one process on the joined batch."""

import copy
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import maskedlayers as ml
from maskedlayers.core import modes
from maskedlayers.functional import next_token_loss
from tests.cases import CASES, close, masks

# The first rank has the first two rows, and cuts its batch to a width of 3.
JOINED = [masks("11100", "10100", "11111", "01111"), masks("00000", "00000", "11111", "00110")]


def share(tensor, rank):
    return tensor[2:] if rank else tensor[:2, :3]


def every_layer_under_ddp(rank):
    for modes.READS_THE_CPU in (True, False):
        for name, case in CASES.items():
            layer = case.build()
            if not list(layer.parameters()):
                continue
            single, parallel = copy.deepcopy(layer), DistributedDataParallel(layer)
            for mask in JOINED:
                x = case.input(mask)
                # Two passes before one backward: the second one broadcasts the buffers again.
                outs = [parallel(share(x, rank), share(mask, rank)) for _ in range(2)]
                sum(out.sin().sum() for out in outs).backward()
                single(x, mask).sin().sum().backward()
                for ours, expected in zip(layer.parameters(), single.parameters(), strict=True):
                    assert ours.grad.isfinite().all(), name
                    if not case.mixes_rows_in_training:
                        close(ours.grad, expected.grad)


def gpt_weighted_by_tokens(rank, shard):
    single = CASES["gpt"].build()
    model = copy.deepcopy(single)
    if shard:
        mesh = init_device_mesh("cpu", (2,))
        for part in (*model.layers[2:-1], model):
            fully_shard(part, mesh=mesh)
    parallel = model if shard else DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (single, model)]
    for joined in JOINED * 2:
        everything = CASES["gpt"].input(joined)
        next_token_loss(single(everything, joined), everything, joined).backward()
        tokens, mask = share(everything, rank), share(joined, rank)
        targets = (ml.token_positions(mask) > 0).sum()
        dist.all_reduce(targets)
        loss = next_token_loss(parallel(tokens, mask), tokens, mask, reduction="sum")
        (loss * dist.get_world_size() / targets.clamp(min=1)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    trained = [p.full_tensor() if shard else p for p in model.parameters()]
    close(trained, list(single.parameters()))


def worker(rank, store, job, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    job(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("job", "arguments"),
    [
        (every_layer_under_ddp, ()),
        (gpt_weighted_by_tokens, (False,)),
        pytest.param(
            gpt_weighted_by_tokens,
            (True,),
            marks=pytest.mark.skipif(torch.__version__ < (2, 7), reason="FSDP2 needs a GPU there"),
        ),
    ],
    ids=["ddp, every layer", "ddp, gpt", "fsdp2, gpt"],
)
def test_two_ranks_equal_one_process(job, arguments, tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store", job, arguments), nprocs=2)
