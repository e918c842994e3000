"""Shrinks the default config of a model type, by rules on the names of its keys.

The sizes let groups of 128 and two tensor-parallel ranks divide a decoder's layers.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import transformers

Settings = dict[str, Any]

VOCABULARY = 256
# Ids from here up are left for the markers of images, video and audio.
FIRST_MARKER = 224


def sizes(*rules: tuple[int, str]) -> dict[str, int]:
    return {key: size for size, keys in rules for key in keys.split()}


WIDTH_KEYS = "hidden_size d_model n_embd embed_dim emb_dim embedding_dim"
MLP_KEYS = """intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff dff dim_ff d_inner
    mlp_dim ffn_hidden_size feed_forward_size dense_intermediate_size intermediate_size_mlp"""
HEAD_COUNT_KEYS = """num_attention_heads num_heads n_head n_heads attention_heads
    encoder_attention_heads decoder_attention_heads num_encoder_attention_heads
    num_decoder_attention_heads swa_num_attention_heads num_sliding_attention_heads"""
HEAD_SIZE_KEYS = "head_dim d_kv d_head dim_head kv_channels attention_head_size swa_head_dim"
DEPTH_KEYS = """num_hidden_layers num_layers n_layer n_layers layers depth num_blocks
    encoder_layers decoder_layers num_encoder_layers num_decoder_layers"""
# Widths of what a tower or a projector hands to the decoder.
DECODER_WIDTH_KEYS = "out_hidden_size text_hidden_size output_dim word_embed_proj_dim"

DECODER = sizes(
    (VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input"),
    (256, WIDTH_KEYS),
    (512, MLP_KEYS),
    (4, HEAD_COUNT_KEYS),
    (2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads"),
    (64, HEAD_SIZE_KEYS + " query_pre_attn_scalar"),
    (32, "rotary_dim"),
    (512, "n_positions n_ctx max_seq_len"),
    (128, "hidden_size_per_layer_input embedding_size projection_dim projector_hidden_size"),
    # Mixtures of experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts"),
    (1, "n_group topk_group num_expert_group"),
    (256, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size"),
    (256, "shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim"),
    # Latent attention and indexers
    (128, "q_lora_rank kv_lora_rank o_lora_rank"),
    (32, "qk_rope_head_dim qk_nope_head_dim"),
    (64, "v_head_dim qk_head_dim index_head_dim"),
    (4, "index_n_heads"),
    # Linear attention and Mamba
    (64, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (2, "linear_num_key_heads n_groups mamba_n_groups"),
    (4, "linear_num_heads linear_num_value_heads"),
    (8, "mamba_n_heads mamba_num_heads"),
    (64, "mamba_d_head mamba_head_dim"),
    (32, "mamba_d_state ssm_state_size state_size time_step_rank mamba_dt_rank"),
    (16, "chunk_size mamba_chunk_size"),
)
TOWER = DECODER | sizes(
    (128, WIDTH_KEYS + " encoder_hidden_size"),
    (256, MLP_KEYS),
    (32, HEAD_SIZE_KEYS),
    (4, "num_key_value_heads"),
    (16, "num_position_embeddings position_embedding_size"),
    (4, "pos_emb_height pos_emb_width"),
    # Image tokenizers
    (32, "base_channels latent_channels"),
    (256, "codebook_size num_embeddings"),
    (1, "num_res_blocks"),
)
# A default of 1 is a trait of the type, such as multi-query attention.
KEPT_AT_ONE = {"num_key_value_heads", "num_experts_per_tok", "n_groups", "mamba_n_groups"}
# Some types have no default for these, and cannot run without one.
NEVER_UNSET = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
DECODER_CONFIGS = {"text_config", "decoder", "decoder_config"}
COMMON_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tiny_config(model_type: str, settings: Settings) -> Any:
    """Returns a small config. `settings` overrule the rules, in sub-configs too."""
    # A sub-config of another type replaces the default one, which need not be valid.
    parts = {k: v for k, v in settings.items() if isinstance(v, dict) and "model_type" in v}
    default = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(parts))
    width = settings.get("text_config", settings).get("hidden_size", DECODER["hidden_size"])
    shared = dict.fromkeys(DECODER_WIDTH_KEYS.split(), width)
    markers = itertools.count(FIRST_MARKER)
    return type(default)(**shrink(default, DECODER, shared, copy.deepcopy(settings), markers))


def shrink(
    default: Any, rules: dict[str, int], shared: Settings, given: Settings, markers: Iterator[int]
) -> Settings:
    """Returns the arguments that make a small config of the same class as `default`."""
    values = arguments_of(default)
    wanted_sizes = rules | shared
    small = fewer_layers(values)
    for key, value in values.items():
        if key in KEPT_AT_ONE and value == 1:
            continue
        if key in wanted_sizes and (type(value) is int and value > 0 or key in NEVER_UNSET):
            small[key] = wanted_sizes[key]
        elif key.endswith(("token_id", "token_index")) and is_beyond_vocabulary(value):
            small[key] = COMMON_TOKENS[key] if key in COMMON_TOKENS else next(markers)
    if "kv_lora_rank" in values:
        small["num_key_value_heads"] = small["num_attention_heads"]
        small.pop("head_dim", None)
    if "num_experts_per_tok" in values and "moe_intermediate_size" not in values:
        small |= dict.fromkeys(small.keys() & MLP_KEYS.split(), rules["moe_intermediate_size"])

    for key in default.sub_configs:
        part, wanted = getattr(default, key, None), given.get(key, {})
        if "model_type" in wanted:
            part = transformers.AutoConfig.for_model(wanted["model_type"])
        if part is None:
            continue
        part_rules = DECODER if key in DECODER_CONFIGS else TOWER
        given[key] = own_settings(part) | shrink(part, part_rules, shared, wanted, markers)
    return small | given


def arguments_of(config: Any) -> Settings:
    """Returns the arguments of a config's class, each with its value in `config`."""
    stored = config.to_dict()
    keys = {f.name: config.attribute_map.get(f.name, f.name) for f in dataclasses.fields(config)}
    return {key: stored[alias] for key, alias in keys.items() if alias in stored}


