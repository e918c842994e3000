"""Writes a model's folder, a piece of a tensor at a time."""

import json
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path

from generator.families import tensors_of
from generator.storage import as_stored
from generator.tensors import Config, GeneratorError, Tensor
from generator.tokens import tokenizer
from generator.values import pieces

SHARD_BYTES = 5_000_000_000


def cut_into_shards(tensors: Iterable[Tensor], limit: int) -> dict[str, list[Tensor]]:
    shards: list[list[Tensor]] = []
    size = 0
    for tensor in tensors:
        if not shards or size + tensor.bytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.bytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}


def write_shard(path: Path, tensors: list[Tensor], seed: int, headers_only: bool) -> None:
    # With the widest types first, every tensor is aligned.
    tensors = sorted(tensors, key=lambda tensor: -tensor.bytes // tensor.size)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for tensor in tensors:
        offsets = [size, size := size + tensor.bytes]
        header[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        if headers_only:
            file.truncate(file.tell() + size)
        else:
            for tensor in tensors:
                file.writelines(pieces(tensor, seed))


def prepare_folder(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")):
        raise GeneratorError(f"{folder} already holds a model; remove it or name another folder")
    if size > (free := shutil.disk_usage(folder).free):
        raise GeneratorError(
            f"the model needs {size / 1e9:.1f} GB and {folder} has {free / 1e9:.1f} GB free; "
            "use another disk, a smaller shape or --headers-only"
        )


def write_model(
    folder: Path,
    config: Config,
    tensors: Iterable[Tensor] | None = None,
    *,
    seed: int = 0,
    headers_only: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> int:
    """Returns the tensors' bytes. By default the tensors are those that the config calls for."""
    stored = list(as_stored(tensors_of(config) if tensors is None else tensors, config))
    size = sum(tensor.bytes for tensor in stored)
    prepare_folder(folder, 0 if headers_only else size)
    shards = cut_into_shards(stored, shard_bytes)
    for name, shard in shards.items():
        write_shard(folder / name, shard, seed, headers_only)
    if len(shards) > 1:
        files = {tensor.name: name for name, shard in shards.items() for tensor in shard}
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index) + "\n")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()) + "\n")
    # It comes last, so that a folder that was cut short does not load.
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return size
