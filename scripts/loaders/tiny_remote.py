"""Tiny checkpoints of the types that we calibrate and that transformers has no class for.

Each is a twin from transformers under the names of its own release. Only vLLM judges them.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from loaders import tiny_models
from loaders.overlay import Json
from loaders.tiny_layouts import Tensors

Checkpoint = tuple[Json, Tensors]

CHATGLM_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn.q_proj": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "mlp.gate_up_proj": "mlp.dense_h_to_4h",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}
CHATGLM_KEYS = {
    "dtype": "dtype",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
    "kv_channels": "head_dim",
    "multi_query_group_num": "num_key_value_heads",
    "padded_vocab_size": "vocab_size",
    "seq_length": "max_position_embeddings",
    "layernorm_epsilon": "rms_norm_eps",
    "add_qkv_bias": "attention_bias",
    "tie_word_embeddings": "tie_word_embeddings",
}


def _chatglm(config: Json, tensors: Tensors) -> Checkpoint:
    renamed = {}
    for name, tensor in tensors.items():
        if re.search(r"\.[kv]_proj\.", name):
            continue
        if ".q_proj." in name:
            tensor = torch.cat([tensors[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        for theirs, ours in CHATGLM_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = tensor
    own = {"architectures": ["ChatGLMModel"], "add_bias_linear": False}
    own |= dict.fromkeys(["multi_query_attention", "original_rope", "rmsnorm"], True)
    return own | {key: config[source] for key, source in CHATGLM_KEYS.items()}, renamed


def _step(config: Json, tensors: Tensors) -> Checkpoint:
    kept = {name: each for name, each in tensors.items() if name.startswith(("model.", "lm_head."))}
    return config["text_config"] | {"architectures": ["Step3p5ForCausalLM"]}, kept


TWINS: dict[str, tuple[str, Callable[[Json, Tensors], Checkpoint]]] = {
    "chatglm": ("glm", _chatglm),
    "kimi_k2": ("deepseek_v3", lambda config, tensors: (config, tensors)),
    "step3p5": ("step3p7", _step),
}


def build(name: str, folder: Path) -> None:
    twin, rewrite = TWINS[name]
    tiny_models.build(twin, folder)
    settings, weights = folder / "config.json", folder / "model.safetensors"
    config, tensors = rewrite(json.loads(settings.read_text()), load_file(weights))
    save_file(tensors, weights, {"format": "pt"})
    settings.write_text(json.dumps(config | {"model_type": name}, indent=2) + "\n")
