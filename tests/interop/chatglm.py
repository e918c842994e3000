"""ChatGLM3 checkpoints, and their twins under the names of transformers' Glm."""

import torch

from mixtures import GLM
from tiny_models import random_tensors, read_json, read_tensors, write_checkpoint

CONFIG = {
    "architectures": ["ChatGLMModel"],
    "model_type": "chatglm",
    "num_layers": GLM["num_hidden_layers"],
    "hidden_size": GLM["hidden_size"],
    "ffn_hidden_size": GLM["intermediate_size"],
    "num_attention_heads": GLM["num_attention_heads"],
    "kv_channels": GLM["head_dim"],
    "multi_query_attention": True,
    "multi_query_group_num": GLM["num_key_value_heads"],
    "padded_vocab_size": GLM["vocab_size"],
    "seq_length": GLM["max_position_embeddings"],
    "layernorm_epsilon": GLM["rms_norm_eps"],
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_qkv_bias": True,
    "add_bias_linear": False,
    "apply_query_key_layer_scaling": True,
    "apply_residual_connection_post_layernorm": False,
    "tie_word_embeddings": False,
}
FUSED = "self_attention.query_key_value"
INV_FREQ = "transformer.rotary_pos_emb.inv_freq"
NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn.o_proj": "self_attention.dense",
    "mlp.gate_up_proj": "mlp.dense_h_to_4h",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}


def write_chatglm(folder, **settings):
    config, tensors = CONFIG | settings, {}
    glm = random_tensors(_glm_config(config))
    for name, tensor in glm.items():
        if ".k_proj" in name or ".v_proj" in name:
            continue
        if ".q_proj" in name:
            tensor = torch.cat([glm[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        for theirs, ours in (NAMES | {"self_attn.q_proj": FUSED}).items():
            name = name.replace(theirs, ours)
        tensors[name] = tensor
    # As released, this leaves out rope_ratio, and the model never reads it.
    pairs = config["kv_channels"] // 4
    tensors[INV_FREQ] = 10000 ** -(torch.arange(pairs) / pairs)
    return write_checkpoint(folder, config, tensors, dtype_key="torch_dtype")


def _glm_config(config):
    return GLM | {
        "rope_theta": 10000.0 * config.get("rope_ratio", 1),
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["ffn_hidden_size"],
        "num_attention_heads": config["num_attention_heads"],
        "head_dim": config["kv_channels"],
        "num_key_value_heads": config["multi_query_group_num"],
    }


def as_glm(tensors, config=CONFIG):
    """Renames, and cuts the fused q, k and v apart by rows. Packed weights may be among them."""
    heads = [config["num_attention_heads"], *[config["multi_query_group_num"]] * 2]
    rows, mapped = [count * config["kv_channels"] for count in heads], {}
    for name, tensor in tensors.items():
        for theirs, ours in NAMES.items():
            name = name.replace(ours, theirs)
        if FUSED in name:
            if name.endswith("weight_shape"):
                parts = [tensor.new_tensor([count, tensor[1]]) for count in rows]
            else:
                parts = tensor.split(rows)
            for letter, part in zip("qkv", parts, strict=True):
                mapped[name.replace(FUSED, f"self_attn.{letter}_proj")] = part.clone()
        elif name != INV_FREQ:
            mapped[name] = tensor
    return mapped


def glm_twin(folder):
    """Writes a source or an output again, beside it, so that transformers can load it."""
    config, tensors = read_json(folder / "config.json"), read_tensors(folder)
    twin = _glm_config(config)
    if quantization := config.get("quantization_config"):
        assert NAMES["lm_head"] in quantization["ignore"]
        twin["quantization_config"] = quantization | {"ignore": ["lm_head"]}
    mapped = as_glm(tensors, config)
    # The first tensor decides the type that the config states.
    mapped = {"model.norm.weight": mapped["model.norm.weight"]} | mapped
    return write_checkpoint(folder.with_name(f"{folder.name}-as-glm"), twin, mapped)
