"""Configs of tiny models of each family, as transformers takes them.

A name is a `model_type`, and then labels after plus signs. Windows, chunks, thresholds and budgets
are far shorter than the tests' samples. Between them, the entries of a family have each of its
optional features on and off.
"""

# Ids from 250 up are left for image and video markers.
TEXT = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEAD = TEXT | {"head_dim": 32}
BIASED = {"attention_bias": True}
UNTIED = {"tie_word_embeddings": False}
TIED = {"tie_word_embeddings": True}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
QWEN_SHARED = QWEN_MOE | {"shared_expert_intermediate_size": 128}
LOCAL_MOE = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 128}
ROUTED_MOE = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
}
GROUPED = {"n_group": 4, "topk_group": 2, "norm_topk_prob": False, "routed_scaling_factor": 1.7}
LATENT = (TEXT | ROUTED_MOE) | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
}
# With few heads, many keys would tie at a score of zero.
INDEXER = {"index_topk": 24, "index_head_dim": 32, "index_n_heads": 24}
# Only with this epsilon do transformers and GLM's engines agree on the latents' norms.
GLM_LATENT = LATENT | {"rms_norm_eps": 1e-6}
DELTA_NET = HEAD | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
KDA = {"linear_head_dim": 32, "linear_num_heads": 4}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 128,
    "layer_types": ["mamba", "attention"],
}
NEMOTRON = (HEAD | ROUTED_MOE) | {
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "ME*-",
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 1,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 128,
    "use_mamba_kernels": False,
    # transformers alone takes this for a floor at run time.
    "time_step_min": 1e-9,
}
GEMMA4 = (HEAD | SLIDING) | {
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 32,
}
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}
GEMMA4_SHARED = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
GEMMA4_K_IS_V = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 4.0,
}
LLAMA4 = (HEAD | LOCAL_MOE) | {
    "num_experts_per_tok": 1,
    "intermediate_size_mlp": 256,
    "attention_chunk_size": 48,
    "floor_scale": 32,
}
DEEPSEEK_V4 = {k: v for k, v in (TEXT | INDEXER).items() if k != "intermediate_size"} | {
    "num_key_value_heads": 1,
    "head_dim": 64,
    "q_lora_rank": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "o_groups": 2,
    "o_lora_rank": 64,
    "partial_rotary_factor": 0.25,
    "sliding_window": 16,
    "swiglu_limit": 1.5,
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
}
GLM5_NEXT = (LATENT | INDEXER | KDA) | {
    "qk_rope_head_dim": 0,
    "qk_nope_head_dim": 32,
    "index_kpool": 4,
    "swiglu_limit": 1.5,
    "layer_types": ["linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse"],
}
QWEN4 = (DELTA_NET | QWEN_SHARED) | {
    "hc_lowrank": 32,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 50,
    "heads_per_ngram": 2,
    "split_ngram_parts": 4,
    "eos_token_id": 7,
}
MINIMAX_M3 = (HEAD | LOCAL_MOE) | {
    "dense_intermediate_size": 256,
    "shared_intermediate_size": 128,
    "swiglu_limit": 1.5,
    "index_n_heads": 2,
    "index_head_dim": 32,
    "index_block_size": 8,
    "index_topk_blocks": 3,
    "layer_types": ["full_attention", "minimax_m3_sparse"],
    "mlp_layer_types": ["dense", "sparse"],
}
STEP = (HEAD | SLIDING) | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "share_expert_dim": 128,
    "mlp_layer_types": ["dense", "sparse"],
}
KIMI_LINEAR = {k: v for k, v in LATENT.items() if k != "n_routed_experts"} | (
    KDA | {"num_experts": 8, "layer_types": ["linear_attention", "full_attention"]}
)

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SIGLIP = TOWER | {"image_size": 8, "patch_size": 2}
PIXTRAL = SIGLIP | {"model_type": "pixtral", "head_dim": 16}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 2,
}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 16}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0]}


def rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | settings}


def yarn(**more):
    return rope(rope_type="yarn", factor=8.0, original_max_position_embeddings=32, **more)


def vision(text, tower, **more):
    return {"text_config": text, "vision_config": tower} | more


