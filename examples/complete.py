"""Continue prompts of different lengths in one batch, with distilgpt2."""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from maskedlayers import generate, pad_batch
from maskedlayers.convert import from_transformers

FIRST_LINES = ["Shall I compare thee to a summer's day?", "Tyger Tyger,", "I wandered lonely as a"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="*", default=FIRST_LINES)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 or Llama")
parser.add_argument("--max-new-tokens", type=int, default=30)
parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
sys.stdout.reconfigure(encoding="utf-8")  # The text may be in any script.
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.model)
source = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = from_transformers(source).to(args.device)

tokens, mask = pad_batch(tokenizer(args.prompts).input_ids)  # Either side will do.
try:
    new_tokens, new_mask = generate(
        model,
        tokens.to(args.device),
        mask.to(args.device),
        max_new_tokens=args.max_new_tokens,
        eos_token_id=tokenizer.eos_token_id,
        temperature=args.temperature,
        top_k=40,
    )
except ValueError as error:
    parser.error(str(error))
for prompt, row, real in zip(args.prompts, new_tokens, new_mask, strict=True):
    print(f"{prompt}{tokenizer.decode(row[real], skip_special_tokens=True)}\n---")
