"""Builds and fills a model with vLLM's own code, but does not repack it for the kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.distributed import (
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.registry import _LazyRegisteredModel, _ModelInfo
from vllm.utils.torch_utils import set_default_torch_dtype

from loaders.card import OnTheCpu, poisoned_memory

# vLLM would inspect each class in a new process, which has no card.
_LazyRegisteredModel.inspect_model_cls = lambda entry: _ModelInfo.from_model_cls(
    entry.load_model_cls()
)
# It would ask the checkpoint's processor, and a tiny model has none.
ModelConfig._supports_multimodal_inputs = lambda config: config.is_multimodal_model


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    rendezvous: Path


@dataclass(frozen=True)
class Model:
    config: Any  # vLLM's VllmConfig.
    module: Any


def parse_config(folder: str, tp: int = 1, **options: Any) -> Any:
    config = EngineArgs(
        model=folder,
        tensor_parallel_size=tp,
        skip_tokenizer_init=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
        **options,
    ).create_engine_config()
    config.compilation_config.custom_ops = ["none"]
    return config


def class_name(config: Any) -> str:
    return str(get_model_architecture(config.model_config)[0].__name__)


@contextmanager
def running(config: Any, dtype: torch.dtype | None = None) -> Iterator[None]:
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(dtype or config.model_config.dtype),
        torch.no_grad(),
        OnTheCpu(),
    ):
        yield


def join(config: Any, rank: Rank) -> None:
    if not model_parallel_is_initialized():
        with set_current_vllm_config(config):
            address = rank.rendezvous.as_uri()
            init_distributed_environment(rank.count, rank.index, address, rank.index, "gloo")
            initialize_model_parallel(rank.count)


def load(config: Any, edit: Callable[[Any], Any] = lambda weights: weights) -> Model:
    """`edit` may change the stream of names and tensors on its way to the model."""
    loader = get_model_loader(config.load_config)
    with running(config), poisoned_memory():
        module = loader.create_model(config, config.model_config)
    load_weights = module.load_weights
    module.load_weights = lambda weights: load_weights(edit(weights))
    with running(config):
        loader.load_weights(module, config.model_config)
    return Model(config, module.eval())
