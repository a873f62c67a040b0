"""Run the named benchmarks, or all of them. Use `make bench`, which sets up the allocator."""

import argparse
import os
import warnings

import torch

from benchmarks import encoder, layers, memory, pretrained

BENCHMARKS = {
    "encoder": encoder.main,
    "pools": layers.pools,
    "layers": layers.others,
    "generation": pretrained.generation,
    "embedding": pretrained.embedding,
    "training": pretrained.training,
    "compiled": encoder.compiled,
    "memory": memory.main,
    "chart": encoder.chart,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS))
names = parser.parse_args().names or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no benchmark is called {', '.join(unknown)}: choose from {list(BENCHMARKS)}")
if "MALLOC_TRIM_THRESHOLD_" not in os.environ:
    parser.error("page faults would slow the peers unfairly: run this through `make bench`")

warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, float32.")
print("A ratio is the peer's median time over ours.")
for name in names:
    torch.manual_seed(0)
    BENCHMARKS[name]()
