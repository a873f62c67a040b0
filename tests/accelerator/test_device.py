"""The simulated device refuses and counts what CUDA would."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.accelerator.device import capturing, counting, without_float64
from tests.cases import close, results

# What is done with a (2, 3) tensor of the device, and its uploads and waits.
WORK = {
    "arithmetic": (lambda x: x * 2 + torch.tensor(1.0), 0, 0),
    "item": (lambda x: x.sum().item(), 0, 1),
    "tolist": (lambda x: x.tolist(), 0, 1),
    "nonzero": (lambda x: x.nonzero(), 0, 1),
    "bool index": (lambda x: x[x > 0], 0, 1),
    "list index": (lambda x: x[[1, 0]], 1, 1),
    "CPU index": (lambda x: x[torch.tensor([1, 0])], 1, 1),
    "new_tensor": (lambda x: x.new_tensor([1, 2]), 1, 1),
    "blocking upload": (lambda x: torch.ones(2).to(x.device), 1, 1),
    "non-blocking upload": (lambda x: torch.ones(2).to(x.device, non_blocking=True), 1, 0),
}


@pytest.mark.parametrize(("work", "uploads", "waits"), WORK.values(), ids=WORK)
def test_uploads_and_waits_are_counted_and_a_capture_refuses_them(
    work, uploads, waits, accelerator
):
    x = torch.ones(2, 3, device=accelerator)
    with counting() as counts:
        work(x)
    assert (counts.uploads, counts.waits) == (uploads, waits)
    with capturing():
        if uploads or waits:
            with pytest.raises(RuntimeError, match="a capture does not allow"):
                work(x)
        else:
            work(x)


def test_the_device_module_says_when_it_is_capturing(accelerator):
    ask = torch.get_device_module(torch.device(accelerator)).is_current_stream_capturing
    with capturing():
        assert ask() is True
    assert ask() is False


def test_views_are_free_and_share_their_memory(accelerator):
    x = torch.zeros(2, 3, device=accelerator)
    with counting() as counts:
        x.view(6)[2:].unsqueeze(0).add_(1)
    assert (type(x), counts.launches, x.tolist()) == (torch.Tensor, 1, [[0, 0, 1], [1, 1, 1]])


@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.matmul,
        lambda here, host: torch.cat([here, host]),
        lambda here, host: host[here.long()],
        lambda here, host: here.index_select(0, host.long()),
        lambda here, host: host.sum().add_(here.sum()),
    ],
)
def test_cpu_tensors_are_refused(mix, accelerator):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, device=accelerator), torch.ones(2))


def test_float64_can_be_forbidden(accelerator):
    x = torch.ones(2, device=accelerator)
    with without_float64(), pytest.raises(TypeError, match="float64"):
        x.double()
    assert x.double().dtype == torch.float64


def test_attention_calls_are_recorded(accelerator):
    q, k = torch.ones(1, 4, 3, 8, device=accelerator), torch.ones(1, 2, 5, 8, device=accelerator)
    with counting() as counts:
        F.scaled_dot_product_attention(q, q, q)
        F.scaled_dot_product_attention(q, k, k, q.new_zeros(5, 3).T, enable_gqa=True)
    assert [call[:5] for call in counts.sdpa] == [
        (q.shape, q.shape, None, None, False),
        (q.shape, k.shape, (3, 5), 3, True),
    ]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_torchs_rnns_compute_what_they_do_on_the_cpu(kind, accelerator):
    rnn, x = kind(4, 3), torch.randn(5, 2, 4)
    moved = copy.deepcopy(rnn).to(accelerator)
    found = results(lambda x: moved(x)[0], moved, x.to(accelerator))
    close(found, results(lambda x: rnn(x)[0], rnn, x))


def test_autocast_lowers_products_and_nothing_else(accelerator):
    x = torch.ones(2, 2, device=accelerator)
    with torch.autocast(accelerator, torch.bfloat16):
        assert (F.linear(x, x).dtype, (x + x).dtype) == (torch.bfloat16, torch.float32)
