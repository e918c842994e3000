"""What the rules of `tiny_config` cannot tell about a model type, and the variants of each."""

from loaders.tiny_config import FIRST_MARKER, VOCABULARY, Settings


def text(settings: Settings) -> Settings:
    return {"text_config": settings}


def tower(**settings: object) -> Settings:
    return {"vision_config": settings}


def mrope(*sections: int, **more: object) -> Settings:
    """Rotation with three position axes, whose sections add up to half the rotated width."""
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


def layers(*kinds: str) -> Settings:
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


# A loader tells fused experts from transposed ones by shape, so none of them may be square.
NARROW: Settings = {"hidden_size": 128}
HYBRID = layers("linear_attention", "full_attention")
SLIDING = layers("sliding_attention", "full_attention") | {"sliding_window": 16}
FIRST_DENSE: Settings = {"mlp_layer_types": ["dense", "sparse"]}
MROPE = mrope(8, 12, 12)
QWEN3_VL = mrope(12, 10, 10, mrope_interleaved=True)
QWEN3_5 = mrope(3, 3, 2, partial_rotary_factor=0.25, mrope_interleaved=True)
DEEPSTACK = tower(deepstack_visual_indexes=[0])
WINDOWED = tower(fullatt_block_indexes=[1])
SAM: Settings = {"image_size": 64, "output_channels": 32, "global_attn_indexes": [1]}
QWEN4 = (
    QWEN3_5
    | NARROW
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 64, "hc_lowrank": 128}
    | {"indexer_budget": 64, "indexer_compress_ratio": 4, "eos_token_id": 2}
    | {"ple_layer_ids": [1], "ngram_vocab_size_base": 64, "split_ngram_parts": 2}
)
GEMMA4: Settings = {"global_head_dim": 128}
GEMMA4_EXPERTS = NARROW | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
GEMMA4_MOE = GEMMA4_EXPERTS | {
    "enable_moe_block": True,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
}
UNIFIED_TOWER = {"mm_embed_dim": 128, "output_proj_dims": 128, "mm_posemb_size": 16}
GEMMA4_DRAFT: Settings = {"backbone_hidden_size": 256, "num_centroids": 32}
GEMMA4_DRAFT_TEXT = GEMMA4 | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
SHARED_KV = layers(*2 * ["sliding_attention", "full_attention"]) | {"num_kv_shared_layers": 2}
GEMMA3N = SHARED_KV | {"intermediate_size": 256, "activation_sparsity_pattern": None}
COMPASS: Settings = {"rope_parameters": {"full_attention": QWEN3_VL["rope_parameters"]}}
MINIMAX_M3 = layers("full_attention", "minimax_m3_sparse") | FIRST_DENSE
MINIMAX_M3 |= {"index_n_heads": 2, "head_dim": 128, "index_head_dim": 128}
LLAMA4_ADAPTER = ["vision_output_dim", "projector_input_dim", "projector_output_dim"]
EMU3_TOKENS = ["image", "|extra_200|", "|image token|", "|image start|", "|image end|"]

