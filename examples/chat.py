"""Chat with SmolLM2 in the terminal. The cache carries the dialogue from turn to turn."""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from maskedlayers import KVCache, stream
from maskedlayers.convert import from_transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat Llama")
parser.add_argument("--max-new-tokens", type=int, default=256)
parser.add_argument("--temperature", type=float, default=0.3, help="0 is greedy")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
sys.stdout.reconfigure(encoding="utf-8")  # The reply may be in any script.
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.model)
source = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = from_transformers(source).to(args.device)
cache, messages, cached_text = KVCache(), [], ""

while True:
    try:
        messages.append({"role": "user", "content": input("you> ")})
    except (EOFError, KeyboardInterrupt):
        break

    # The model reads only the part of the dialogue that the cache does not hold yet.
    dialogue = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    if not dialogue.startswith(cached_text):
        cache, cached_text = KVCache(), ""  # Some templates rewrite earlier turns.
    prompt = tokenizer.encode(dialogue[len(cached_text) :], add_special_tokens=False)
    room = model.max_length - int(cache.lengths.sum()) - len(prompt)
    if room < 1:
        print(f"[The context of {model.max_length} tokens is full. Start a new chat.]")
        break

    reply, shown = [], ""
    print("bot> ", end="", flush=True)
    for token, _ in stream(
        model,
        torch.tensor([prompt], device=args.device),
        max_new_tokens=min(args.max_new_tokens, room),
        eos_token_id=tokenizer.eos_token_id,
        temperature=args.temperature,
        cache=cache,
    ):
        reply.append(token.item())
        # A character that spans several tokens decodes as U+FFFD until its last one has come.
        text = tokenizer.decode(reply, skip_special_tokens=True).rstrip("\ufffd")
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()
    if len(reply) == room:
        print(f"[The context of {model.max_length} tokens is full. Start a new chat.]")
        break
    messages.append({"role": "assistant", "content": shown})
    cached_text = dialogue + tokenizer.decode(reply)
