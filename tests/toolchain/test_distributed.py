"""Two gloo processes over loopback, against one process on the joined batch."""

import copy
import operator
import os
import sys
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import maskedlayers as ml
from maskedlayers.functional import next_token_loss
from tests.cases import CASES, close, masks
from tests.conftest import force, force_faster_products
from tests.skipping.models import batch, rows_seen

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
        sharded([*model.layers[2:-1], model])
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
        sharded([*model.layers[2:-1], model])
    parallel = model if shard else DistributedDataParallel(model)
    shares = [[[1, 2, 3], [4, 5], [6]], [[7, 8, 9, 1, 2, 3], [4]]]
    for own, run in ((shares[rank], parallel), *((each, single) for each in shares)):
        tokens, layout = ml.pack_batch(own, 6)
        run(tokens, layout, target_mask=tokens > 2).backward()
    close(gradients(model), [p.grad / 2 for p in single.parameters()])


def synchronised_batch_norm(rank):
    for mask in JOINED:
        single, ours = ml.MaskedBatchNorm(4), ml.MaskedBatchNorm(4, sync=True)
        x = torch.randn(4, 5, 4, requires_grad=True)
        expected, found = single(x, mask), ours(share(x, rank), share(mask, rank))
        slopes = [share(torch.autograd.grad(y.sin().sum(), x)[0], rank) for y in (found, expected)]
        close(
            (found, ours.state_dict(), slopes[0]),
            (share(expected, rank), single.state_dict(), slopes[1]),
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


def sharded(parts):
    mesh = init_device_mesh("cpu", (2,))
    return [fully_shard(part, mesh=mesh) for part in parts][-1]


def gradients(model):
    return [p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for p in model.parameters()]


def logits_edited_in_place(rank):
    single = CASES["gpt"].build()
    model = sharded([copy.deepcopy(single)])
    for mask in (JOINED[0], None):
        tokens = CASES["gpt"].input(JOINED[0])
        for each in (model, single):
            each(tokens, mask).div_(0.7).sin().sum().backward()
        close(gradients(model), gradients(single))


def checkpointed_blocks_store_only_real_tokens(rank):
    stack, sizes = ml.MaskedSequential(checkpoint_wrapper(ml.EncoderBlock(8, 2))), []
    x, mask = torch.randn(4, 50, 8, requires_grad=True), ml.lengths_to_mask([5, 3, 1, 9], 50)
    with saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
        sharded([stack[0], stack])(x, mask).sum().backward()
    assert max(sizes) == 18 * 8


def parts_that_are_called_for_each_length(rank):
    x, mask = torch.randn(4, 5, 8), JOINED[0]
    attention = ml.SelfAttention(8, 2, score_bias=sharded([ml.RelativePositionBias(2)]))
    for layer in (ml.Sequencewise(sharded([nn.Linear(8, 8)])), attention):
        with pytest.raises(TypeError, match=r"they would hang\. Shard the"):
            layer(x, mask)
    masks_of_ranks = [JOINED[0], JOINED[0] & False]  # Two buckets, and none.
    for name, inside in (("sequencewise", False), ("causal_module", True)):
        single = CASES[name].build()
        model = copy.deepcopy(single)
        sharded([model.module.conv, model] if inside else [model])
        model(x, masks_of_ranks[rank]).sin().sum().backward()
        (single(x, masks_of_ranks[0]).sin().sum() / 2).backward()
        close(gradients(model), gradients(single))


def learned_biases_on_split_heads(rank):
    x, bias = torch.randn(2, 5, 8), torch.randn(2, 5, 5, requires_grad=True)
    plan = {f"{name}_proj": ColwiseParallel() for name in "qkv"} | {"out_proj": RowwiseParallel()}
    for score_bias, pair_bias in ((ml.RelativePositionBias(1), None), (None, bias)):
        single = ml.SelfAttention(8, 2, score_bias=score_bias)
        layer = parallelize_module(copy.deepcopy(single), init_device_mesh("cpu", (2,)), plan)
        with pytest.raises(TypeError, match="only its own heads' share"):
            layer(x, pair_bias=pair_bias)
        with torch.no_grad():
            close(layer(x, pair_bias=pair_bias), single(x, pair_bias=pair_bias))


def loss_parallel_through_the_head(rank):
    single, x, mask = nn.Linear(8, 12), torch.randn(4, 5, 8), JOINED[0]
    style, tokens = ColwiseParallel(use_local_output=False), torch.randint(12, mask.shape)
    head = parallelize_module(copy.deepcopy(single), init_device_mesh("cpu", (2,)), style)
    with loss_parallel():
        next_token_loss(x, tokens, mask, head=head).backward()
    next_token_loss(single(x), tokens, mask).backward()
    close(gradients(head), gradients(single))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))


def with_fsdp(model):
    first, second = model.model.layers
    return sharded([first, second.mlp, model.lm_head, model])


def split(model):
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan["model.layers.*.self_attn.o_proj"] = RowwiseParallel()
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def skips_and_is_exact(model):
    single, given = llama(), batch()
    with warnings.catch_warnings(), rows_seen(model) as seen:
        warnings.filterwarnings("error", "skip_padding")
        model(**given).loss.backward()
    single(**given).loss.backward()
    close(gradients(model), gradients(single))
    assert max(seen) < 0.6 * given["input_ids"].numel()


def skip_padding_before_and_after(rank):
    for parallel in (with_fsdp, split):
        skips_and_is_exact(parallel(ml.skip_padding(llama())))
        model = parallel(llama())
        weights = list(model.parameters())
        assert all(map(operator.is_, ml.skip_padding(model).parameters(), weights))
        skips_and_is_exact(model)


def skip_padding_with_a_tp_plan(rank, folder):
    if rank == 0:
        llama().save_pretrained(folder)
    dist.barrier()
    options = {"tp_plan": "auto"}
    if hasattr(transformers, "DistributedConfig"):
        options = {"distributed_config": transformers.DistributedConfig(tp_size=2)}
    skips_and_is_exact(ml.skip_padding(LlamaForCausalLM.from_pretrained(folder, **options)))


def skip_padding_warns_of_split_time(rank):
    model, given = ml.skip_padding(llama()), batch()
    mesh, part = init_device_mesh("cpu", (2,)), model.model.layers[0].mlp.down_proj
    along_time = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
    for style in (along_time, ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())):
        parallelize_module(part, mesh, style)
    with pytest.warns(match=r"down_proj' \(Linear\) splits the batch or time among the ranks"):
        close(model(**given).loss, llama()(**given).loss)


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
    if shard:
        jobs += [logits_edited_in_place, checkpointed_blocks_store_only_real_tokens]
        jobs += [parts_that_are_called_for_each_length, loss_parallel_through_the_head]
        jobs += [skip_padding_before_and_after, skip_padding_warns_of_split_time]
        jobs += [learned_biases_on_split_heads]
        jobs += [partial(skip_padding_with_a_tp_plan, folder=tmp_path / "llama")]
    else:
        jobs += [synchronised_batch_norm, batch_norm_in_groups, every_layer_under_ddp]
    torch.multiprocessing.spawn(worker, (tmp_path / "store", jobs), nprocs=2)
