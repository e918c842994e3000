"""Describes a tensor to be drawn, and the layers that are made of such tensors."""

import math
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]

DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "I64": 8}


class GeneratorError(Exception):
    """A failure whose message tells the user all that they need."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0
    dtype: str = ""
    """If empty, the model's."""
    quantizable: bool = False
    stands_for: tuple[str, ...] = ()
    """Tensors of equal size whose values this one holds, one after the other."""
    values: tuple[float, ...] = ()
    """Those of a vector that is not random."""
    choices: int = 0
    """For a table of integers: each row holds different ones below this."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


def linear(module: str, rows: int, columns: int, quantizable: bool = True) -> list[Tensor]:
    """Its outputs are as large as its inputs."""
    return [Tensor(f"{module}.weight", (rows, columns), columns**-0.5, quantizable=quantizable)]


def norm(module: str, size: int) -> Tensor:
    return Tensor(f"{module}.weight", (size,), 0.1, mean=1.0)
