"""Draws a tensor's bytes.

Python draws a few million normal values a second, far fewer than a disk takes. So matrices are
cut from a pool: each half of a row is a run of it, from a place of its own. Runs of independent
values are as near to orthogonal as fresh ones wherever they start, unless it is the same place,
which never happens within a matrix of fewer rows than the pool has values.
"""

import random
import struct
from array import array
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise

from generator.tensors import ITEM_BYTES, Tensor

POOL_VALUES = 2**19 - 1
"""A prime, so that steps of any length visit every place before they repeat."""
PIECE_BYTES = 1 << 20

E4M3_MAGNITUDES = [
    (8 + code % 8) * 2.0 ** (code // 8 - 10) if code >= 8 else code * 2.0**-9 for code in range(127)
]
E4M3_BORDERS = [(low + high) / 2 for low, high in pairwise(E4M3_MAGNITUDES)]


def encode(values: Sequence[float], dtype: str) -> bytes:
    if dtype == "F8_E4M3":
        return bytes(bisect(E4M3_BORDERS, abs(value)) + 128 * (value < 0) for value in values)
    data = struct.pack(f"<{len(values)}{'e' if dtype == 'F16' else 'f'}", *values)
    return array("H", data)[1::2].tobytes() if dtype == "BF16" else data


@cache
def unit_pool() -> Sequence[float]:
    gauss = random.Random(0).gauss
    return array("d", (gauss(0, 1) for _ in range(POOL_VALUES)))


@lru_cache(maxsize=32)
def pool(mean: float, deviation: float, dtype: str) -> bytes:
    return encode([mean + deviation * value for value in unit_pool()], dtype)


def matrix_pieces(tensor: Tensor, rows: int, choice: random.Random) -> Iterator[bytes]:
    item, columns = ITEM_BYTES[tensor.dtype], tensor.shape[-1]
    once = pool(tensor.mean, tensor.deviation, tensor.dtype)
    left, right = columns // 2 * item, (columns - columns // 2) * item
    first, second, first_step, second_step = (choice.randrange(1, POOL_VALUES) for _ in range(4))
    rows_in_piece = max(1, PIECE_BYTES // (left + right))
    for start in range(0, rows, rows_in_piece):
        runs = []
        for row in range(start, min(rows, start + rows_in_piece)):
            for place, size in (
                (first + row * first_step, left),
                (second + row * second_step, right),
            ):
                begin = place % POOL_VALUES * item
                runs.append(once[begin : begin + size])
                while (size := size - len(runs[-1])) > 0:
                    runs.append(once[:size])
        yield b"".join(runs)


def pieces(tensor: Tensor, seed: int) -> Iterator[bytes]:
    """The values follow from the seed and the name, whatever else the model holds."""
    names = tensor.stands_for or (tensor.name,)
    for name in names:
        choice = random.Random(f"{seed} {name}")
        rows = tensor.size // tensor.shape[-1] // len(names)
        if tensor.values:
            yield encode(tensor.values, tensor.dtype)
        elif tensor.choices:
            for _ in range(rows):
                yield array("q", choice.sample(range(tensor.choices), tensor.shape[-1])).tobytes()
        elif rows == 1:
            drawn = [choice.gauss(tensor.mean, tensor.deviation) for _ in range(tensor.shape[-1])]
            yield encode(drawn, tensor.dtype)
        else:
            yield from matrix_pieces(tensor, rows, choice)
