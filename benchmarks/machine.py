"""What the figures depend on: the processor, and how fast it does one large product."""

from statistics import median

import torch
import torch.nn.functional as F

from benchmarks.harness import AUTOCAST, Work, measure


def describe(device: torch.device) -> None:
    processor = torch.cpu.get_capabilities()["cpu_name"]
    instructions, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    precision = "bfloat16 autocast" if AUTOCAST else "float32"
    print(f"torch {torch.__version__}, {precision}, {processor} {instructions} x {threads}")
    if device.type == "cuda":
        print(f"running on {torch.cuda.get_device_name(device)}")

    tokens, dim, hidden = 2304, 384, 1536  # The skewed encoder's largest product.

    def draw() -> dict[str, Work]:
        x, weight = torch.randn(tokens, dim), torch.randn(hidden, dim)
        products = {"F.linear": lambda: F.linear(x, weight)}
        if device.type == "cpu":
            # A 1 x 1 convolution. `F.conv2d` would not give it to oneDNN on a single thread.
            image, kernel = x[None, None].permute(0, 3, 1, 2), weight[..., None, None]
            products["oneDNN"] = lambda: torch.mkldnn_convolution(
                image, kernel, None, padding=(0, 0), stride=(1, 1), dilation=(1, 1), groups=1
            )
        return products

    for name, times in measure(draw, 1).items():
        rate = 2 * tokens * dim * hidden / median(times) / 1e9
        print(f"one product of {tokens} x {dim} x {hidden} by {name}: {rate:.0f} GFLOP/s")
