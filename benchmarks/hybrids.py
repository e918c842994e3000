"""Generated models with scans and experts: the layers that GPTQ takes, and their arithmetic."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

SHAPE_NAMES = ("small-qwen3.5-moe", "small-nemotron-h", "tiny-qwen3_5_moe_text", "tiny-nemotron_h")
# What published recipes leave dense, as llm-compressor is told it. We leave the same by default.
PEER_IGNORES = ["lm_head", r"re:.*\.gate$", "re:.*shared_expert_gate$", "re:.*in_proj_[ab]$"]


def mixer_operations(config: dict[str, Any], tokens: int, length: int) -> dict[str, int]:
    """A scan counts as its recurrence, which takes less than any form in chunks."""
    if pattern := config.get("hybrid_override_pattern"):
        attentions, scans = pattern.count("*"), pattern.count("M")
        # The state is written and read.
        products = (
            2 * config["mamba_num_heads"] * config["mamba_head_dim"] * config["ssm_state_size"]
        )
    else:
        attentions = config["num_hidden_layers"] // config["full_attention_interval"]
        scans = config["num_hidden_layers"] - attentions
        # The delta rule also reads it with the key.
        state = config["linear_key_head_dim"] * config["linear_value_head_dim"]
        products = 3 * config["linear_num_value_heads"] * state
    queries = config["num_attention_heads"] * config["head_dim"]
    return {
        "causal attention": attentions * 2 * tokens * length * queries,
        "scans": scans * 2 * tokens * products,
    }


def needed_operations(
    config: dict[str, Any], tensors: Iterable[dict[str, Any]], samples: int, length: int
) -> dict[str, int]:
    """Counts as `jobs.needed_operations` does, for the tensors that `shardpress describe` lists."""
    tokens = samples * length
    experts = config.get("num_experts") or config["n_routed_experts"]
    routed = tokens * config["num_experts_per_tok"] / experts
    # Nothing reads the outputs of the last block's down projections.
    unread = re.compile(rf"\.layers\.{config['num_hidden_layers'] - 1}\..*down_proj")
    counts: dict[str, float] = defaultdict(float)
    sites = set()
    for tensor in tensors:
        if tensor["role"] not in ("linear", "dense_linear", "router"):
            continue
        rows, columns = tensor["shape"]
        seen = routed if ".experts." in tensor["name"] else tokens
        if not unread.search(tensor["name"]):
            counts["linear layers"] += 2 * seen * rows * columns
        if tensor["role"] != "linear":
            continue
        counts["solves"] += rows * columns**2
        if tensor["site"] not in sites:
            sites.add(tensor["site"])
            counts["Hessians"] += seen * columns**2
            counts["factorizations"] += columns**3 // 3
    rounded = {kind: round(count) for kind, count in counts.items()}
    return rounded | mixer_operations(config, tokens, length)
