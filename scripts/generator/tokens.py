"""A byte-level tokenizer, and random token ids."""

import json
import random
from pathlib import Path
from typing import Any


def byte_vocabulary() -> dict[str, int]:
    """Spells bytes as byte-level BPE does: visible ones as they are, the rest from U+0100 up."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


def tokenizer() -> dict[str, Any]:
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": byte_vocabulary(), "merges": []},
    }


def write_token_ids(path: Path, vocabulary: int, samples: int, length: int, seed: int = 0) -> None:
    choice = random.Random(seed)
    with path.open("w") as file:
        for _ in range(samples):
            print(json.dumps({"input_ids": choice.choices(range(vocabulary), k=length)}), file=file)
