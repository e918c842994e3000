"""Keys that released configs have and engines read, but that transformers does not save.

Their values repeat what the tiny model's config says in other words, so transformers builds the
same model with or without them.
"""

import json
from collections.abc import Callable
from pathlib import Path

from loaders.overlay import Json


def _first_dense(config: Json) -> Json:
    return {"first_k_dense_replace": config["mlp_layer_types"].index("sparse")}


def _biased_router(config: Json) -> Json:
    return {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}


def _head_dim(config: Json) -> Json:
    return {"head_dim": config["hidden_size"] // config["num_attention_heads"]}


def _kimi_linear(config: Json) -> Json:
    kinds = list(enumerate(config["layer_types"], start=1))
    attention = {
        "kda_layers": [number for number, kind in kinds if kind == "linear_attention"],
        "full_attn_layers": [number for number, kind in kinds if kind == "full_attention"],
        "head_dim": config["linear_head_dim"],
        "num_heads": config["linear_num_heads"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
    }
    return _first_dense(config) | {"mla_use_nope": True, "linear_attn_config": attention}


def _mimo(config: Json) -> Json:
    return {
        "hybrid_layer_pattern": [int(k == "sliding_attention") for k in config["layer_types"]],
        "moe_layer_freq": [int(kind == "sparse") for kind in config["mlp_layer_types"]],
        "layernorm_epsilon": config["rms_norm_eps"],
        "sliding_window_size": config["sliding_window"],
        "swa_head_dim": config["head_dim"],
        "swa_v_head_dim": config["v_head_dim"],
        "swa_num_attention_heads": config["num_attention_heads"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "add_swa_attention_sink_bias": True,
    }


STEP_FLAGS = [
    "need_fp32_gate",
    "norm_expert_weight",
    "use_head_wise_attn_gate",
    "use_moe_router_bias",
]

# By the `model_type` of a config, or of a part of one.
KEYS: dict[str, Callable[[Json], Json]] = {
    "afmoe": lambda _: {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": lambda _: {"moe_layer_freq": 1, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _biased_router,
    "deepseek_v32": _biased_router,
    "deepseek_v4": lambda _: {"topk_method": "noaux_tc"},
    "glm4_moe": _head_dim,
    "glm4_moe_lite": lambda config: _biased_router(config) | _first_dense(config),
    "glm4v_moe_text": lambda config: _head_dim(config) | {"use_qk_norm": False},
    "glm5_next_text": lambda config: (
        _biased_router(config)
        | {
            "mhc": True,
            "mla_use_nope": True,
            "num_nextn_predict_layers": 0,
            "indexer_rope_interleave": True,
        }
    ),
    "glm_moe_dsa": _biased_router,
    "hy_v3": lambda config: (
        _first_dense(config)
        | {
            "expert_hidden_dim": config["moe_intermediate_size"],
            "route_norm": True,
            "qk_norm": True,
        }
    ),
    "kimi_k2": _biased_router,
    "kimi_linear": _kimi_linear,
    "lfm2": lambda config: dict.fromkeys(["block_dim", "conv_dim"], config["hidden_size"]),
    "mimo_v2_flash": _mimo,
    "minimax_m2": lambda config: (
        {"rotary_dim": config["head_dim"], "scoring_func": "sigmoid", "use_routing_bias": True}
    ),
    "qwen3_vl_moe_text": lambda _: {"norm_topk_prob": True},
    "qwen4_exp_text": lambda config: {"output_gate_type": config["hidden_act"]},
    "qwen4_exp_vision": lambda _: {"deepstack_visual_indexes": []},
    "step3p5": lambda _: dict.fromkeys(STEP_FLAGS, True),
}


def _completed(config: Json) -> Json:
    config = {k: _completed(v) if isinstance(v, dict) else v for k, v in config.items()}
    if config.get("model_type") not in KEYS:
        return config
    added = KEYS[config["model_type"]](config)
    return config | {key: value for key, value in added.items() if config.get(key) is None}


def add_release_keys(folder: Path) -> None:
    file = folder / "config.json"
    file.write_text(json.dumps(_completed(json.loads(file.read_text())), indent=2) + "\n")
