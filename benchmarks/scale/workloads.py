"""The generated models and amounts of calibration data that are measured."""

from dataclasses import dataclass, replace

from generator.shapes import SHAPES
from generator.tensors import Config


@dataclass(frozen=True)
class Workload:
    config: Config
    samples: int = 64
    """With none, the job gets no calibration data."""
    length: int = 512

    def changed(self, **settings: object) -> "Workload":
        return replace(self, config=self.config | settings)

    def shrunk(self) -> "Workload":
        """A tiny model of the same family and depth."""
        depth = {"num_hidden_layers": self.config["num_hidden_layers"]}
        return Workload(SHAPES[f"tiny-{self.config['model_type']}"] | depth, self.samples // 8, 64)

    @property
    def work(self) -> int:
        """What time should be proportional to, among models of one width."""
        return int(self.config["num_hidden_layers"]) * self.samples * self.length


WIDE = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}

DENSE = Workload(SHAPES["tiny-llama"] | WIDE).changed(num_hidden_layers=4)
# The blocks of SmolLM2-135M.
DEEP = DENSE.changed(
    num_hidden_layers=30,
    hidden_size=576,
    intermediate_size=1536,
    num_attention_heads=9,
    num_key_value_heads=3,
    head_dim=64,
)
MIXTURE = Workload(SHAPES["tiny-qwen3_moe"] | WIDE).changed(
    num_hidden_layers=2, num_experts=64, moe_intermediate_size=512, num_experts_per_tok=8
)
EIGHT_GIGABYTES = MIXTURE.changed(num_hidden_layers=4, num_experts=316, moe_intermediate_size=1024)
NARROW_MIXTURE = MIXTURE.changed(
    num_hidden_layers=4,
    hidden_size=256,
    num_attention_heads=4,
    head_dim=64,
    num_experts=16,
    moe_intermediate_size=256,
    num_experts_per_tok=2,
)
MEDIUM_MIXTURE = MIXTURE.changed(
    hidden_size=512, num_attention_heads=4, num_experts=32, num_experts_per_tok=4
)
LATENT_MIXTURE = Workload(SHAPES["tiny-deepseek_v3"]).changed(
    vocab_size=8192,
    num_hidden_layers=4,
    hidden_size=512,
    intermediate_size=2048,
    num_attention_heads=8,
    num_key_value_heads=8,
    qk_nope_head_dim=64,
    qk_rope_head_dim=32,
    v_head_dim=64,
    n_routed_experts=16,
    moe_intermediate_size=512,
    num_experts_per_tok=4,
)
TWO_GIGABYTES = Workload(SHAPES["llama-3.2-1b"], samples=0).changed(num_hidden_layers=12)