SETTINGS: dict[str, Settings] = {
    "aria": text({"intermediate_size": 256}),
    "aria_text": {"intermediate_size": 256},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False}
    | {part: NARROW | {"hidden_size_global": 128} for part in ("encoder_config", "decoder_config")},
    "chameleon": {"vocabulary_map": {"<image>": FIRST_MARKER}},
    "cohere2_vision": {"alignment_intermediate_size": 256},
    "cohere_compass": text(COMPASS) | DEEPSTACK,
    "cohere_compass_text": COMPASS,
    "cosmos3_edge": text(QWEN3_VL),
    "cosmos3_omni": text(QWEN3_VL) | DEEPSTACK,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": text(FIRST_DENSE) | tower(sam_config=SAM | {"downsample_channels": [64, 128]}),
    "deepseek_v2": {"first_k_dense_replace": 1},
    "deepseek_v4": {
        "o_groups": 2,
        "partial_rotary_factor": 0.125,
        "head_dim": 512,
        "index_head_dim": 128,
    },
    "deepseek_vl_hybrid": {"high_res_vision_config": SAM},
    "diffusion_gemma": text(GEMMA4 | GEMMA4_EXPERTS) | {"canvas_length": 8},
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "emu3": {"vocabulary_map": {f"<{t}>": FIRST_MARKER + n for n, t in enumerate(EMU3_TOKENS)}},
    "ernie4_5_vl_moe": text(mrope(11, 11, 10) | {"moe_intermediate_size": [256, 128]}),
    "exaone4_5": WINDOWED,
    "falcon": {"ffn_hidden_size": 1024},
    "falcon_h1": {"mamba_d_ssm": 512},
    "flint": {"mlp_only_layers": [0]},
    "florence2": tower(
        depths=[1, 1, 1, 1], embed_dim=[32, 32, 64, 128], num_heads=[2] * 4, num_groups=[2] * 4
    ),
    "gemma3n": text(GEMMA3N),
    "gemma3n_text": GEMMA3N,
    "gemma4": text(GEMMA4) | tower(model_type="gemma4_vision"),
    "gemma4_assistant": GEMMA4_DRAFT | text(GEMMA4_DRAFT_TEXT | {"model_type": "gemma4_text"}),
    "gemma4_text": GEMMA4,
    "gemma4_unified": text(GEMMA4) | tower(model_type="gemma4_unified_vision", **UNIFIED_TOWER),
    "gemma4_unified_assistant": GEMMA4_DRAFT | text(GEMMA4 | {"num_kv_shared_layers": 2}),
    "gemma4_unified_text": GEMMA4,
    "glm4v_moe": text(mrope(4, 6, 6, partial_rotary_factor=0.5)),
    "glm5_next": text({"qk_nope_head_dim": 64}) | tower(projection_intermediate_size=256),
    "got_ocr2": tower(**SAM),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gpt_oss": NARROW,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]}
    | {"downsample_rate": "4/8"},
    "granitemoehybrid": HYBRID,
    "hunyuan_vl": text(mrope(8, 8, 8, 8)),
    "idefics2": {"perceiver_config": {"hidden_size": 256, "resampler_depth": 1}},
    "inkling_mm_model": text(FIRST_DENSE)
    | tower(patch_size=4)
    | {"audio_config": {"n_mel_bins": 4}},
    "inkling_text": FIRST_DENSE,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "intermediate_size": 256},
    "kimi_k25": {"projection_hidden_size": 128, "tie_word_embeddings": False},
    "laguna": SLIDING | {"num_attention_heads_per_layer": [4, 4]},
    "lfm2": layers("conv", "full_attention") | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": layers("conv", "full_attention"),
    "lfm2_vl": text(layers("conv", "full_attention") | {"block_auto_adjust_ff_dim": False}),
    "llama4": text(NARROW)
    | tower(intermediate_size=512, image_size=56, **dict.fromkeys(LLAMA4_ADAPTER, 128)),
    "llama4_text": NARROW,
    "longcat_flash": {"zero_expert_num": 2, "head_dim": 32},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl": text(MINIMAX_M3),
    "minimax_m3_vl_text": MINIMAX_M3,
    "mllama": text({"cross_attention_layers": [1]})
    | tower(
        num_global_layers=1, intermediate_layers_indices=[0], vision_output_dim=256, image_size=28
    ),
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}} | tower(image_size=[56, 56]),
    "muse_glimmer": {"out_hidden_size": 512},
    "muse_spark": {"out_hidden_size": 512}
    | text({"moe_hidden_size": 128})
    | {"audio_config": {"hidden_sizes": [32] * 4, "depths": [1] * 4, "num_hidden_layers": 4}},
    "nemotron_h_omni": {"vision_hidden_size": 128} | tower(max_img_size=224),
    "paddleocr_vl": text(MROPE),
    "phi4_multimodal": {
        "audio_config": dict.fromkeys(
            ["ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"], 128
        )
    },
    "pp_chart2table": tower(**SAM),
    "pp_formulanet": tower(**SAM, post_conv_mid_channels=32, post_conv_out_channels=128),
    "qwen2_5_omni_thinker": text(MROPE) | WINDOWED,
    "qwen2_5_vl": text(MROPE) | WINDOWED,
    "qwen2_vl": text(MROPE) | tower(hidden_size=256),
    "qwen3_5": text(QWEN3_5),
    "qwen3_5_moe": text(QWEN3_5 | NARROW),
    "qwen3_5_moe_text": QWEN3_5 | NARROW,
    "qwen3_5_text": QWEN3_5,
    "qwen3_omni_moe_thinker": text(QWEN3_VL)
    | DEEPSTACK
    | {"audio_config": {"downsample_hidden_size": 32}},
    "qwen3_vl": text(QWEN3_VL) | DEEPSTACK,
    "qwen3_vl_moe": text(QWEN3_VL | NARROW) | DEEPSTACK,
    "qwen4_exp": text(QWEN4),
    "qwen4_exp_text": QWEN4,
    "recurrent_gemma": {"lru_width": 256, "block_types": ["recurrent", "attention"]},
    "reformer": {"is_decoder": True, "attn_layers": ["local", "lsh"]},
    "roc_bert": {"pronunciation_vocab_size": VOCABULARY, "shape_vocab_size": VOCABULARY},
    "shieldgemma2": {"yes_token_index": 3, "no_token_index": 4},
    "step3p7": text(SLIDING | FIRST_DENSE | NARROW) | tower(mlp_ratio=2.0, image_size=56),
    "unlimited_ocr": tower(sam_config=SAM | {"downsample_channels": [64, 128]}),
    "xlstm": {"ffn_proj_factor": 2.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": 2 * ["linear_attention", "hybrid"]},
}