def own_settings(part: Any) -> Settings:
    """Returns what a parent config sets in this sub-config, and its type."""
    plain = arguments_of(type(part)())
    changed = {key: value for key, value in arguments_of(part).items() if plain.get(key) != value}
    return changed | {"model_type": part.model_type}


def is_beyond_vocabulary(ids: Any) -> bool:
    ids = ids if isinstance(ids, list) else [ids]
    return any(isinstance(token, int) and token >= FIRST_MARKER for token in ids)


def fewer_layers(values: Settings) -> Settings:
    """Keeps two layers, or as many as it takes to have one of each kind."""
    small: Settings = {key: 2 for key in DEPTH_KEYS.split() if type(values.get(key)) is int}
    depth = next((values[key] for key in small), 0)
    lists = {k: v for k, v in values.items() if isinstance(v, list) and len(v) == depth > 3}
    lists = {key: value for key, value in lists.items() if value != list(range(depth))}
    dense_keys = [k for k in ("first_k_dense_replace", "num_dense_layers") if values.get(k)]
    dense = values[dense_keys[0]] if dense_keys else 0

    kept: list[int] = []
    seen: set[tuple[str, str]] = set()
    for layer in range(depth):
        kinds = {(key, repr(value[layer])) for key, value in lists.items()}
        kinds.add(("dense", repr(layer < dense)))
        if not kinds <= seen and len(kept) < 4:
            kept.append(layer)
            seen |= kinds
    if len(kept) == 1:
        kept.append(min(1, depth - 1))

    small = dict.fromkeys(small, len(kept))
    small |= {key: [value[layer] for layer in kept] for key, value in lists.items()}
    return small | dict.fromkeys(dense_keys, sum(layer < dense for layer in kept))
