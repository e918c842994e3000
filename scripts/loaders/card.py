"""Lets an engine build its model for a GPU, on a machine that has none."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loaders.stubs import stub

MEMORY_BYTES = 80 << 30
MULTIPROCESSORS = 132


class OnTheCpu(TorchFunctionMode):  # type: ignore[misc]
    """Inside, a tensor that is asked for on a GPU is made on the CPU."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0]
        if str(kwargs.get("device")) not in ("None", "meta"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


def pretend_in_torch(sm: int) -> None:
    properties = SimpleNamespace(name="card", major=sm // 10, minor=sm % 10, is_integrated=False)
    vars(properties).update(total_memory=MEMORY_BYTES, multi_processor_count=MULTIPROCESSORS)
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = stub("Stream")
    # Only torch.compile needs these, and they can be registered only for kernels that exist.
    torch.library.register_fake = stub("register_fake")


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Inside, an uninitialized tensor holds NaN, or an integer's largest value."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
