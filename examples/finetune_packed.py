"""Fine-tune distilgpt2 on questions and answers packed several to a row, scoring only answers."""

import argparse
import random

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from maskedlayers import pack_batch
from maskedlayers.convert import from_transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 or Llama")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
random.seed(0)
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.model)
source = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = from_transformers(source).to(args.device)
Pair = tuple[list[int], list[int]]


def loss(pairs: list[Pair]) -> torch.Tensor:
    tokens, layout = pack_batch([question + answer for question, answer in pairs], 128)
    is_answer, _ = pack_batch([[0] * len(q) + [1] * len(a) for q, a in pairs], 128)
    tokens, layout, is_answer = (each.to(args.device) for each in (tokens, layout, is_answer == 1))
    return model(tokens, layout, target_mask=is_answer)


def toy_pair() -> Pair:
    words = random.sample(["red", "green", "blue", "black", "white", "pink"], random.randint(2, 5))
    question, answer = f"Q: Which is last: {', '.join(words)}?\nA:", f" It is {words[-1]}."
    answer_ids = tokenizer.encode(answer, add_special_tokens=False)
    return tokenizer.encode(question), [*answer_ids, tokenizer.eos_token_id]


@torch.no_grad()
def report(when: str, pairs: list[Pair]) -> None:
    model.eval()
    alone = sum(loss([pair]) * len(pair[1]) for pair in pairs) / sum(len(a) for _, a in pairs)
    print(f"{when}: packed loss {loss(pairs):.4f}, each pair alone {alone:.4f}")


held_out = [toy_pair() for _ in range(16)]
report("before", held_out)
optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
for _ in trange(args.steps, desc="training"):
    optimizer.zero_grad()
    loss([toy_pair() for _ in range(12)]).backward()
    optimizer.step()
report("after", held_out)
