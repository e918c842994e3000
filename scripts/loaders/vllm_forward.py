"""Runs a vLLM model on the CPU, in float32, with plain arithmetic in place of its GPU kernels.

The model's own code runs: its norms, rotary embeddings, routing and collectives. Attention and the
matrix products are ours, and activations are not quantized. State-space layers cannot run.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import _custom_ops
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import PlatformEnum

from loaders.vllm_model import Model, running
from loaders.vllm_weights import Tensors, is_quantized_table


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, settings: Any = None) -> Tensor:
    """Causal attention on [tokens, heads, features]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if cap := getattr(settings, "logits_soft_cap", None):
        scores = cap * torch.tanh(scores / cap)
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    if (slopes := getattr(settings, "alibi_slopes", None)) is not None:
        scores = scores - slopes[:, None, None] * distance
    reach = getattr(settings, "sliding_window", (-1,))[0]
    hidden = (distance < 0) | (distance > (reach if reach >= 0 else len(q)))
    scores = scores.masked_fill(hidden, -torch.inf)
    if (sinks := getattr(settings, "sinks", None)) is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v).flatten(1)


def _attention(layer: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    k, v = (x.reshape(len(q), layer.num_kv_heads, -1) for x in (k, v))
    return _attend(q.reshape(len(q), layer.num_heads, -1), k, v, layer.impl.scale, layer.impl)


def _latent_attention(layer: Any, q: Tensor, latent: Tensor, k_pe: Tensor, **_: Any) -> Tensor:
    heads = layer.kv_b_proj(latent)[0].view(len(q), layer.num_heads, -1)
    k, v = heads.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
    return _attend(q, torch.cat([k, k_pe.expand(-1, layer.num_heads, -1)], -1), v, layer.scale)


def _activate(kind: str, x: Tensor) -> Tensor:
    if kind == "relu2_no_mul":
        return x.relu().square()
    if kind == "swigluoai":
        gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)
    gate, up = x.chunk(2, -1)
    gelu_tanh = partial(functional.gelu, approximate="tanh")
    return {"silu": functional.silu, "gelu": functional.gelu, "gelu_tanh": gelu_tanh}[kind](
        gate
    ) * up


def _experts(
    layer: Any, weights: Tensors, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
) -> Tensor:
    def project(part: str, expert: int, inputs: Tensor) -> Tensor:
        bias = weights[f"{part}_bias"][expert].float() if f"{part}_bias" in weights else None
        return functional.linear(inputs, weights[f"{part}_weight"][expert].float(), bias)

    hidden = weights["w2_weight"].shape[1]
    total = torch.zeros_like(x)
    for expert in range(layer.local_num_experts):
        tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
        share = topk_weights[tokens, slots, None]
        before, after = (share, 1) if layer.apply_router_weight_on_input else (1, share)
        inner = _activate(
            layer.activation.value, project("w13", expert, x[tokens, :hidden] * before)
        )
        total[tokens, :hidden] += project("w2", expert, inner) * after
    return total


def _top_k(
    score: Any,
    weights: Tensor,
    ids: Tensor,
    _: Tensor,
    logits: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: None = None,
) -> None:
    scores = score(logits.float())
    bias = 0 if e_score_correction_bias is None else e_score_correction_bias
    ids.copy_((scores + bias).topk(ids.shape[1]).indices)
    chosen = scores.gather(1, ids.long())
    weights.copy_(routed_scaling_factor * chosen / (chosen.sum(1, True) if renormalize else 1))


def _product(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x.float(), layer.weight, bias)


def _replace_kernels(model: Model, weights: Tensors) -> None:
    for name, layer in model.module.named_modules():
        if isinstance(layer, MambaBase):
            raise NotImplementedError("state-space layers need a GPU")
        if getattr(layer, "indexer", None) is not None:
            raise NotImplementedError("sparse attention needs a GPU")
        if isinstance(layer, Attention):
            layer.forward = partial(_attention, layer)
        elif isinstance(layer, MLAAttention):
            layer.forward = partial(_latent_attention, layer)
        elif isinstance(layer, RoutedExperts):
            own = {k.removeprefix(f"{name}."): v for k, v in weights.items() if k.startswith(name)}
            layer.forward_modular = partial(_experts, layer, own)
            layer._ensure_moe_quant_config_init = lambda: None
            type(layer.quant_method).is_monolithic = False
            for key in [key for key in layer._parameters if key.startswith(("w13_", "w2_"))]:
                delattr(layer, key)  # A float32 copy of a real model's would take gigabytes.
        elif isinstance(layer, LinearBase):
            layer.weight = torch.nn.Parameter(weights[f"{name}.weight"], requires_grad=False)
            layer.quant_method = SimpleNamespace(apply=_product)
            # With these, the norm or activation before the layer would quantize for it.
            for key in [key for key in vars(layer) if "input_quant_key" in key]:
                delattr(layer, key)
        elif isinstance(layer, RotaryEmbeddingBase):
            # vLLM has rounded this table to the model's type, which a trained model notices.
            layer.cos_sin_cache, layer.dtype = layer._compute_cos_sin_cache(), torch.float32
        elif isinstance(layer, LogitsProcessor):
            layer.head_dtype = torch.float32
        elif isinstance(layer, VocabParallelEmbedding):
            if is_quantized_table(layer):
                layer.weight = torch.nn.Parameter(weights[f"{name}.weight"], requires_grad=False)
                layer.quant_method = UnquantizedEmbeddingMethod()
            layer.quant_method.apply = _product
            layer.use_fused_embedding = False


def logits(model: Model, weights: Tensors, token_ids: list[int]) -> Tensor:
    """Collective. `weights` are the model's, decoded. No model can be loaded after this."""
    # With no platform, vLLM takes its plain PyTorch paths.
    type(current_platform)._enum = PlatformEnum.UNSPECIFIED
    _custom_ops.topk_softmax = partial(_top_k, partial(torch.softmax, dim=-1))
    _custom_ops.topk_sigmoid = partial(_top_k, torch.sigmoid)
    _replace_kernels(model, weights)
    module, config = model.module.float(), model.config

    ids, positions = torch.tensor(token_ids), torch.arange(len(token_ids))
    if config.model_config.uses_mrope:
        positions = positions.expand(3, -1)
    with running(config, torch.float32), set_forward_context(None, config, num_tokens=len(ids)):
        return module.compute_logits(module(input_ids=ids, positions=positions))
