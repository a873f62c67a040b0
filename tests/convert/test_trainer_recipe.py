"""The recipe for transformers' Trainer in docs/weights.md."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import Trainer, TrainingArguments

from maskedlayers.models import GPT
from tests.cases import close

PAGE = (Path(__file__).parents[2] / "docs" / "weights.md").read_text("utf-8")


@pytest.mark.skipif(
    transformers.__version__.startswith("5.4."),
    reason="that Trainer divides the accumulated gradients of every model once too often",
)
def test_accumulated_batches_take_the_step_of_one_batch(tmp_path):
    recipe = {}
    exec(re.search(r"```python\n(from transformers import Trainer.*?)```", PAGE, re.S)[1], recipe)
    rows = [[1, 2, 3, 4, 5, 6, 7], [3, 0], [5, 0, 0], [9, 8]]
    model = GPT(10, 8, num_heads=2, num_layers=1)
    expected = copy.deepcopy(model)
    losses = [
        F.cross_entropy(expected(row[None])[0, :-1], row[1:], reduction="none")
        for row in map(torch.tensor, rows)
    ]
    torch.cat(losses).mean().backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()

    steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1}
    update = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    arguments = TrainingArguments(tmp_path, use_cpu=True, **steps, **update)
    dataset = [{"input_ids": row} for row in rows]
    trainer = Trainer(recipe["ForTrainer"](model), arguments, recipe["collate"], dataset)
    close(trainer.evaluate(dataset)["eval_loss"], torch.cat(losses).mean().item(), 1e-5)
    trainer.train()
    close(model.state_dict(), expected.state_dict(), 1e-5)
    assert (tmp_path / "checkpoint-1" / "model.safetensors").exists()
