"""Tiny random models of each family that GGUF takes, with a tokenizer of single bytes."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Settings = dict[str, Any]

# It is longer than every window, and than the context that RoPE's scaling starts from.
PROMPT = "Pack my box with five dozen liquor jugs, then judge my vow: 3 + 4 = 7 (sphinx of quartz)!"

TEXT: Settings = {
    "vocab_size": 272,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 257,
}
HEAD = TEXT | {"head_dim": 32}
LOCAL: Settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}
QWEN: Settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
ROUTED: Settings = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
LATENT = (TEXT | ROUTED) | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 256,
    "q_lora_rank": 256,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
}
WINDOWS: Settings = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
MULTIPLIERS: Settings = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}


def rope(**settings: Any) -> Settings:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0} | settings}


def stretched(kind: str, **more: Any) -> Settings:
    return rope(rope_type=kind, factor=8.0, original_max_position_embeddings=32, **more)


DELTA_NET = (HEAD | rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.25)) | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
}
GEMMA_ROPES = {
    "full_attention": rope(rope_type="linear", factor=4.0)["rope_parameters"],
    "sliding_attention": rope(rope_theta=200.0)["rope_parameters"],
}

# A name is llama.cpp's architecture, and then a label. A value is a model type with its settings.
MODELS: dict[str, tuple[str, Settings]] = {
    "llama": ("llama", TEXT | {"tie_word_embeddings": True}),
    "llama+llama3": (
        "llama",
        HEAD
        | stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0)
        | {"attention_bias": True, "mlp_bias": True},
    ),
    "llama+mistral": ("mistral", TEXT | rope(rope_type="linear", factor=2.0)),
    "llama+mixtral": ("mixtral", TEXT | LOCAL | {"num_local_experts": 8}),
    "qwen2": ("qwen2", TEXT | stretched("yarn")),
    "qwen3": ("qwen3", HEAD | stretched("yarn", attention_factor=0.9)),
    "qwen3moe": ("qwen3_moe", HEAD | QWEN | {"norm_topk_prob": True}),
    "gemma3": (
        "gemma3_text",
        HEAD | WINDOWS | {"query_pre_attn_scalar": 32, "rope_parameters": GEMMA_ROPES},
    ),
    "granite": ("granite", TEXT | MULTIPLIERS),
    "granitemoe": ("granitemoe", TEXT | LOCAL | MULTIPLIERS),
    "deepseek2": ("deepseek_v3", LATENT | stretched("yarn", mscale=1.0, mscale_all_dim=1.0)),
    "deepseek2+lite": (
        "glm4_moe_lite",
        LATENT | {"q_lora_rank": None, "rms_norm_eps": 1e-6, "norm_topk_prob": False},
    ),
    "glm4moe": ("glm4_moe", HEAD | ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "gpt-oss": ("gpt_oss", HEAD | LOCAL | WINDOWS | stretched("yarn")),
    "qwen35": ("qwen3_5_text", DELTA_NET),
    "qwen35moe": ("qwen3_5_moe_text", DELTA_NET | QWEN | {"shared_expert_intermediate_size": 256}),
}


def byte_tokenizer() -> Any:
    spelled = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: number for number, text in enumerate([*spelled, "th"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


def build(name: str, folder: Path, dtype: Any = torch.float32, **changes: Any) -> Path:
    """No norm or bias is left even, and every layer has a gain of about 1."""
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.uniform_(-4, 1)
        elif tensor.ndim == 1 or key.endswith("bias"):
            tensor.add_(torch.randn_like(tensor), alpha=0.15)
        else:
            tensor.normal_(std=0.8 * min(tensor.shape[-1], 256) ** -0.5)
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def logit_error(folder: Path, logits: list[float]) -> float:
    """How far logits after `PROMPT` are from transformers', as a share of the largest."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([byte_tokenizer().encode(PROMPT).ids])).logits[0, -1]
    return float((torch.tensor(logits) - expected).abs().max() / expected.abs().max())
