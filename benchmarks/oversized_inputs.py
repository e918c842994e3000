"""An input just past each limit of docs/limits.md, for the tests and for failure_bench.py."""

import json
import struct
from collections.abc import Callable
from pathlib import Path

import h5py

CAP_BYTES = 500_000_000
MILLION = 1_000_000

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
PICKLE = "a.pdparams"
JOB = "job.json"
DATA = "data.jsonl"

# Damages the files in a model's folder, which also holds the job and the data.
Damage = Callable[[Path], object]


def safetensors(header: str) -> bytes:
    return len(header).to_bytes(8, "little") + header.encode()


def zeros(count: int) -> str:
    return '{"a":[' + "0," * count + "0]}"


def keys(count: int, value: str = "0") -> str:
    return "{" + ",".join(f'"{i}":{value}' for i in range(count)) + "}"


def text(name: str, content: Callable[[], str]) -> Damage:
    encode = safetensors if name == WEIGHTS else str.encode
    return lambda folder: (folder / name).write_bytes(encode(content()))


def hole(name: str, size: int, start: bytes = b"{") -> Damage:
    def damage(folder: Path) -> None:
        with (folder / name).open("wb") as file:
            file.write(start)
            file.truncate(size)

    return damage


def tensor(name: str, shape: list[int]) -> Damage:
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}
    return text(WEIGHTS, lambda: json.dumps({name: entry}))


def index(files: Callable[[], list[str]], header: Callable[[], str] | None = None) -> Damage:
    def damage(folder: Path) -> None:
        (folder / WEIGHTS).unlink()
        (folder / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(files()))}))
        if header:
            for name in files():
                (folder / name).write_bytes(safetensors(header()))

    return damage


def huge_index(folder: Path) -> None:
    (folder / WEIGHTS).unlink()
    hole(INDEX, 150 * MILLION + 1)(folder)


def crowded_index(folder: Path) -> None:
    (folder / WEIGHTS).unlink()
    places = keys(MILLION + 1, '"model-00001-of-00163.safetensors"')
    (folder / INDEX).write_text('{"weight_map":' + places + "}")


def config(**changes: object) -> Damage:
    def damage(folder: Path) -> None:
        (folder / CONFIG).write_text(
            json.dumps(json.loads((folder / CONFIG).read_text()) | changes)
        )

    return damage


def fused_experts(folder: Path) -> None:
    config(model_type="mixtral")(folder)
    entry = {"dtype": "BF16", "shape": [MILLION, 1, 1], "data_offsets": [0, 2 * MILLION]}
    header = json.dumps({"model.layers.0.mlp.experts.down_proj": entry})
    (folder / WEIGHTS).write_bytes(safetensors(header) + bytes(2 * MILLION))


def tokenizer(settings: Callable[[], dict[str, object]]) -> Damage:
    return text(
        TOKENIZER, lambda: json.dumps({"model": {"type": "BPE", "vocab": {"a": 0}}} | settings())
    )


def normalizers(count: int) -> Damage:
    doubling = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
    return tokenizer(
        lambda: {"normalizer": {"type": "Sequence", "normalizers": [doubling] * count}}
    )


def foreign(name: str, content: Callable[[], bytes]) -> Damage:
    def damage(folder: Path) -> None:
        index(lambda: [name])(folder)
        (folder / name).write_bytes(content())

    return damage


def zip_directory(entries: int, entry: bytes = b"") -> bytes:
    start = b"PK\3\4" + entry * entries
    end64 = b"PK\6\6" + bytes(28) + struct.pack("<3Q", entries, 0, 4)
    return start + end64 + b"PK\6\7" + struct.pack("<IQI", 0, len(start), 1) + b"PK\5\6" + bytes(18)


def mindspore_records(count: int, name_bytes: int) -> bytes:
    tensor = b"\x12\x09\x12\x04Bool\x1a\x01\x01"
    start = bytes([10, 2 + name_bytes + len(tensor), 10, name_bytes])
    return b"".join(start + b"%0*d" % (name_bytes, i) + tensor for i in range(count))


LONG_NAME = b"X\0\4\0\0" + b"a" * 1024
LONG_ENTRY = b"PK\1\2" + bytes(28) + b"\xff\xff" + bytes(12 + 65535)


def endless_hdf5(folder: Path) -> None:
    with h5py.File(folder / DATA, "w") as file:
        file.create_dataset("input_ids", (2**40, 2**20), "i4", chunks=(1, 1024))


