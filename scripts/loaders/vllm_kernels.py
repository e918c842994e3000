"""Which kernels vLLM has chosen for a model, and where they depart from the checkpoint."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from loaders.vllm_model import Model
from loaders.vllm_weights import is_quantized_table, parameters_of, scheme_of


def watch_expert_kernels() -> None:
    """Keeps on each layer of experts how its kernel quantizes inputs, which vLLM does not keep."""
    check, choose = modular_kernel.check_activation_quant_fallback, RoutedExperts._get_quant_method
    executed: dict[str, Any] = {}

    def note_and_check(kernel: str, requested: Any, run: Any) -> Any:
        executed[kernel] = run
        return check(kernel, requested, run)

    def choose_and_note(layer: Any, *arguments: Any) -> Any:
        executed.clear()
        method = choose(layer, *arguments)
        layer.executed_activations = dict(executed)
        return method

    modular_kernel.check_activation_quant_fallback = note_and_check
    RoutedExperts._get_quant_method = choose_and_note


def _quantized_layers(model: Model) -> Iterator[tuple[str, Any]]:
    for name, layer in model.module.named_modules():
        is_matrix = isinstance(layer, LinearBase | RoutedExperts) or is_quantized_table(layer)
        if is_matrix and any("weight_scale" in key for key in parameters_of(layer)):
            yield name, layer


def _kernel_of(layer: Any) -> Any:
    """A linear layer's kernel, or the class of the experts' kernel."""
    scheme = scheme_of(layer)
    if isinstance(layer, RoutedExperts):
        return getattr(scheme, "experts_cls", None)
    package = "vllm.model_executor.kernels.linear"
    return next((v for v in vars(scheme).values() if type(v).__module__.startswith(package)), None)


def _name_of(kernel: Any) -> str:
    return (kernel if isinstance(kernel, type) else type(kernel)).__name__


def chosen_kernels(model: Model) -> str:
    layers = (layer for _, layer in _quantized_layers(model))
    return ", ".join(sorted({_name_of(_kernel_of(layer) or scheme_of(layer)) for layer in layers}))


def _quantizes_inputs(layer: Any, kernel: Any) -> bool:
    if isinstance(layer, RoutedExperts):
        return layer.executed_activations.get(_name_of(kernel)) is not None
    requested = getattr(getattr(kernel, "config", None), "activation_quant_key", None)
    return requested is not None and kernel.executed_activation_key(requested) is not None


def _modelopt_algorithm(path: str, layer: Any, config: Any) -> str:
    if config.get_name() != "modelopt_mixed":
        return str(getattr(config, "quant_method", ""))
    name = layer.layer_name if isinstance(layer, RoutedExperts) else getattr(layer, "prefix", path)
    return str(config._resolve_quant_algo(name))


def _declares_inputs(path: str, layer: Any, model: Model) -> bool:
    if model.config.quant_config.get_name().startswith("modelopt"):
        return not _modelopt_algorithm(path, layer, model.config.quant_config).startswith("W4A16")
    if is_quantized_table(layer):
        config = getattr(layer.quant_method, "quantization_config", None)
        return bool(config and config.get_scheme_dict(layer, path)["input_activations"])
    if layer.quant_config.get_name() != "compressed-tensors":
        return True
    if isinstance(layer, RoutedExperts):
        name = f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}"
    else:
        name = layer.prefix
    scheme = layer.quant_config.get_scheme_dict(layer, name)
    return scheme is None or scheme["input_activations"] is not None


def departures(model: Model) -> Iterator[str]:
    for name, layer in _quantized_layers(model):
        kernel, stored = _kernel_of(layer), parameters_of(layer)
        if isinstance(kernel, MPLinearKernel):
            codes = getattr(layer, kernel.w_q_name)
            if codes.dtype != torch.int32:
                yield f"{name} has a byte for each weight, which {_name_of(kernel)} reads as packed"
        for key, scales in stored.items():
            if key.endswith(("weight_scale", "weight_scale_inv")) and (scales.float() == 1).all():
                yield f"{name}.{key} is not loaded"
        if not _declares_inputs(name, layer, model):
            if _quantizes_inputs(layer, kernel):
                yield f"{name} gets quantized activations, which the checkpoint does not ask for"
            continue
        for key, scales in stored.items():
            if key.endswith(("input_scale", "input_global_scale")) and not (scales > 0).all():
                yield f"{name}.{key} is not loaded"
            elif key == "input_global_scale" and scales.unique().numel() > 1:
                yield f"{name} keeps one {key} for parts that have several"
