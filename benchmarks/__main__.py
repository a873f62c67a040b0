"""Run the named benchmarks, or all of them. Use `make bench`, which sets up the allocator."""

import argparse
import os
import warnings

import torch

from benchmarks import encoder, language, layers, memory, pretrained

BENCHMARKS = {
    "encoder": encoder.main,
    "small": encoder.small,
    "compiled": encoder.compiled,
    "packed": encoder.packed,
    "pools": layers.pools,
    "tokens": layers.per_token,
    "functions": layers.functions,
    "signals": layers.signals,
    "rnns": layers.rnns,
    "decoding": language.decoding,
    "training": language.training,
    "generation": pretrained.generation,
}
CPU_ONLY = {"embedding": pretrained.embedding, "memory": memory.main, "chart": encoder.chart}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS | CPU_ONLY))
parser.add_argument("--device", type=torch.device, default="cpu")
args = parser.parse_args()
if args.device.type == "cpu":
    BENCHMARKS |= CPU_ONLY
else:
    torch.set_default_device(args.device)
names = args.names or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no benchmark is called {', '.join(unknown)}: choose from {list(BENCHMARKS)}")
if "MALLOC_TRIM_THRESHOLD_" not in os.environ:
    parser.error("page faults would slow the peers unfairly: run this through `make bench`")

warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
print(f"torch {torch.__version__} on {args.device}, {torch.get_num_threads()} threads, float32.")
print("A ratio is the peer's median time over ours.")
for name in names:
    torch.manual_seed(0)
    BENCHMARKS[name]()
