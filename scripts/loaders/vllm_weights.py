"""Decodes a model's parameters as vLLM holds them, and compares two models' weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from compressed_tensors.compressors import unpack_from_int32
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from loaders.vllm_model import Model

Tensors = dict[str, torch.Tensor]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROUNDING = 2**-7  # Twice the largest relative error of a value in bfloat16.
# vLLM sets these itself where a checkpoint has none.
CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")


def scheme_of(layer: Any) -> Any:
    return getattr(layer, "scheme", None) or layer.quant_method


def parameters_of(layer: Any) -> Tensors:
    return {name: value.data for name, value in layer.named_parameters(recurse=False)}


def is_quantized_table(layer: Any) -> bool:
    """Whether it is an embedding or a head that holds codes."""
    return isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "weight_scale")


def _kept_scale(of_parts: torch.Tensor, layer: Any) -> torch.Tensor:
    """The one global scale that vLLM keeps: the gate's in experts, and elsewhere the largest."""
    return of_parts.flatten()[0] if isinstance(layer, RoutedExperts) else of_parts.max()


def _dequantize(stored: Tensors, layer: Any, widths: Sequence[int], columns: int) -> torch.Tensor:
    """One matrix, whose rows are those of the fused parts with these `widths`."""
    codes = stored["weight_packed" if "weight_packed" in stored else "weight"]
    scales = stored.get("weight_scale", stored.get("weight_scale_inv"))
    if scales is None:
        return codes
    scheme = scheme_of(layer)
    bits = getattr(scheme, "num_bits", 4)
    if codes.dtype == torch.int32:
        codes = unpack_from_int32(codes, bits, torch.Size((len(codes), columns)))
    elif codes.dtype == torch.uint8:
        codes = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    codes = codes.float()
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()

    if (overall := stored.get("weight_global_scale")) is not None:
        scales = scales / _kept_scale(overall, layer)
    if (overall := stored.get("weight_scale_2")) is not None:
        scales = scales * _kept_scale(overall, layer)
    if scales.ndim == 4:  # Model Optimizer's blocks.
        scales = scales[:, 0, :, 0]
    elif scales.ndim == 1 and len(scales) == len(codes) != len(widths):  # Its rows.
        scales = scales[:, None]
    if block := getattr(scheme, "scale_block_size", None) or getattr(
        layer, "weight_block_size", None
    ):
        scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return codes * scales[: len(codes), : codes.shape[1]]
    if scales.ndim < 2:
        scales = (
            scales.flatten().expand(len(widths)).repeat_interleave(torch.tensor(widths))[:, None]
        )
    groups = codes.view(len(codes), scales.shape[1], -1)
    if (zeros := stored.get("weight_zero_point")) is not None:
        groups = groups - unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)[..., None]
    return (groups * scales[..., None]).flatten(1)


def linear_weight(layer: Any) -> torch.Tensor:
    if isinstance(layer, VocabParallelEmbedding):
        widths, columns = [layer.num_embeddings_per_partition], layer.embedding_dim
    else:
        widths = getattr(layer, "output_partition_sizes", [layer.output_size])
        columns = getattr(layer, "input_size_per_partition", layer.input_size)
    return _dequantize(parameters_of(layer), layer, widths, columns).to(layer.params_dtype)


def expert_weights(layer: Any) -> Tensors:
    """`w13_weight`, `w2_weight` and any biases, stacked by expert, without a kernel's padding."""
    moe, stored = layer.moe_config, parameters_of(layer)
    padded = moe.intermediate_size_per_partition
    inner = moe.intermediate_size_per_partition_unpadded or padded
    hidden = moe.hidden_dim_unpadded or moe.hidden_dim
    parts = 2 if moe.is_act_and_mul else 1
    if layer.activation == MoEActivation.SWIGLUOAI:  # Gate and up rows alternate.
        rows = torch.arange(2 * inner)
    else:
        rows = torch.cat([part * padded + torch.arange(inner) for part in range(parts)])

    def stacked(prefix: str, widths: list[int], columns: int) -> torch.Tensor:
        own = {
            k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(f"{prefix}weight")
        }
        experts = ({k: v[e] for k, v in own.items()} for e in range(layer.local_num_experts))
        decoded = (_dequantize(expert, layer, widths, columns) for expert in experts)
        return torch.stack([matrix.to(layer.params_dtype) for matrix in decoded])

    weights = {
        "w13_weight": stacked("w13_", [padded] * parts, moe.hidden_dim)[:, rows, :hidden],
        "w2_weight": stacked("w2_", [moe.hidden_dim], padded)[:, :hidden, :inner],
    }
    if "w13_bias" in stored:
        weights["w13_bias"] = stored["w13_bias"][:, rows]
        weights["w2_bias"] = stored["w2_bias"][:, :hidden]
    return weights


def _weights_of(layer: Any) -> Tensors:
    stored = parameters_of(layer)
    if isinstance(layer, RoutedExperts):
        others = {k: v for k, v in stored.items() if not k.startswith(("w13_", "w2_"))}
        return others | expert_weights(layer)
    is_linear = isinstance(layer, LinearBase) and any(name.startswith("weight") for name in stored)
    if is_linear or is_quantized_table(layer):
        others = {k: v for k, v in stored.items() if not k.startswith(("weight", "input_"))}
        return others | {"weight": linear_weight(layer)}
    return {name: value for name, value in stored.items() if name not in CACHE_SCALES}


def dense_weights(model: Model) -> Tensors:
    """Every parameter of this rank, with the quantized ones decoded."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, layer in model.module.named_modules()
        for name, value in _weights_of(layer).items()
    }


def unloaded(weights: Tensors) -> Iterator[str]:
    for name, value in weights.items():
        if value.is_floating_point() and value.float().isnan().any():
            yield f"{name} is not loaded"


def differences(found: Tensors, expected: Tensors, matrix_tolerance: float) -> Iterator[str]:
    """Names each weight that has a row whose relative error is too large."""
    for name, want in expected.items():
        if name not in found:
            yield f"{name} is missing"
        elif found[name].numel() != want.numel():
            yield f"{name} has the shape {list(found[name].shape)}, not {list(want.shape)}"
        elif want.numel() > 0:
            tolerance = matrix_tolerance if want.ndim > 1 else ROUNDING
            want = torch.atleast_2d(want.squeeze()).float()
            error = (found[name].reshape(want.shape).float() - want).norm(dim=-1)
            if (worst := (error / want.norm(dim=-1).clamp(min=1e-12)).max()) > tolerance:
                yield f"{name} is off by {min(worst, 9.99):.0%}"