# The damage, the file that the message names, and the limit as it gives it.
CASES: dict[str, tuple[Damage, str, str]] = {
    "header bytes": (
        hole(WEIGHTS, 200 * MILLION, (100 * MILLION + 1).to_bytes(8, "little") + b"{"),
        WEIGHTS,
        "100000000 bytes",
    ),
    "header nesting": (text(WEIGHTS, lambda: '{"a":' + "[" * 99 * MILLION), WEIGHTS, "128 levels"),
    "header values": (text(WEIGHTS, lambda: zeros(49 * MILLION)), WEIGHTS, "5000000 values"),
    "header keys": (text(WEIGHTS, lambda: keys(MILLION + 1)), WEIGHTS, "1000000 tensors"),
    "name": (tensor("w" * 1025, [0]), WEIGHTS, "1024 bytes"),
    "dimensions": (tensor("w", [0] * 65), WEIGHTS, "64 dimensions"),
    "elements": (tensor("w", [2**32, 2**32]), WEIGHTS, "1000000000000 elements"),
    "tensors in all files": (
        index(
            lambda: list("abc"),
            lambda: keys(333_334, '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'),
        ),
        "damaged: ",
        "1000000 tensors",
    ),
    "bytes of all headers": (
        index(lambda: list("ab"), lambda: '{"__metadata__":{"a":"' + "a" * 75 * MILLION + '"}}'),
        "damaged: ",
        "150000000 bytes",
    ),
    "fused experts": (fused_experts, WEIGHTS, "1000000 tensors"),
    "index bytes": (huge_index, INDEX, "150000000 bytes"),
    "index tensors": (crowded_index, INDEX, "1000000 tensors"),
    "index files": (index(lambda: [str(i) for i in range(100_001)]), INDEX, "100000 files"),
    "index name": (index(lambda: ["a/" * 513]), INDEX, "1024 bytes"),
    "pickle values": (foreign(PICKLE, lambda: b"N" * 9 * MILLION), PICKLE, "2000000 values"),
    "pickle steps": (
        foreign(PICKLE, lambda: b"Nq\0" + b"h\0" * 9 * MILLION),
        PICKLE,
        "8000000 instructions",
    ),
    "pickle names": (foreign(PICKLE, lambda: LONG_NAME * 50_000), PICKLE, "50000000 bytes"),
    "zip entries": (
        foreign("a.bin", lambda: zip_directory(MILLION + 1)),
        "a.bin",
        "1000000 entries",
    ),
    "zip directory": (
        foreign("a.bin", lambda: zip_directory(1600, LONG_ENTRY)),
        "a.bin",
        "100000000 bytes",
    ),
    "MindSpore fields": (
        foreign("a.ckpt", lambda: mindspore_records(1, 1) * 2 * MILLION),
        "a.ckpt",
        "8000000 fields",
    ),
    "MindSpore tensors": (
        foreign("a.ckpt", lambda: mindspore_records(MILLION + 1, 7)),
        "a.ckpt",
        "1000000 tensors",
    ),
    "MindSpore names": (
        foreign("a.ckpt", lambda: mindspore_records(500_001, 100)),
        "a.ckpt",
        "50000000 bytes",
    ),
    "config bytes": (hole(CONFIG, 50 * MILLION + 1), CONFIG, "50000000 bytes"),
    "config nesting": (text(CONFIG, lambda: "[" * 49 * MILLION), CONFIG, "128 levels"),
    "config values": (text(CONFIG, lambda: zeros(24 * MILLION)), CONFIG, "1000000 values"),
    "line breaks": (text(CONFIG, lambda: "\n" * 49 * MILLION), CONFIG, "1000000 line breaks"),
    "blocks": (config(num_hidden_layers=2**31 - 1), CONFIG, "4096 blocks"),
    "heads": (config(num_attention_heads=2**30), CONFIG, "65536 heads"),
    "head size": (config(head_dim=2**30), CONFIG, "4096 features"),
    "shared experts": (
        config(model_type="deepseek_v3", n_shared_experts=2**62),
        CONFIG,
        "4096 shared experts",
    ),
    "job bytes": (hole(JOB, 50 * MILLION + 1), JOB, "50000000 bytes"),
    "job values": (text(JOB, lambda: zeros(24 * MILLION)), JOB, "1000000 values"),
    "line bytes": (hole(DATA, 1000 * MILLION), DATA, "100000000 bytes"),
    "line nesting": (text(DATA, lambda: '{"a":' + "[" * 99 * MILLION), DATA, "128 levels"),
    "line values": (text(DATA, lambda: zeros(49 * MILLION)), DATA, "5000000 values"),
    "HDF5 elements": (endless_hdf5, DATA, "1000000000000 elements"),
    "tokenizer bytes": (hole(TOKENIZER, 150 * MILLION + 1), TOKENIZER, "150000000 bytes"),
    "tokenizer values": (text(TOKENIZER, lambda: zeros(74 * MILLION)), TOKENIZER, "5000000 values"),
    "stages": (normalizers(129), TOKENIZER, "128 stages"),
    "growth": (normalizers(100), TOKENIZER, "32 times"),
    "added tokens": (
        tokenizer(lambda: {"added_tokens": [{"content": "a" * (8 * MILLION + 1)}]}),
        TOKENIZER,
        "8000000 bytes",
    ),
}


def add_job_and_data(folder: Path) -> None:
    """Completes a model's folder, so that the job reads every kind of file that a case damages."""
    (folder / JOB).write_text(json.dumps({"quantize": {"method": "gptq", "group_size": 32}}))
    (folder / DATA).write_text('{"text": "aaaa"}\n')