MISTRAL_YARN = {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
MROPE = rope(mrope_section=[8, 4, 4])
QUARTER_MROPE = rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.25)
QWEN35 = vision(DELTA_NET | QUARTER_MROPE, QWEN3_TOWER)
QWEN35_MOE = vision(DELTA_NET | QWEN_SHARED | QUARTER_MROPE, QWEN3_TOWER)
UNEVEN_SCAN = {
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 48,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_conv_kernel_dim": 3,
}
LONG_ROPE = rope(
    rope_type="longrope",
    partial_rotary_factor=0.75,
    short_factor=[1 + i / 10 for i in range(12)],
    long_factor=[1.0 + i for i in range(12)],
)
STEP_ROPES = {
    "full_attention": rope(rope_theta=5e4, partial_rotary_factor=0.5)["rope_parameters"],
    "sliding_attention": rope(rope_theta=300.0)["rope_parameters"],
}

# The first entry of each family stands for it in the tests of methods.
CONFIGS = {
    "llama": TEXT,
    "qwen3": HEAD,
    "qwen3_moe": HEAD | QWEN_MOE,
    "deepseek_v3": LATENT,
    "ernie4_5_moe": TEXT | {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 128},
    "qwen3_5": QWEN35,
    "qwen3_5_text": DELTA_NET | QUARTER_MROPE | UNEVEN_SCAN | BIASED | TIED,
    "qwen3_5_moe": QWEN35_MOE,
    "qwen3_5_moe+fused": QWEN35_MOE,
    "qwen3_next": DELTA_NET | QWEN_SHARED,
    "qwen3_next+other": (DELTA_NET | QWEN_SHARED | UNEVEN_SCAN)
    | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen4_exp": vision(QWEN4 | QUARTER_MROPE | NGRAMS, QWEN3_TOWER),
    "qwen4_exp+other": vision(
        QWEN4 | QUARTER_MROPE | {"hc_count": 3, "output_gate_type": "sigmoid"}, QWEN3_TOWER
    ),
    "qwen3_vl": vision(HEAD | MROPE, DEEPSTACK),
    "qwen3_vl_moe": vision(HEAD | QWEN_MOE | MROPE, DEEPSTACK),
    "qwen2_5_vl": vision(TEXT | MROPE, QWEN_TOWER | {"fullatt_block_indexes": [0]}),
    "qwen2_moe": TEXT | QWEN_SHARED,
    "qwen2_moe+other": (TEXT | QWEN_SHARED | SLIDING)
    | {"use_sliding_window": True, "qkv_bias": False, "decoder_sparse_step": 2},
    "gemma2": HEAD | SLIDING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 4.0},
    "gemma2+other": (HEAD | SLIDING | BIASED)
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma3": vision(HEAD | SLIDING, SIGLIP, mm_tokens_per_image=4),
    "gemma3_text": HEAD | SLIDING | {"final_logit_softcapping": 4.0},
    "gemma4": vision(
        GEMMA4,
        TOWER
        | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2}
        | {"position_embedding_size": 16},
    ),
    "gemma4_text": GEMMA4,
    "gemma4_text+moe": GEMMA4 | GEMMA4_MOE | GEMMA4_K_IS_V | {"hidden_size_per_layer_input": 0},
    "gemma4_text+shared": GEMMA4 | GEMMA4_SHARED | GEMMA4_MOE | BIASED | UNTIED,
    "gemma4_unified_text": HEAD | SLIDING | GEMMA4_K_IS_V | {"global_head_dim": 64},
    "gpt_oss": HEAD | LOCAL_MOE | SLIDING | {"swiglu_limit": 1.5},
    "gpt_oss+other": (HEAD | LOCAL_MOE | SLIDING | rope())
    | {"attention_bias": False, "swiglu_alpha": 1.2},
    "llama4": vision(
        LLAMA4 | {"no_rope_layer_interval": 2},
        SIGLIP
        | {"intermediate_size": 128, "vision_output_dim": 32}
        | {"projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "llama4_text": LLAMA4,
    "llama4_text+other": (LLAMA4 | BIASED)
    | {"use_qk_norm": False, "attn_temperature_tuning": False, "no_rope_layers": [0, 1]}
    | {"interleave_moe_layer_step": 2, "num_experts_per_tok": 2},
    "glm4_moe": HEAD | ROUTED_MOE,
    "glm4_moe+other": HEAD | ROUTED_MOE | GROUPED | BIASED | {"use_qk_norm": True},
    "glm4_moe_lite": GLM_LATENT,
    "glm_moe_dsa": GLM_LATENT | INDEXER,
    "glm_moe_dsa+shared": (GLM_LATENT | INDEXER | GROUPED)
    | {"num_hidden_layers": 4, "index_topk_pattern": "FSFS"},
    "glm5_next": vision(GLM5_NEXT, QWEN_TOWER),
    "glm5_next+other": vision(
        GLM5_NEXT
        | {"linear_lower_bound": None, "hc_mult": 2, "num_hidden_layers": 3}
        | {"layer_types": ["indexed_attention"] * 2 + ["linear_attention"]}
        | {"mlp_layer_types": ["sparse"] * 3, "index_topk_pattern": "FSF"},
        QWEN_TOWER,
    ),
    "deepseek_v32": LATENT | INDEXER | yarn(mscale=1.0, mscale_all_dim=1.0),
    "deepseek_v4+released": DEEPSEEK_V4,
    "deepseek_v4+released+window": DEEPSEEK_V4
    | {"layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2},
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v4+other": (DEEPSEEK_V4 | yarn())
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention"]}
    | {"mlp_layer_types": ["moe", "hash_moe"], "scoring_func": "sigmoid", "hc_mult": 3},
    "kimi_k25": vision(
        LATENT | {"model_type": "deepseek_v3"},
        TOWER | {"patch_size": 2, "pos_emb_height": 4, "pos_emb_width": 4},
        projection_hidden_size=32,
    ),
    "kimi_linear": KIMI_LINEAR | {"q_lora_rank": None},
    "kimi_linear+other": KIMI_LINEAR | GROUPED,
    "minimax_m2": HEAD | LOCAL_MOE | {"rotary_dim": 16},
    "minimax_m3_vl": vision(
        MINIMAX_M3 | rope(partial_rotary_factor=0.5), TOWER, projector_hidden_size=32
    ),
    "minimax_m3_vl+other": vision(
        MINIMAX_M3 | {"index_local_blocks": 0}, TOWER, projector_hidden_size=32
    ),
    "mistral3": vision(HEAD | {"model_type": "mistral"}, PIXTRAL, image_token_index=250),
    "ministral3": HEAD | yarn(**MISTRAL_YARN),
    "ministral3+other": HEAD | {"sliding_window": 16},
    "mistral3+mistral4": vision(
        LATENT | yarn(**MISTRAL_YARN) | {"model_type": "mistral4", "first_k_dense_replace": 0},
        PIXTRAL,
        image_token_index=250,
    ),
    "mistral4": LATENT | GROUPED | {"rope_interleave": False},
    "muse_glimmer": vision(
        HEAD | {"sliding_window": 16, "final_logit_softcapping": 1.0},
        TOWER,
        out_hidden_size=32,
        projector_hidden_size=32,
    ),
    "nemotron_h": NEMOTRON,
    "nemotron_h+latent": (NEMOTRON | GROUPED)
    | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 64, "n_groups": 2}
    | {"use_bias": True, "mlp_bias": True, "use_conv_bias": False},
    "step3p7": vision(
        STEP
        | {"num_sliding_attention_heads": 6, "rope_parameters": STEP_ROPES}
        | {"swiglu_limits": [0.0, 1.0], "swiglu_limits_shared": [0.7, 1.5]},
        SIGLIP,
    ),
    "step3p7+other": vision(STEP | BIASED | {"moe_router_scaling_factor": 2.0}, SIGLIP),
    "granite": TEXT | MULTIPLIERS | {"mlp_bias": True},
    "granitemoe": TEXT | LOCAL_MOE | MULTIPLIERS,
    "granitemoehybrid": TEXT | LOCAL_MOE | MAMBA | MULTIPLIERS,
    "granitemoehybrid+other": (TEXT | MAMBA)
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}
    | {"mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": [0.2, 0.9]},
    "phi3": TEXT | {"original_max_position_embeddings": 256, "sliding_window": 16},
    "phi3+long": TEXT | LONG_ROPE | {"original_max_position_embeddings": 64},
    "olmo2": TEXT,
    "olmo3": TEXT | SLIDING | BIASED,
    "smollm3": TEXT,
    "smollm3+other": TEXT
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 16},
    "smolvlm": vision(HEAD | {"model_type": "llama"}, SIGLIP, image_token_id=250, pad_token_id=0),
}


FAMILIES = list({name.split("+")[0]: name for name in reversed(CONFIGS)}.values())[::-1]