# Each adds to the settings of its type. Three labels also change the files: `fused` stores experts
# as transformers holds them, `mtp` adds a multi-token prediction layer, and `kimi_k2` is the type
# that releases give the language model.
VARIANTS: dict[str, Settings] = {
    "deepseek_v3+mtp": {"num_nextn_predict_layers": 1},
    "doge+moe": {"is_moe": True, "num_experts": 16},
    "gemma4+audio": {"audio_config": {"model_type": "gemma4_audio", "output_proj_dims": 128}},
    "gemma4+moe": text(GEMMA4_MOE),
    "gemma4_text+moe": GEMMA4_MOE,
    "gemma4_text+shared_kv": SHARED_KV,
    "glm4_moe+mtp": {"num_nextn_predict_layers": 1},
    "granitemoehybrid+dense": {"num_local_experts": 0, "num_experts_per_tok": 0},
    "kimi_k25+kimi_k2": {},
    "mistral3+mistral4": text({"model_type": "mistral4"}),
    "nemotron_h+latent": {"moe_latent_size": 128},
    "nemotron_h+mtp": {"num_nextn_predict_layers": 1},
    "qwen3_5+mtp": {},
    "qwen3_5_moe+fused": {},
    "qwen3_5_moe+fused+mtp": {},
    "qwen3_5_moe+mtp": {},
    "qwen3_next+mtp": {},
    "qwen3_vl_moe+fused": {},
    "qwen4_exp+fused": {},
}

# Types that users bring as something other than a causal or an image-text model.
AUTO_CLASSES = {
    "bert": "AutoModelForMaskedLM",
    "modernbert": "AutoModelForMaskedLM",
    "mt5": "AutoModelForSeq2SeqLM",
    "openai_privacy_filter": "AutoModelForTokenClassification",
    "shieldgemma2": "AutoModelForImageClassification",
    "t5": "AutoModelForSeq2SeqLM",
    "whisper": "AutoModelForSpeechSeq2Seq",
}

# These need images, or like the drafts of Gemma 4, another model's hidden states.
NEED_MORE_THAN_TEXT = {
    "blip",
    "blip-2",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "idefics",
    "instructblip",
    "instructblipvideo",
    "kosmos-2",
    "pi0",
    "pix2struct",
    "pp_formulanet",
    "udop",
    "vision-encoder-decoder",
}
