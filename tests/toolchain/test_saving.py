"""Building, copying, saving, serving and inspecting."""

import copy
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchinfo
import transformers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import maskedlayers as ml
from tests.cases import CASES, MASKS, close, each_case

HOLES = MASKS["holes"]


def test_state_dict_keys_and_shapes_are_pinned():
    """Users' checkpoints depend on these. Add entries; change one only with a migration."""
    pinned = json.loads(Path(__file__).with_name("state_dicts.json").read_text())
    states = {name: case.make().state_dict() for name, case in CASES.items()}
    assert {n: {k: str(list(v.shape)) for k, v in s.items()} for n, s in states.items()} == pinned


@each_case()
@pytest.mark.parametrize("assign", [False, True], ids=["to_empty", "assign"])
def test_a_layer_built_on_the_meta_device_loads(case, assign, path):
    layer, x = case.build().eval(), case.input(HOLES)
    with torch.device("meta"):
        empty = case.make().eval()
    if case.compiles:
        assert empty(x.to("meta"), HOLES.long().to("meta")).shape == layer(x, HOLES).shape
    if not assign:
        empty.to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict(), assign=assign)
    close(dict(empty.named_buffers()), dict(layer.named_buffers()), 0)
    close(empty(x, HOLES), layer(x, HOLES), 0)


@each_case()
def test_copies_and_files_give_the_same_results(case):
    layer, x, file = case.build().eval(), case.input(HOLES), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    loaded = case.make().eval()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    twins = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded
    for twin in (*twins, torch.load(file, weights_only=False)):
        close(twin(x, HOLES), layer(x, HOLES), 0)


@each_case(lambda case: list(case.make().parameters()))
@pytest.mark.parametrize("ema", [False, True], ids=["swa", "ema with buffers"])
def test_an_averaged_model_is_the_model_with_the_mean_weights(case, ema):
    first, second, mean = (case.build().eval() for _ in range(3))
    options = {"multi_avg_fn": get_ema_multi_avg_fn(0.5), "use_buffers": True} if ema else {}
    averaged, x = AveragedModel(first, **options), case.input(HOLES)
    for layer in (first, second):
        averaged.update_parameters(layer)
    names = first.state_dict() if ema else dict(first.named_parameters())
    old, new = first.state_dict(), second.state_dict()
    mean.load_state_dict(new | {name: (old[name] + new[name]) / 2 for name in names})
    close(averaged(x, HOLES), mean(x, HOLES))
    assert not torch.allclose(averaged(x, HOLES), second(x, HOLES), atol=1e-3)


@each_case()
def test_one_layer_serves_several_threads(case, path):
    layer = case.build().eval()
    batches = [(case.input(mask), mask) for mask in MASKS.values()] * 4
    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(lambda batch: layer(*batch), batches))
    close(served, [layer(*batch) for batch in batches], 1e-6)


def test_one_model_generates_in_several_threads():
    model, prompts = CASES["gpt"].build().eval(), [torch.randint(11, (2, n)) for n in range(1, 9)]

    def generate(prompt):
        return ml.generate(model, prompt, max_new_tokens=8)

    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(generate, prompts)), list(map(generate, prompts)), 0)


@each_case()
def test_torchinfo_shows_padded_shapes_and_the_true_count(case, path):
    layer, x = case.build(), case.input(HOLES)
    for given in (
        {"input_data": (x, HOLES)},
        {"input_size": [x.shape, HOLES.shape], "dtypes": [x.dtype, torch.bool]},
        {"input_size": [x.shape, HOLES.shape], "dtypes": [x.dtype, torch.long]},
        {"input_size": x.shape, "dtypes": [x.dtype] if case.ids else None},
    ):
        summary = torchinfo.summary(layer, **given, device="cpu", depth=9, verbose=0)
        assert summary.total_params == sum(p.numel() for p in layer.parameters())
        for row in summary.summary_list:
            if isinstance(row.module, ml.MaskedLayer):
                assert row.output_size[0] == 5
                assert len(row.output_size) == (2 if row.module.ends_time else 3)


def test_a_gpt_inside_a_transformers_model_survives_from_pretrained(tmp_path, path):
    class Wrapper(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.gpt = CASES["gpt"].make()
            self.post_init()

    model, tokens = Wrapper(transformers.PretrainedConfig()), CASES["gpt"].input(HOLES)
    model.save_pretrained(tmp_path)
    loaded, cache = Wrapper.from_pretrained(tmp_path).gpt, ml.KVCache()
    close(loaded(tokens, HOLES), model.gpt(tokens, HOLES), 0)
    close(
        torch.cat([loaded(chunk, cache=cache) for chunk in tokens.split(4, 1)], 1),
        model.gpt(tokens),
    )
