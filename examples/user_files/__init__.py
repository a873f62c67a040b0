"""Reading your own files for the training examples. On toy data, they run without this folder."""

import sys
import unicodedata
from pathlib import Path


def read_text(path: Path) -> str:
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
