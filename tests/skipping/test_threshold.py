"""Which batches are packed: by our estimate for the device, or by the user's `min_slots`."""

import copy
import pickle
import re
from bisect import bisect_left
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import maskedlayers as ml
from maskedlayers.core.runtime import devices
from maskedlayers.skipping import changing, plan
from maskedlayers.skipping.threshold import is_worth_packing
from maskedlayers.testing import check_skipping
from tests.cases import close
from tests.skipping.models import batch, pair, plain, rows_seen

# The compute capability and the multiprocessors.
GPUS = {
    "T4": (7, 5, 40),
    "A100": (8, 0, 108),
    "A10": (8, 6, 72),
    "RTX 3090": (8, 6, 82),
    "L4": (8, 9, 58),
    "RTX 4090": (8, 9, 128),
    "H100": (9, 0, 132),
    "B200": (10, 0, 148),
    "RTX 5090": (12, 0, 170),
    "MI300": (9, 4, 304),
}
DIMS = 384, 768, 2048  # Those in the manual's table.


def pretend(gpu, monkeypatch):
    major, minor, count = GPUS[gpu]
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=count)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", "7.0" if gpu == "MI300" else None)


@pytest.fixture
def first_slots(monkeypatch):
    """The fewest slots that are worth packing on a GPU."""

    def find(gpu, precision, dim=768):
        def packs(slots):
            return is_worth_packing(SimpleNamespace(shape=torch.Size([1, slots, dim]), **x))

        pretend(gpu, monkeypatch)
        matmul = SimpleNamespace(fp32_precision=precision)
        monkeypatch.setattr(torch.backends.cuda, "matmul", matmul)
        x = {"is_cpu": False, "is_cuda": True, "device": torch.device("cuda")}
        x["dtype"] = getattr(torch, precision, torch.float32)
        return bisect_left(range(10**6), True, key=packs)

    return find


@pytest.mark.parametrize(
    ("gpu", "half", "float32"),
    [
        ("T4", 0.25, 0.5),
        ("A100", 0.5, 0.5),
        ("L4", 0.25, 1),
        ("B200", 2, 1),
        ("RTX 5090", 0.25, 1),
        ("MI300", 0.5, 1),
    ],
)
def test_the_threshold_follows_the_kind_of_gpu(gpu, half, float32, first_slots):
    for precision, factor in (("float16", half), ("float32", float32)):
        expected = first_slots("H100", precision) * factor * GPUS[gpu][2] / 132
        assert first_slots(gpu, precision) == pytest.approx(expected, abs=3)


def test_tf32_lies_between_and_an_old_gpu_has_neither_that_nor_bfloat16(first_slots):
    precisions = "float32", "tf32", "bfloat16", "float16"
    float32, tf32, bfloat16, float16 = (first_slots("H100", each) for each in precisions)
    assert float32 < float16 / 2 < tf32 < float16 == bfloat16
    assert len({first_slots("T4", each) for each in precisions[:3]}) == 1


def test_autocast_decides_the_precision(first_slots, monkeypatch):
    expected = first_slots("T4", "float16")
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind: True)
    assert first_slots("T4", "float32") == expected


@pytest.mark.parametrize("gpu", ["T4", "L4", "A10", "RTX 3090"])
def test_bert_base_on_32_by_256_skips_on_ordinary_gpus(gpu, first_slots):
    assert first_slots(gpu, "float16") <= 32 * 256


def test_the_manual_gives_these_thresholds(first_slots):
    page = (Path(__file__).parents[2] / "docs/skip-padding.md").read_text("utf-8")
    rows = re.findall(r"^\| (T4|RTX 4090|A100|H100) \| (\d.*) \|$", page, re.MULTILINE)
    assert len(rows) == 4
    for gpu, cells in rows:
        found = [first_slots(gpu, kind, dim) for kind in ("float16", "float32") for dim in DIMS]
        shown = [int(cell.replace(",", "")) for cell in cells.split("|")]
        assert shown == pytest.approx(found, rel=0.05)


def test_only_nvidias_9_and_10_prefer_cudnn(monkeypatch):
    def prefers(gpu):
        pretend(gpu, monkeypatch)
        return devices.prefers_cudnn(torch.device("cuda"))

    assert [*filter(prefers, GPUS)] == ["H100", "B200"]
    assert not devices.prefers_cudnn(torch.device("mps"))


def skips(model, device="cpu"):
    with rows_seen(model) as seen:
        model(**{key: each.to(device) for key, each in batch().items()})
    return max(seen) < 160


def test_min_slots_replaces_the_estimate_until_the_next_call(device):
    model = plain("llama", "language").to(device)
    assert skips(ml.skip_padding(model, min_slots=160), device)
    assert not skips(ml.skip_padding(model, min_slots=161), device)
    assert skips(ml.skip_padding(model, min_slots=0), device)
    assert skips(ml.skip_padding(ml.skip_padding(model, min_slots=161)), device) == (
        device == "cpu"
    )


def test_min_slots_survives_a_copy_a_pickle_and_a_check():
    model, given = ml.skip_padding(plain("bert", "masked"), min_slots=161), batch()
    assert check_skipping(model, lambda: model(**given).loss) < 0.6
    assert not any(map(skips, (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))))
    assert "_min_slots" not in vars(ml.skip_padding(model, enabled=False).bert)


@pytest.mark.parametrize("bad", [-1, 2.0, True, "9", torch.inf])
def test_min_slots_must_be_a_whole_number_from_zero_up(bad):
    model = ml.skip_padding(plain("bert", "masked"), min_slots=161)
    with pytest.raises((TypeError, ValueError), match="min_slots must be"):
        ml.skip_padding(model, min_slots=bad)
    assert not skips(model)


@pytest.mark.parametrize("min_slots", [None, 0])
def test_a_changed_model_runs_on_the_meta_device(min_slots):
    model, twin = pair("llama", "language")
    ml.skip_padding(model, min_slots=min_slots)
    ids = batch()["input_ids"].to("meta")
    pairs = torch.ones(4, 1, 40, 40, dtype=torch.bool, device="meta")
    for mask in (None, pairs):
        shapes = [each.to("meta")(ids, mask).logits.shape for each in (model, twin)]
        assert shapes[0] == shapes[1]


def test_a_device_that_compiles_each_shape_is_refused_or_warned_of(monkeypatch):
    assert all(devices.compiles_each_shape(SimpleNamespace(type=kind)) for kind in ("xla", "tpu"))
    (model, twin), given = pair("llama", "language"), batch()
    for module in (changing, plan):
        monkeypatch.setattr(module, "compiles_each_shape", lambda device: True)
    with pytest.raises(ValueError, match="compile it anew for each number of real tokens"):
        ml.skip_padding(twin)
    with pytest.warns(match="compile it anew"):
        close(model(**given).logits, twin(**given).logits, 0)
