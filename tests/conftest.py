import gc
import re
from contextlib import nullcontext

import pytest
import torch

from maskedlayers.core import faster
from maskedlayers.core.attention import buckets, flash
from maskedlayers.core.batch import layout, ragged, reading, reductions
from maskedlayers.core.runtime import modes
from maskedlayers.skipping import plan
from tests.accelerator import device as simulated
from tests.accelerator.flash import standing_in

torch.set_num_threads(1)  # The tensors are tiny, and the tests run in parallel.
gc.set_threshold(100_000)  # By default, collecting takes a sixth of the time of tracing.
collect_ignore_glob = ["released/[0-9]*/*"]  # Programs, which test_released.py runs.
PATHS = ["small", "large", "static", "bounded"]


def force(path, patch):
    """Run tiny inputs as they are, as large ones run, as under capture, or with `max_tokens`."""
    if path == "large":
        for costs in ("CPU_COSTS", "ACCELERATOR_COSTS", "HALF_COSTS", "CUDNN_COSTS"):
            patch.setattr(buckets, costs, buckets.Costs(0, 32))
        patch.setattr(reductions, "_LONG", 0)
        patch.setattr(ragged, "_LONG", 0)
        patch.setattr(ragged, "_MAX_BAG", 2)
        patch.setattr(reading, "_LARGE", 0)
    elif path == "static":
        patch.setattr(modes, "COMPILES_UNKNOWN_SIZES", False)
        for module in (torch.cpu, getattr(torch, simulated.NAME, torch.cuda)):
            patch.setattr(module, "is_current_stream_capturing", lambda: True, raising=False)
    elif path == "bounded":
        patch.setattr(reading, "_LARGE", 0)
        patch.setattr(reading, "from_mask", _with_two_spare_tokens)


def _with_two_spare_tokens(mask, skip):
    if not (skip and modes.is_readable(mask)):
        return layout.from_mask(mask, skip)
    return layout.Layout(mask, max_tokens=int(mask.sum()) + 2)


def force_faster_products(patch):
    """Multiply tiny inputs as large ones are on AMD. The list gets each such product's weight."""
    taken = []

    def noting(form):
        return lambda x, weight, *bias: taken.append(weight) or form(x, weight, *bias)

    sizes = {"_FEW_TOKENS": 2, "_SLICE": 3, "_LARGE_WEIGHT": 1, "_LARGE_PRODUCT": 1}
    sizes |= {"_LARGE_GELU": 1, "_LARGE_DROPOUT": 1, "_AMD": True}
    forms = {name: noting(getattr(faster, name)) for name in ("_by_convolution", "_in_slices")}
    for name, value in {"_AMD_WITH_AVX512": True, **sizes, **forms}.items():
        patch.setattr(faster, name, value)
    return taken


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    force(request.param, monkeypatch)
    return request.param


@pytest.fixture
def packs_any_batch(monkeypatch):
    """On an accelerator, `skip_padding` would leave a tiny batch alone."""
    monkeypatch.setattr(plan, "is_worth_packing", lambda x: True)


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="run only the tests that take a device, on the simulated one of tests/accelerator",
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out the slow tests, and run the others only on the first path",
    )


def pytest_configure(config):
    if config.getoption("accelerator"):
        if not simulated.SUPPORTED:
            raise pytest.UsageError("this torch cannot add a device that is written in Python")
        simulated.install()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        real = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        devices = [simulated.NAME] if metafunc.config.getoption("accelerator") else real
        metafunc.parametrize("device", devices, indirect=True)


# What `--quick` leaves out, as parts of a test's id.
SLOW = re.compile(
    "tests/(toolchain|released|convert|accelerator|testing)/|compil|export|onnx"
    "|test_(examples|docs|interrupts|random_stacks|ranks)|leak_checks|few_numbers_of_tokens"
    "|skipping/test_(results|tools|alarm)|test_cost|test_streaming|test_flash"
)


def is_quick(item):
    options = item.callspec.params if hasattr(item, "callspec") else {}
    return options.get("path", PATHS[0]) == PATHS[0] and not SLOW.search(item.nodeid)


def is_telling_on_a_device(item):
    """On the simulated one, which is slow, the other kinds of batch would run the same lines."""
    options = item.callspec.params if hasattr(item, "callspec") else {}
    is_plainer = options.get("padding") in ("right", "left") or options.get("packing") == "full"
    return not (is_plainer and "path" in options)


def pytest_collection_modifyitems(config, items):
    """The simulated device has a process to itself, which accelerator/test_suite.py starts."""

    def belongs(item):
        fixtures = getattr(item, "fixturenames", ())
        if config.getoption("accelerator"):
            return "accelerator" in fixtures or (
                "device" in fixtures and is_telling_on_a_device(item)
            )
        return "accelerator" not in fixtures and (not config.getoption("quick") or is_quick(item))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture
def accelerator():
    return simulated.NAME


@pytest.fixture
def flash_calls(device, monkeypatch):
    """The offsets of each call of FlashAttention."""
    if device not in ("cpu", "cuda") or (
        device == "cuda" and not torch.cuda.is_bf16_supported(False)
    ):
        pytest.skip("this device has no FlashAttention")

    def spy(qkv, offsets, *args, **kwargs):
        seen.append(offsets)
        return real(qkv, offsets, *args, **kwargs)

    seen, real = [], flash.flash_attention
    monkeypatch.setattr(flash, "flash_attention", spy)
    with standing_in() if device == "cpu" else nullcontext():
        yield seen
