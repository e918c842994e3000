"""Gives each tensor the type that the config asks for, and block FP8 its scales."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from generator.tensors import DTYPES, Config, GeneratorError, Tensor

CODE_DEVIATION = 112.0
"""A quarter of the largest code, much as in a block that was scaled by its maximum."""


def model_dtype(config: Config) -> str:
    name = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    if name not in DTYPES:
        raise GeneratorError(f"the config's dtype is {name!r}; use one of {', '.join(DTYPES)}")
    return DTYPES[name]


def block_fp8(weight: Tensor, block: list[int]) -> list[Tensor]:
    if len(weight.shape) != 2:
        raise GeneratorError("block FP8 has a tensor per expert; leave out --fused-experts")
    shape = tuple(-(-size // step) for size, step in zip(weight.shape, block, strict=True))
    scale = weight.deviation / CODE_DEVIATION
    # Unequal scales show a reader that takes the wrong one.
    return [
        replace(weight, dtype="F8_E4M3", deviation=CODE_DEVIATION),
        Tensor(f"{weight.name}_scale_inv", shape, scale / 8, mean=scale, dtype="F32"),
    ]


def as_stored(tensors: Iterable[Tensor], config: Config) -> Iterator[Tensor]:
    dtype, scheme = model_dtype(config), config.get("quantization_config") or {}
    block = scheme.get("weight_block_size")
    if scheme and (scheme.get("quant_method") != "fp8" or not block):
        raise GeneratorError(
            "only block FP8 can be generated; pass --set quantization_config=null for floats"
        )
    kept = scheme.get("modules_to_not_convert") or scheme.get("ignored_layers") or []
    for tensor in tensors:
        if block and tensor.quantizable and not any(f".{k}." in f".{tensor.name}" for k in kept):
            yield from block_fp8(tensor, block)
        else:
            yield replace(tensor, dtype=tensor.dtype or dtype)
