"""Makes vLLM choose as on an NVIDIA card, with its tensors on the CPU.

vLLM's own CUDA platform answers every question, so the model classes, schemes and kernels are those
of a GPU. FlashInfer counts as installed, since vLLM's wheel requires it. DeepGEMM counts as absent.
"""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch

from loaders.card import MULTIPROCESSORS, pretend_in_torch
from loaders.stubs import is_within, stub, stub_modules

GPU_LIBRARIES = (
    "cutlass",
    "flashinfer",
    "flashinfer_cubin",
    "quack",
    "tilelang",
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn",
)


class _CompiledOps:
    """Stands in for torch.ops._C. What it says a card can do follows the card's generation."""

    def __init__(self) -> None:
        self.cutlass_scaled_mm_supports_fp8 = lambda sm: sm >= 89
        self.cutlass_scaled_mm_supports_block_fp8 = lambda sm: sm >= 90
        self.cutlass_group_gemm_supported = lambda sm: sm >= 90
        self.cutlass_scaled_mm_supports_fp4 = lambda sm: sm >= 100
        self.mxfp4_experts_quant_supported = lambda sm: sm >= 100

    def __getattr__(self, name: str) -> Any:
        def kernel(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"{name} needs a GPU")

        kernel.default = kernel.out = kernel  # type: ignore[attr-defined]
        return kernel


def pretend_card(sm: int) -> None:
    """Call once, before anything imports vLLM's layers, some of which look at the card then."""
    stub_modules(lambda name: is_within(name, GPU_LIBRARIES))
    pretend_in_torch(sm)
    torch.ops._C = _CompiledOps()
    _pretend_in_vllm(sm)

    _accept_any_latent_attention()
    _accept_any_cache()
    card = SimpleNamespace(sm_version=sm, sm_major=sm // 10, sm_minor=sm % 10, is_ppu=False)
    vars(card).update(index=0, name="card", sm_count=MULTIPROCESSORS)
    extension = SimpleNamespace(_DeviceInfo=lambda index: card)
    vars(importlib.import_module("humming.device"))["_get_device_info_extension"] = lambda: (
        extension
    )


def _accept_any_latent_attention() -> None:
    from vllm.v1.attention.backends.mla.triton_mla import TritonMLAImpl

    def initialize(self: Any, **settings: Any) -> None:
        vars(self).update(settings, is_sparse="topk_indices_buffer" in settings)
        self.supports_dense_mha_prefill = self.supports_quant_query_input = False

    TritonMLAImpl.__init__ = initialize


def _accept_any_cache() -> None:
    """Triton stands in for every back end. On sm80, vLLM takes FlashInfer for an FP8 cache."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    initialize = TritonAttentionImpl.__init__

    def without_fp8(self: Any, *arguments: Any, **settings: Any) -> None:
        plain = ["auto" if str(each).startswith("fp8") else each for each in arguments]
        initialize(self, *plain, **settings)

    TritonAttentionImpl.__init__ = without_fp8


def _pretend_in_vllm(sm: int) -> None:
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    def attention_backend(*_: Any, attn_selector_config: Any, **__: Any) -> Any:
        # Tiny models have head sizes that no fast back end takes, and no back end is ever run.
        if attn_selector_config.use_mla:
            return AttentionBackendEnum.TRITON_MLA.get_path()
        return AttentionBackendEnum.TRITON_ATTN.get_path()

    communicator = "vllm.distributed.device_communicators.base_device_communicator"
    answers = {
        "get_device_capability": DeviceCapability(sm // 10, sm % 10),
        "device_count": 8,
        "is_pin_memory_available": False,
        "support_deep_gemm": False,
        "use_custom_allreduce": False,
        "use_custom_op_collectives": False,
        "get_device_communicator_cls": f"{communicator}.DeviceCommunicatorBase",
        "get_mla_prefill_backend_cls": stub("Prefill"),
        "get_vit_attn_backend": AttentionBackendEnum.TORCH_SDPA,
    }
    members: dict[str, Any] = {
        name: staticmethod(lambda *_, answer=answer, **__: answer)
        for name, answer in answers.items()
    }
    members["get_attn_backend_cls"] = staticmethod(attention_backend)
    members |= {"device_type": "cpu", "dispatch_key": "CPU", "dist_backend": "gloo"}
    vllm.platforms._current_platform = type("Card", (NonNvmlCudaPlatform,), members)()
    if "vllm.model_executor" in sys.modules:
        raise RuntimeError("vLLM's layers were imported before the card was chosen")
