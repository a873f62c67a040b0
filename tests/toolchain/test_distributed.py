"""Two gloo processes over loopback, against one process on the joined batch."""

import copy
import os
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import maskedlayers as ml
from maskedlayers.functional import next_token_loss
from tests.cases import CASES, close, masks
from tests.conftest import force, force_faster_products

# The first rank has the first two rows, and cuts its batch to a width of 3.
JOINED = [masks("11100", "10100", "11111", "01111"), masks("00000", "00000", "11111", "00110")]


def share(tensor, rank):
    return tensor[2:] if rank else tensor[:2, :3]


def every_layer_under_ddp(rank):
    for path in ("small", "static"):
        force(path, pytest.MonkeyPatch())  # The process ends with this job.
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


def gpt_on_documents(rank, shard):
    single = CASES["gpt"].build()
    model = copy.deepcopy(single)
    apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, ml.DecoderBlock))
    if shard:
        mesh = init_device_mesh("cpu", (2,))
        for part in (*model.layers[2:-1], model):
            fully_shard(part, mesh=mesh)
    parallel = model if shard else DistributedDataParallel(model)
    shares = [[[1, 2, 3], [4, 5], [6]], [[7, 8, 9, 1, 2, 3], [4]]]
    for own, run in ((shares[rank], parallel), *((each, single) for each in shares)):
        tokens, layout = ml.pack_batch(own, 6)
        run(tokens, layout, target_mask=tokens > 2).backward()
    found = [p.grad.full_tensor() if shard else p.grad for p in model.parameters()]
    close(found, [p.grad / 2 for p in single.parameters()])


def synchronised_batch_norm(rank):
    for mask in JOINED:
        single, ours = ml.MaskedBatchNorm(4), ml.MaskedBatchNorm(4, sync=True)
        x = torch.randn(4, 5, 4, requires_grad=True)
        expected, found = single(x, mask), ours(share(x, rank), share(mask, rank))
        gradients = [
            share(torch.autograd.grad(y.sin().sum(), x)[0], rank) for y in (found, expected)
        ]
        close(
            (found, ours.state_dict(), gradients[0]),
            (share(expected, rank), single.state_dict(), gradients[1]),
        )


def batch_norm_in_groups(rank):
    alone, both = [dist.new_group([each]) for each in (0, 1)][rank], dist.new_group([0, 1])
    x = (torch.tensor([[[1.0], [3.0], [torch.nan]]]) + 10 * rank).requires_grad_()
    for group, mean in ((alone, 2 + 10 * rank), (both, 7)):
        norm = ml.MaskedBatchNorm(1, momentum=1.0, process_group=group)
        norm(x, masks("110"))
        assert norm.running_mean.item() == mean
    norms = ml.MaskedBatchNorm(1, eps=1, process_group=alone), ml.MaskedBatchNorm(1, eps=1)
    close(*(torch.autograd.grad(norm(x, masks("110")).exp().sum(), x) for norm in norms))
    with pytest.raises(TypeError, match="process_group="):
        ml.MaskedBatchNorm(1, sync=alone)


def gpt_with_the_faster_product(rank, shard):
    with pytest.MonkeyPatch.context() as patch:
        taken = force_faster_products(patch)
        gpt_on_documents(rank, shard)
    # Twelve linear layers, in two passes of the single model and two of the checkpointed one.
    assert len(taken) >= 4 * 12


def worker(rank, store, jobs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    for job in jobs:
        job(rank)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("shard", [False, True], ids=["ddp", "fsdp2"])
def test_two_ranks_equal_one_process(shard, tmp_path):
    if shard and torch.__version__ < (2, 7):
        pytest.skip("FSDP2 needs a GPU there")
    gpts = gpt_weighted_by_tokens, gpt_on_documents, gpt_with_the_faster_product
    jobs = [partial(job, shard=shard) for job in gpts]
    jobs += [] if shard else [synchronised_batch_norm, batch_norm_in_groups, every_layer_under_ddp]
    torch.multiprocessing.spawn(worker, (tmp_path / "store", jobs), nprocs=2)
