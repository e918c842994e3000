"""Gives each tensor that the program lists the values that suit its role."""

from dataclasses import replace
from typing import Any

from generator.program import describe
from generator.tensors import Config, Tensor

# The standard deviation, the mean, and a type if it is not the model's.
SPREADS: dict[str, tuple[float, float, str]] = {
    # At unit size the token outweighs what all tokens share, so routing is spread evenly.
    "embedding": (1.0, 0.0, ""),
    "position_embedding": (0.25, 0.0, ""),
    "gain": (0.1, 1.0, ""),
    "gain_less_one": (0.1, 0.0, ""),
    "bias": (0.1, 0.0, ""),
    # The corrections are small beside the scores, so that no expert is starved.
    "score_bias": (0.01, 0.0, "F32"),
    # Rates of about 1 to 16 and steps of about 0.001 to 0.1, with which Mamba-2's training starts.
    "log_decay_rate": (0.7, 1.4, "F32"),
    "step_bias": (1.15, -4.6, ""),
}


def drawn(entry: dict[str, Any]) -> Tensor:
    name, shape, role = entry["name"], tuple(entry["shape"]), entry["role"]
    if role in SPREADS:
        return Tensor(name, shape, *SPREADS[role])
    if role == "probability_bias":
        return Tensor(name, shape, 0.1 / shape[-1], dtype="F32")
    if role == "hash_table":
        return Tensor(name, shape, 0, dtype="I64", choices=entry["inputs"])
    # The rest multiply, and their outputs are as large as their inputs.
    tensor = Tensor(name, shape, entry.get("inputs", shape[-1]) ** -0.5)
    return replace(tensor, quantizable=role == "linear")


def described_tensors(config: Config) -> list[Tensor]:
    return [drawn(entry) for entry in describe(config)["tensors"]]
