"""Published models against the libraries that they come from."""

import copy
import random
import re
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import onnxruntime
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from torch import Tensor

from benchmarks.harness import OURS, PLAIN_PRODUCT, Work, race, skewed_mask, with_plain_product
from benchmarks.language import compare_generation, one_prompt
from maskedlayers import skip_padding
from maskedlayers.convert import from_transformers
from maskedlayers.functional import masked_mean


def generation() -> None:
    source = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    source.to(torch.get_default_device())
    prompts = partial(skewed_mask, 8, 128)
    compare_generation("distilgpt2, one prompt of 24 to 40", source, one_prompt, 32)
    compare_generation("distilgpt2, 8 skewed prompts of up to 128", source, prompts, 32)


@torch.inference_mode()
def embedding() -> None:
    # Real English that every Python has: the sentences of its language reference.
    text = " ".join(" ".join(topics.values()).split())
    corpus = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,;:'\u2019()\"*-]{15,}\.(?= )", text)))

    peer = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    ours, tokenizer = from_transformers(peer[0].auto_model).eval(), peer.tokenizer
    skipping = skip_padding(copy.deepcopy(peer))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file, options)

    def run_ours(batch: dict[str, Tensor]) -> Tensor:
        return ours(batch["input_ids"], batch["attention_mask"])

    def run_onnx(batch: dict[str, Tensor]) -> Tensor:
        hidden = session.run(None, {name: value.numpy() for name, value in batch.items()})[0]
        return masked_mean(torch.from_numpy(hidden), batch["attention_mask"])

    def encode(run: Callable[..., Tensor], sentences: list[str], *, sort: bool) -> Tensor:
        order = torch.tensor([len(s) * sort for s in sentences]).argsort(stable=True)
        texts = [[sentences[i] for i in rows] for rows in order.split(32)]
        vectors = [
            run(tokenizer(each, padding=True, truncation=True, return_tensors="pt"))
            for each in texts
        ]
        return F.normalize(torch.cat(vectors))[order.argsort()]

    def draw() -> dict[str, Work]:
        sentences = random.sample(corpus, 512)
        mine = partial(encode, run_ours, sentences, sort=False)
        return {
            OURS: mine,
            PLAIN_PRODUCT: with_plain_product(mine),
            f"{OURS}, skip_padding in encode": partial(
                skipping.encode, sentences, batch_size=32, convert_to_tensor=True
            ),
            "SentenceTransformer.encode, which sorts": partial(
                peer.encode, sentences, batch_size=32, convert_to_tensor=True
            ),
            "ONNX Runtime, sorted": partial(encode, run_onnx, sentences, sort=True),
        }

    race("MiniLM, 512 shuffled sentences, batches of 32, tokenizing included", draw, same=True)
