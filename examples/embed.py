"""Rank sentences by how close they are to a query, with MiniLM and a masked mean."""

import argparse

import torch
from transformers import AutoModel, AutoTokenizer

from maskedlayers import MaskedMeanPool, pad_batch
from maskedlayers.convert import from_transformers

SENTENCES = [
    "The train to the coast leaves at nine.",
    "Knead the dough, let it rise for an hour, and put it in a hot oven.",
    "Cats sleep a lot.",
    "A sourdough starter needs flour, water and patience.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query", nargs="?", default="How do I bake bread?")
parser.add_argument("sentences", nargs="*", default=SENTENCES)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
source = AutoModel.from_pretrained(args.model, dtype=torch.float32)
model = from_transformers(source, pool=MaskedMeanPool()).to(args.device).requires_grad_(False)

tokens, mask = pad_batch(tokenizer([args.query, *args.sentences]).input_ids)
try:
    vectors = model(tokens.to(args.device), mask.to(args.device))
except ValueError as error:
    parser.error(str(error))
scores = torch.cosine_similarity(vectors[:1], vectors[1:]).tolist()
print(args.query)
for score, sentence in sorted(zip(scores, args.sentences, strict=True), reverse=True):
    print(f"{score:7.3f}  {sentence}")
