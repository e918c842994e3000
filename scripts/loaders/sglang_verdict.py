"""Builds and fills a model with SGLang's own code, and finds layers with the wrong scheme."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.deepseek_common.deepseek_weight_loader import (
    _resolve_layer_weight_block_size,
)
from sglang.srt.models.registry import ModelRegistry  # noqa: F401  # Imports every model.
from sglang.srt.runtime_context import SpawnRanks, get_model, publish
from sglang.srt.server_args import ServerArgs

from loaders.card import OnTheCpu, poisoned_memory
from loaders.overlay import Json, one_line, summary


class _WatchedCopies(OnTheCpu):
    """Notes each copy between codes and plain floats, which PyTorch converts without a word."""

    def __init__(self) -> None:
        super().__init__()
        self.converted: set[int] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.copy_ and (args[0].element_size() == 1) != (
            args[1].element_size() == 1
        ):
            self.converted.add(args[0].untyped_storage().data_ptr())
        return super().__torch_function__(function, types, args, kwargs)


def _run_at_once(_: ThreadPoolExecutor, task: Any, *arguments: Any, **options: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(task(*arguments, **options))
    return future


def _start(rendezvous: Path) -> None:
    # Some models load in threads, whose copies would not be watched.
    ThreadPoolExecutor.submit = _run_at_once  # type: ignore[method-assign, assignment]
    publish(
        ServerArgs(model_path="dummy", device="cuda"), role="test", ranks=SpawnRanks(world_rank=0)
    )
    parallel_state.init_distributed_environment(
        world_size=1,
        rank=0,
        local_rank=0,
        backend="gloo",
        distributed_init_method=rendezvous.as_uri(),
    )
    parallel_state.initialize_model_parallel(backend="gloo")


def _load(folder: str, draft: bool) -> tuple[Any, list[str]]:
    """Returns the model, and what is wrong in it."""
    config = ModelConfig(folder, trust_remote_code=False, is_draft_model=draft)
    shared_experts = loader.resolve_model_shared_experts(config, LoadConfig())
    quantization = loader.model_build_quant_config(config, LoadConfig())
    files = sorted(Path(folder).glob("*.safetensors"))
    with (
        get_model().override(shared_experts=shared_experts),
        set_default_torch_dtype(config.dtype),
        torch.no_grad(),
        _WatchedCopies() as copies,
    ):
        with poisoned_memory():
            model = loader._initialize_model(config, LoadConfig(), quantization)
        copies.converted.clear()
        model.post_load_weights = lambda *_, **__: None  # It needs kernels.
        model.load_weights(item for file in files for item in load_file(file).items())
    return model, list(_faults(model, quantization, copies.converted, draft))


def _is_blank(name: str, values: torch.Tensor) -> bool:
    """Whether a parameter still holds what it was made with: NaN, or in a matrix any one value."""
    is_weight = name.endswith(("weight", "weight_packed"))
    if is_weight and values.ndim > 1:
        matrices = (
            values.flatten(1) if "experts" in name and values.ndim == 3 else values.reshape(1, -1)
        )
        if (matrices.amin(1) == matrices.amax(1)).any():
            return True
    return (is_weight or name.endswith("weight_scale")) and bool(values.isnan().any())


def _faults(model: Any, quantization: Any, converted: set[int], draft: bool) -> Iterator[str]:
    for name, parameter in model.named_parameters():
        if draft and name.endswith(("embed_tokens.weight", "lm_head.weight")):
            continue  # A draft takes these from the main model.
        if parameter.untyped_storage().data_ptr() in converted:
            yield f"{name} is cast to {parameter.dtype} from a tensor in another scheme"
        elif _is_blank(name, parameter.data.float()):
            yield f"{name} is not loaded"
    for name, layer in model.named_modules():
        in_blocks = name.endswith("kv_b_proj") and getattr(layer, "weight_block_size", None)
        if in_blocks and _resolve_layer_weight_block_size(layer, quantization) is None:
            yield f"{name} has a scale for each block, which is read as one for each row"


def _schemes(model: Any) -> str:
    chosen = (
        getattr(m, "scheme", None) or getattr(m, "quant_method", None) for m in model.modules()
    )
    names = {type(scheme).__name__ for scheme in chosen if scheme is not None}
    return ", ".join(sorted(name for name in names if not name.startswith("Unquantized")))


def examine(request: Json, _: int, folder: Path) -> Json:
    with OnTheCpu():
        _start(folder / "rendezvous")
    try:
        control, faults = _load(request["dense"], request["draft"])
    except Exception as error:
        faults = [one_line(error)]
    if faults:
        return {"outcome": "untested", "detail": f"the dense copy does not load: {summary(faults)}"}

    found = {"model_class": type(control).__name__}
    try:
        model, faults = _load(request["checkpoint"], request["draft"])
    except Exception as error:
        return found | {"outcome": "fails", "detail": one_line(error)}
    return found | {
        "outcome": "misreads" if faults else "matches",
        "detail": summary(faults) if faults else "every parameter is filled",
        "schemes": _schemes(model),
    }
