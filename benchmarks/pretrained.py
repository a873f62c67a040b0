"""Published models against the libraries that they come from."""

import random
import re
from pydoc_data.topics import topics

import onnxruntime
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from torch import Tensor

from benchmarks.harness import agree, race, skewed_mask
from benchmarks.language import compare_generation
from maskedlayers.convert import from_transformers
from maskedlayers.functional import masked_mean


def generation() -> None:
    source = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    source.to(torch.get_default_device())
    compare_generation("distilgpt2, one prompt of 32", source, torch.ones(1, 32) == 1, 32)
    compare_generation("distilgpt2, 8 skewed prompts of up to 128", source, skewed_mask(8, 128), 32)


@torch.inference_mode()
def embedding() -> None:
    # Real English that every Python has: the sentences of its language reference.
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,;:'\u2019()\"*-]{15,}\.(?= )", text)))
    sentences = random.Random(0).sample(sentences, 1024)

    peer = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    ours, tokenizer = from_transformers(peer[0].auto_model).eval(), peer.tokenizer
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file, options)

    def run_ours(batch: dict[str, Tensor]) -> Tensor:
        return ours(batch["input_ids"], batch["attention_mask"])

    def run_onnx(batch: dict[str, Tensor]) -> Tensor:
        hidden = session.run(None, {name: value.numpy() for name, value in batch.items()})[0]
        return masked_mean(torch.from_numpy(hidden), batch["attention_mask"])

    def encode(run: object, *, sort: bool) -> Tensor:
        order = torch.tensor([len(s) * sort for s in sentences]).argsort(stable=True)
        texts = [[sentences[i] for i in rows] for rows in order.split(64)]
        vectors = [
            run(tokenizer(each, padding=True, truncation=True, return_tensors="pt"))
            for each in texts
        ]
        return F.normalize(torch.cat(vectors))[order.argsort()]

    contenders = {
        "maskedlayers, unsorted": lambda: encode(run_ours, sort=False),
        "SentenceTransformer.encode": lambda: peer.encode(
            sentences, batch_size=64, convert_to_tensor=True
        ),
        "ONNX Runtime, unsorted": lambda: encode(run_onnx, sort=False),
        "ONNX Runtime, sorted": lambda: encode(run_onnx, sort=True),
    }
    first, *rest = (work() for work in contenders.values())
    for other in rest:
        agree(first, other)
    race("MiniLM, 1,024 shuffled sentences, batches of 64, tokenizing included", contenders)
