"""transformers cannot load a packed embedding, so compressed-tensors unpacks it first."""

import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import unpack_from_int32

import judge
from tiny_models import read_json, read_tensors, write_checkpoint

EMBEDDING = "model.embed_tokens"


def load(folder):
    """As `judge.load`, for a Llama whose embedding may be quantized."""
    tensors, config = read_tensors(folder), read_json(folder / "config.json")
    if f"{EMBEDDING}.weight_packed" not in tensors:
        return judge.load(folder)
    packed, scales, shape = (
        tensors.pop(f"{EMBEDDING}.weight_{part}") for part in ("packed", "scale", "shape")
    )
    rows, columns = shape.tolist()
    codes = unpack_from_int32(packed, 32 * packed.shape[1] // columns, torch.Size((rows, columns)))
    table = (codes.view(rows, scales.shape[1], -1) * scales[..., None]).flatten(1)
    config["quantization_config"]["ignore"].append(EMBEDDING)
    with tempfile.TemporaryDirectory() as temporary:
        plain = {f"{EMBEDDING}.weight": table} | tensors
        return judge.load(write_checkpoint(Path(temporary, "model"), config, plain))
