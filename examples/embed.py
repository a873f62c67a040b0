"""Rank sentences by closeness to a query with MiniLM, and rerank the best with a cross-encoder."""

import argparse
import sys

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from maskedlayers import MaskedMeanPool, pad_batch
from maskedlayers.convert import from_transformers

MODEL, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCES = [
    "The train to the coast leaves at nine.",
    "Knead the dough, let it rise for an hour, and put it in a hot oven.",
    "Cats sleep a lot.",
    "A sourdough starter needs flour, water and patience.",
]


def similarities(name: str, query: str, sentences: list[str], device: str) -> list[float]:
    """Each text becomes a vector on its own, so a large collection is embedded only once."""
    source = AutoModel.from_pretrained(name, dtype=torch.float32)
    model = from_transformers(source, pool=MaskedMeanPool()).to(device)
    tokens, mask = pad_batch(AutoTokenizer.from_pretrained(name)([query, *sentences]).input_ids)
    vectors = model(tokens.to(device), mask.to(device))
    return torch.cosine_similarity(vectors[:1], vectors[1:]).tolist()


def relevances(name: str, query: str, sentences: list[str], device: str) -> list[float]:
    """The model reads the query and a sentence together, which is slower and more accurate."""
    source, loading = AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    if loading["missing_keys"] or source.num_labels != 1:
        raise ValueError(f"--reranker {name} has no trained head that gives a pair one score")
    model, tokenizer = from_transformers(source).to(device), AutoTokenizer.from_pretrained(name)
    pairs = tokenizer([query] * len(sentences), sentences)
    tokens, mask = pad_batch(pairs.input_ids)
    # Only some tokenizers, such as BERT's, mark the second text with a type of its own.
    types = pad_batch(pairs.token_type_ids)[0].to(device) if "token_type_ids" in pairs else None
    return model(tokens.to(device), mask.to(device), token_types=types)[:, 0].tolist()


def show(title: str, scores: list[float], sentences: list[str]) -> list[str]:
    ranking = sorted(zip(scores, sentences, strict=True), reverse=True)
    print(title, *(f"{score:7.3f}  {sentence}" for score, sentence in ranking), sep="\n")
    return [sentence for _, sentence in ranking]


def text(argument: str) -> str:
    """In an ASCII locale, Python leaves an argument's other bytes undecoded."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query", nargs="?", type=text, default="How do I bake bread?")
parser.add_argument("sentences", nargs="*", type=text, default=SENTENCES)
parser.add_argument("--model", default=MODEL, help="a BERT that was trained with a mean pool")
parser.add_argument("--reranker", help="a BERT cross-encoder; only the default --model brings one")
parser.add_argument("--top", type=int, default=3, help="how many matches to rerank")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
if args.top < 0:
    parser.error(f"--top must be 0 or more, got {args.top}")
reranker = args.reranker or (RERANKER if args.model == MODEL else None)
sys.stdout.reconfigure(encoding="utf-8")  # The sentences may be in any script.

try:
    with torch.no_grad():
        scores = similarities(args.model, args.query, args.sentences, args.device)
        best = show(args.query, scores, args.sentences)[: args.top]
        if reranker and best:
            show("\nReranked:", relevances(reranker, args.query, best, args.device), best)
except (TypeError, ValueError) as error:
    parser.error(str(error))
