#!/usr/bin/env bash
# Installs the package outside the checkout, from a wheel built from the sdist and then from git's
# HEAD, and uses it as a user would. The argument is a Python that has `build`.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" -m build --outdir "$work/dist" > /dev/null
"$1" -m venv "$work/venv"
cd "$work"

cp "$root/maskedlayers/models/encoder.py" my_encoder.py
cat > use.py <<'PY'
import re
import sys
from importlib.metadata import version
from pathlib import Path

from my_encoder import SequenceEncoder

import maskedlayers as ml

assert Path(ml.__file__).is_relative_to(sys.prefix), ml.__file__
assert version("maskedlayers") == ml.__version__
for page in sys.argv[1:]:
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", Path(page).read_text("utf-8"), re.DOTALL):
        if "from_pretrained" not in block:
            exec(block, namespace)
assert SequenceEncoder(9, 8, num_heads=2, num_layers=1)(*ml.pad_batch([[1], [2, 3]])).shape == (2, 8)
PY

# This writes a program for mypy, which must see a Tensor from every layer, and find no error.
cat > write_typed.py <<'PY'
import maskedlayers as ml
from maskedlayers import models

print('''
from typing import assert_type

from torch import Tensor, nn

import maskedlayers as ml
from maskedlayers import models

class Mine(ml.MaskedLayer):
    def forward(self, tokens: Tensor, real: Tensor, scale: float) -> tuple[Tensor, int]:
        return tokens * scale, 1

class Inheriting(ml.EncoderBlock):
    pass

def use(x: Tensor, mask: Tensor, layout: ml.Layout) -> nn.Module:
    assert_type(ml.lengths_to_mask([1]), Tensor)
    assert_type(Mine()(x, mask, 2.0), tuple[Tensor, int])
    assert_type(Inheriting(8, 2)(x, layout), Tensor)
    return Mine()
''')
bases = ml.MaskedLayer, ml.MaskedPool
for prefix, package in (("ml", ml), ("models", models)):
    for name in package.__all__:
        kind = getattr(package, name)
        if isinstance(kind, type) and issubclass(kind, bases) and kind not in bases:
            print(f"def use_{name}(layer: {prefix}.{name}, x: Tensor, mask: Tensor) -> None:")
            print("    assert_type(layer(x, mask), Tensor)")
PY

for source in dist/*.whl "git+file://$root"; do
    venv/bin/pip install -q -c "$root/requirements-dev.txt" "$source" mypy numpy torchinfo
    venv/bin/python use.py "$root/README.md" "$root/docs/tutorial.md"
    venv/bin/python write_typed.py > typed.py
    venv/bin/mypy typed.py my_encoder.py
    venv/bin/pip uninstall -qy maskedlayers
    echo "works from $source"
done
