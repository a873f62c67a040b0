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

from benchmarks.harness import agree, race, skewed_mask, step
from maskedlayers import generate
from maskedlayers.convert import from_transformers
from maskedlayers.functional import masked_mean, next_token_loss


def generation() -> None:
    source = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    source.generation_config.eos_token_id = None  # So that both always make 32 tokens.
    ours = from_transformers(source)

    def compare(title: str, mask: Tensor) -> None:
        tokens = torch.randint(5000, mask.shape)

        def theirs() -> Tensor:
            options = {"max_new_tokens": 32, "do_sample": False}
            return source.generate(tokens, attention_mask=mask.long(), **options)[:, -32:]

        def mine() -> Tensor:
            return generate(ours, tokens, mask, max_new_tokens=32)[0]

        assert torch.equal(mine(), theirs())
        contenders = {"maskedlayers": mine, "transformers generate": theirs}
        race(f"distilgpt2, 32 greedy tokens, {title}", contenders, 20)

    compare("one prompt of 32", torch.ones(1, 32, dtype=torch.bool))
    compare("8 skewed prompts of up to 128", skewed_mask(8, 128).flip(1))


def training() -> None:
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(n_embd=384, n_head=6, n_layer=6, use_cache=False, **no_dropout)
    source = transformers.GPT2LMHeadModel(config)
    ours = from_transformers(source)

    def compare(title: str, mask: Tensor) -> None:
        tokens = torch.randint(config.vocab_size, mask.shape)
        labels = tokens.masked_fill(~mask, -100)

        def theirs() -> Tensor:
            return source(tokens, attention_mask=mask.long(), labels=labels).loss

        def mine() -> Tensor:
            return next_token_loss(ours(tokens, mask), tokens, mask)

        agree(mine(), theirs())
        contenders = {"maskedlayers": step(ours, mine, train=True)}
        contenders["transformers GPT-2"] = step(source, theirs, train=True)
        race(f"GPT-2 of 6 layers and dim 384, loss and backward, {title}", contenders)

    compare("16 x 128 skewed", skewed_mask(16, 128))
    compare("8 x 128, no padding", torch.ones(8, 128, dtype=torch.bool))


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
