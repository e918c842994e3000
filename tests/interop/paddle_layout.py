"""ERNIE 4.5 in Paddle's layout, and Paddle's quantized weights, from their definitions."""

import numpy as np
import torch
from safetensors.numpy import load_file

from mixtures import ERNIE_MOE

CONFIG = ERNIE_MOE | {
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "moe_num_experts": 4,
    "vocab_size": 212,
}


def declare_ernie(folder):
    """Makes a Llama the dense ERNIE 4.5 that has the same tensors, since Paddle takes no other."""
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"llama"', '"ernie4_5"'))
    return folder


def as_paddle(tensors):
    result = {}
    for name, tensor in tensors.items():
        for fused, parts in [("qkv", "qkv"), ("up_gate", ["gate", "up"])]:
            if f".{parts[0]}_proj" in name:
                tensor = torch.cat(
                    [tensors[name.replace(f".{parts[0]}_", f".{part}_")] for part in parts]
                )
                name = name.replace(f".{parts[0]}_", f".{fused}_")
        if not any(f".{part}_proj" in name for part in ("k", "v", "up")):
            turns = tensor.ndim == 2 and name.endswith(".weight") and "embed_tokens" not in name
            result[name.replace("model.", "ernie.", 1)] = (
                tensor.T if turns else tensor
            ).contiguous()
    return result


def to_numpy(tensors):
    return {
        n: (t.view(torch.uint16) if t.dtype == torch.bfloat16 else t).numpy()
        for n, t in tensors.items()
    }


def from_numpy(arrays):
    tensors = {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}
    return {n: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for n, t in tensors.items()}


def read_shards(folder):
    return from_numpy(
        {n: a for file in folder.glob("*.safetensors") for n, a in load_file(file).items()}
    )


def interleave(fields, bits, w4a8=False):
    """`fields` are the unsigned bits of each code, as [inputs, outputs]."""
    inputs, outputs = fields.shape
    k, n = torch.arange(inputs)[:, None], torch.arange(outputs)
    rows, u = 16 // bits, k % (128 // bits)
    inner = (
        u % 16 // 4 * 8 + u % 4 * 2 + u // 16
        if w4a8
        else u % 8 // 2 * 2 * rows + u % 2 * rows + u // 8
    )
    slots = n // rows * rows * inputs + k // 64 * 64 * rows + n % rows * 64 + k % 64 - u + inner
    flat = torch.zeros(inputs * outputs, dtype=torch.uint8)
    flat[slots] = fields.to(torch.uint8)
    return (
        (flat if bits == 8 else flat[0::2] | flat[1::2] << 4).view(torch.int8).reshape(-1, inputs)
    )


def weight_only(weight, bits):
    """The codes and the scales, and what they decode to."""
    bound = 2 ** (bits - 1) - 1
    scale = (weight.float().abs().amax(0) / bound).to(weight.dtype)
    exact = (weight.float() / scale.float()).nan_to_num().double()
    codes = (exact.sign() * (exact.abs() + 0.5).floor()).clamp(-bound, bound).int()
    return interleave(codes + bound + 1, bits), scale, (codes * scale.float()).to(weight.dtype)


def block_fp8(weight):
    rows = weight.T.float()
    ranges = torch.nn.functional.max_pool2d(rows.abs()[None], 128, ceil_mode=True)[0].clamp(
        min=1e-4
    )
    each = ranges.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(rows), : rows.shape[1]]
    codes = (rows * (torch.tensor(448.0) / each)).to(torch.float8_e4m3fn)
    return codes.view(torch.int8), ranges / 448, (codes.float() * (each / 448)).T.to(weight.dtype)
