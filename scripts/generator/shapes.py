"""Named configs: the dimensions of some public models, and a tiny model of each family."""

from generator.tensors import Config


def family(model_type: str, prefix: str, **settings: object) -> Config:
    return {
        "architectures": [f"{prefix}ForCausalLM"],
        "model_type": model_type,
        "dtype": "bfloat16",
        **settings,
    }


def decoder(model_type: str, prefix: str, **settings: object) -> Config:
    """By default it is tiny. Groups of 128 divide the inputs of every layer."""
    tiny = {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    }
    return family(model_type, prefix, **(tiny | settings))


def llama3(factor: float, **settings: object) -> Config:
    scaling = {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    return decoder(
        "llama",
        "Llama",
        vocab_size=128256,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rope_theta=500000.0,
        rope_scaling=scaling,
        **settings,
    )


# GLM's default special tokens lie outside a tiny vocabulary.
TINY_GLM: Config = {
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "pad_token_id": 0,
    "eos_token_id": 1,
}

TINY = [
    decoder("llama", "Llama"),
    decoder("mistral", "Mistral", sliding_window=None),
    decoder("qwen2", "Qwen2"),
    decoder("qwen3", "Qwen3", head_dim=32),
    decoder(
        "mixtral", "Mixtral", intermediate_size=256, num_local_experts=8, num_experts_per_tok=2
    ),
    decoder(
        "qwen3_moe",
        "Qwen3Moe",
        head_dim=32,
        moe_intermediate_size=256,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
    ),
    decoder("ernie4_5", "Ernie4_5", head_dim=32, use_bias=False),
    decoder(
        "ernie4_5_moe",
        "Ernie4_5_Moe",
        use_bias=False,
        moe_intermediate_size=256,
        moe_num_experts=8,
        moe_k=2,
        moe_num_shared_experts=1,
        moe_layer_start_index=1,
        moe_layer_end_index=-1,
        moe_layer_interval=1,
    ),
    decoder(
        "deepseek_v3",
        "DeepseekV3",
        num_key_value_heads=4,
        q_lora_rank=256,
        kv_lora_rank=128,
        qk_nope_head_dim=32,
        qk_rope_head_dim=16,
        v_head_dim=32,
        first_k_dense_replace=1,
        moe_intermediate_size=256,
        n_routed_experts=8,
        n_shared_experts=1,
        num_experts_per_tok=2,
        n_group=4,
        topk_group=2,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        num_nextn_predict_layers=0,
    ),
    decoder("glm", "Glm", **TINY_GLM),
    decoder("glm4", "Glm4", **TINY_GLM),
    decoder("gemma3_text", "Gemma3", head_dim=32, sliding_window=24, sliding_window_pattern=2),
    decoder(
        "granitemoe",
        "GraniteMoe",
        intermediate_size=256,
        num_local_experts=8,
        num_experts_per_tok=2,
        embedding_multiplier=2.0,
        attention_multiplier=0.15,
        residual_multiplier=0.4,
        logits_scaling=6.0,
    ),
    family(
        "gpt2",
        "GPT2",
        architectures=["GPT2LMHeadModel"],
        vocab_size=256,
        n_embd=128,
        n_layer=2,
        n_head=4,
        n_positions=1024,
        activation_function="gelu_new",
        layer_norm_epsilon=1e-5,
        bos_token_id=0,
        eos_token_id=0,
    ),
    family(
        "chatglm",
        "ChatGLM",
        architectures=["ChatGLMModel"],
        padded_vocab_size=256,
        hidden_size=128,
        ffn_hidden_size=384,
        num_layers=2,
        num_attention_heads=4,
        kv_channels=32,
        multi_query_attention=True,
        multi_query_group_num=2,
        seq_length=2048,
        layernorm_epsilon=1e-5,
        rmsnorm=True,
        post_layer_norm=True,
        add_qkv_bias=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
        tie_word_embeddings=False,
    ),
]

SHAPES = {f"tiny-{config['model_type']}": config for config in TINY}
SHAPES["llama-3.2-1b"] = llama3(
    32.0,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    tie_word_embeddings=True,
)
SHAPES["llama-3.1-405b"] = llama3(
    8.0, hidden_size=16384, intermediate_size=53248, num_hidden_layers=126, num_attention_heads=128
)
SHAPES["chatglm3-6b"] = SHAPES["tiny-chatglm"] | {
    "dtype": "float16",
    "padded_vocab_size": 65024,
    "hidden_size": 4096,
    "ffn_hidden_size": 13696,
    "num_layers": 28,
    "num_attention_heads": 32,
    "kv_channels": 128,
    "seq_length": 8192,
}
SHAPES["mixtral-8x7b"] = SHAPES["tiny-mixtral"] | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
}
SHAPES["qwen3-30b-a3b"] = SHAPES["tiny-qwen3_moe"] | {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
SHAPES["deepseek-v3"] = SHAPES["tiny-deepseek_v3"] | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
