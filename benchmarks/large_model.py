"""The models that compression without data is timed on: Llamas, and two kinds of unknown family."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from generator import checkpoint
from generator.families import tensors_of
from generator.shapes import SHAPES
from generator.tensors import Config, Tensor, linear

SHARD_BYTES = 500_000_000


@dataclass(frozen=True)
class Shape:
    """By default, that of Llama 3.2 1B."""

    family: str = "llama"
    hidden: int = 2048
    mlp: int = 8192
    blocks: int = 16
    vocabulary: int = 128256
    tied: bool = True
    experts: int = 0
    single: tuple[int, int] | None = None
    """A model of just one matrix."""

    def config(self) -> Config:
        return SHAPES["llama-3.2-1b"] | {
            "model_type": self.family,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.blocks,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
        }

    def tensors(self) -> list[Tensor]:
        if self.single:
            return linear("model.layers.0.mlp.up_proj", *self.single)
        mixture = {"num_experts": self.experts, "moe_intermediate_size": self.mlp}
        layout = {"model_type": "qwen3_moe" if self.experts else "llama"}
        return tensors_of(self.config() | mixture | layout)


def write_model(folder: Path, shape: Shape) -> int:
    """Replaces the folder, and returns the tensors' bytes."""
    shutil.rmtree(folder, ignore_errors=True)
    return checkpoint.write_model(folder, shape.config(), shape.tensors(), shard_bytes=SHARD_BYTES)
