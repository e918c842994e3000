"""GGUF files as llama.cpp's own Python package reads them, and as its programs make them."""

import sys
from pathlib import Path

import pytest
import torch

from loaders import llama_cpp
from program import succeeded

sys.path.append(str(Path(sys.prefix, "gguf-peer")))
gguf = pytest.importorskip("gguf", reason="scripts/test.sh installs it")

needs_llama_cpp = pytest.mark.skipif(
    not llama_cpp.is_installed(), reason="scripts/test.sh installs llama.cpp, if it has micromamba"
)

MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def to_gguf(program, source, *flags):
    file = program.fresh_path("model.gguf")
    succeeded(program.run("convert", source, file, "--to", "gguf", *flags))
    return file


def quantized_by_llama_cpp(file, mix, *flags):
    output = file.with_name(f"{mix}.gguf")
    llama_cpp.run("quantize", *flags, file, output, mix, "1")
    return output


def keys_of(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def types_of(file):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}


def decoded(file):
    return {
        each.name: torch.from_numpy(gguf.dequantize(each.data, each.tensor_type).copy())
        for each in gguf.GGUFReader(file).tensors
    }


def decoded_qwen(file):
    """The matrices of a dense Qwen, whose rows GGUF leaves in order, by transformers' names."""
    tensors = decoded(file)
    names = {"token_embd": "model.embed_tokens", "output": "lm_head"}
    for block in range(keys_of(file)["qwen3.block_count"]):
        names |= {f"blk.{block}.{v}": f"model.layers.{block}.{k}" for k, v in MODULES.items()}
    return {f"{ours}.weight": tensors[f"{theirs}.weight"] for theirs, ours in names.items()}
