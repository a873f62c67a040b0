"""Run the named benchmarks, or all of them. Use `make bench`, which sets up the allocator."""

import argparse
import os
import random
import time
import warnings
from functools import partial

import torch
from torch import nn

from benchmarks import (
    encoder,
    graphs,
    host,
    language,
    layers,
    machine,
    memory,
    mixers,
    pairs,
    pretrained,
    ranks,
    skipping,
)

BENCHMARKS = {
    "training": encoder.training,
    "inference": encoder.inference,
    "unpadded": encoder.unpadded,
    "wide": encoder.wide,
    "small": encoder.small,
    "compiled": encoder.compiled,
    "packed": encoder.packed,
    "pairs": pairs.training,
    "skipping": skipping.skewed,
    "unskipped": skipping.others,
    "dropout": skipping.dropout,
    "blocks": layers.small_decoder,
    "gpt": language.training,
    "decoding": language.decoding,
    "distilgpt2": pretrained.generation,
    "pools": layers.pools,
    "tokens": layers.per_token,
    "functions": layers.functions,
    "moving": mixers.small_operations,
    "mixers": mixers.causal_modules,
    "conv": layers.convolution,
    "signals": layers.signals,
    "lstm": partial(layers.rnns, nn.LSTM),
    "gru": partial(layers.rnns, nn.GRU),
}
CPU_ONLY = {
    "host": host.main,
    "ranks": ranks.main,
    "onnx": graphs.onnx,
    "minilm": pretrained.embedding,
    "memory": memory.main,
    "level": memory.level,
    "chart": encoder.chart,
}
GPU_ONLY = {
    "large": encoder.large,
    "large-skipping": skipping.large,
    "threshold": skipping.threshold,
    "graphs": graphs.cuda_graphs,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS | CPU_ONLY | GPU_ONLY))
parser.add_argument("--device", type=torch.device, default="cpu")
args = parser.parse_args()
if args.device.type == "cpu":
    BENCHMARKS |= CPU_ONLY
else:
    BENCHMARKS |= GPU_ONLY
    torch.set_default_device(args.device)
names = args.names or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no benchmark is called {', '.join(unknown)}: choose from {list(BENCHMARKS)}")
if "MALLOC_TRIM_THRESHOLD_" not in os.environ:
    parser.error("page faults would slow the peers unfairly: run this through `make bench`")

warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
machine.describe(args.device)
print("A ratio is the median, over rounds, of the peer's time over ours: one for each row of ours.")
# Seeded only once, so that no benchmark finds the kernels for its shapes built by an earlier one.
random.seed(0)
torch.manual_seed(0)
for name in names:
    start = time.perf_counter()
    BENCHMARKS[name]()
    print(f"\n[{name} took {time.perf_counter() - start:.0f} s]", flush=True)
