"""Timings and audits. `make bench` and `make audit` run them."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would send it by default.
