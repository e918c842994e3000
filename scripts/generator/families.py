"""The tensors that each family's config calls for, under their names on disk."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from generator.tensors import Config, GeneratorError, Tensor, bias, embedding, linear, norm

Tensors = Iterator[Tensor]

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

# The values of keys that a config may leave out, where they are not the usual false or none.
DECODER_DEFAULTS: dict[str, Config] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "mixtral": {"num_key_value_heads": 8},
    "qwen3_moe": {"num_key_value_heads": 4, "decoder_sparse_step": 1},
    "ernie4_5": {"num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": True},
    "ernie4_5_moe": {
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
    },
    "deepseek_v3": {"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3},
    "glm": {"num_key_value_heads": 2, "head_dim": 128, "attention_bias": True},
    "glm4": {"num_key_value_heads": 2, "head_dim": 128, "attention_bias": True},
    "gemma3_text": {"num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True},
    "granitemoe": {},
}


class Decoder:
    """The families that keep Llama's names."""

    def __init__(self, config: Config, fused_experts: bool) -> None:
        self.family: str = config["model_type"]
        self.config = DECODER_DEFAULTS[self.family] | config
        self.fused_experts = fused_experts
        self.hidden: int = config["hidden_size"]
        self.blocks: int = config["num_hidden_layers"]
        self.vocabulary: int = config["vocab_size"]

    def has(self, *keys: str) -> bool:
        return any(self.config.get(key) for key in keys)

    def attention(self, at: str) -> Tensors:
        heads = self.config["num_attention_heads"]
        width = self.config.get("head_dim") or self.hidden // heads
        keys = (self.config.get("num_key_value_heads") or heads) * width
        biased = self.has("attention_bias", "use_bias") or self.family == "qwen2"
        for name, rows in {"q": heads * width, "k": keys, "v": keys}.items():
            yield from linear(f"{at}.{name}_proj", rows, self.hidden, biased)
        biased = biased and self.family not in ("qwen2", "glm", "glm4")
        yield from linear(f"{at}.o_proj", self.hidden, heads * width, biased)
        if self.family in ("qwen3", "qwen3_moe", "gemma3_text"):
            yield from norm(f"{at}.q_norm", width) + norm(f"{at}.k_norm", width)

    def latent_attention(self, at: str) -> Tensors:
        config, biased = self.config, self.has("attention_bias")
        heads, values = config["num_attention_heads"], config["v_head_dim"]
        plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        if rank := config["q_lora_rank"]:
            yield from linear(f"{at}.q_a_proj", rank, self.hidden, biased)
            yield from norm(f"{at}.q_a_layernorm", rank)
            yield from linear(f"{at}.q_b_proj", heads * (plain + rotary), rank)
        else:
            yield from linear(f"{at}.q_proj", heads * (plain + rotary), self.hidden)
        rank = config["kv_lora_rank"]
        yield from linear(f"{at}.kv_a_proj_with_mqa", rank + rotary, self.hidden, biased)
        yield from norm(f"{at}.kv_a_layernorm", rank)
        yield from linear(f"{at}.kv_b_proj", heads * (plain + values), rank)
        yield from linear(f"{at}.o_proj", self.hidden, heads * values, biased)

    def mlp(
        self, at: str, width: int, biased: bool, names: tuple[str, str, str] = PROJECTIONS
    ) -> Tensors:
        gate, up, down = names
        if self.family in ("glm", "glm4"):
            yield from linear(f"{at}.gate_up_proj", 2 * width, self.hidden, biased)
        else:
            yield from linear(f"{at}.{gate}", width, self.hidden, biased)
            yield from linear(f"{at}.{up}", width, self.hidden, biased)
        yield from linear(f"{at}.{down}", self.hidden, width, biased)

    def expert_count(self, index: int) -> int:
        """Returns 0 for a dense block."""
        config, count = self.config, 0
        if self.family in ("mixtral", "granitemoe"):
            count = config["num_local_experts"]
        elif self.family == "qwen3_moe":
            listed = index in (config.get("mlp_only_layers") or [])
            if not listed and (index + 1) % config["decoder_sparse_step"] == 0:
                count = config.get("num_local_experts") or config["num_experts"]
        elif self.family == "ernie4_5_moe":
            first, last = config["moe_layer_start_index"], config["moe_layer_end_index"]
            within = first <= index <= (self.blocks if last == -1 else last)
            if within and (index + 1) % config["moe_layer_interval"] == 0:
                count = config["moe_num_experts"]
        elif self.family == "deepseek_v3" and index >= config["first_k_dense_replace"]:
            count = config["n_routed_experts"]
        return count

    def routed_experts(self, block: str, count: int) -> Tensors:
        at, names, key = f"{block}.mlp", PROJECTIONS, "moe_intermediate_size"
        if self.family == "mixtral":
            at, names, key = f"{block}.block_sparse_moe", ("w1", "w3", "w2"), "intermediate_size"
        width = self.config[key]
        [router] = linear(f"{at}.gate", count, self.hidden, quantizable=False)
        experts = [list(self.mlp(f"{at}.experts.{e}", width, False, names)) for e in range(count)]
        if not self.fused_experts:
            yield router
            yield from (tensor for expert in experts for tensor in expert)
            return
        yield replace(router, name=f"{block}.mlp.gate.weight", stands_for=(router.name,))
        for name, members in {"gate_up_proj": slice(0, 2), "down_proj": slice(2, 3)}.items():
            parts = [tensor for expert in experts for tensor in expert[members]]
            rows, columns = parts[0].shape
            yield replace(
                parts[0],
                name=f"{block}.mlp.experts.{name}",
                shape=(count, len(parts) // count * rows, columns),
                stands_for=tuple(part.name for part in parts),
            )

    def granite_experts(self, block: str, count: int) -> Tensors:
        at, width = f"{block}.block_sparse_moe", self.config["intermediate_size"]
        yield from linear(f"{at}.router.layer", count, self.hidden, quantizable=False)
        yield Tensor(
            f"{at}.input_linear.weight", (count, 2 * width, self.hidden), self.hidden**-0.5
        )
        yield Tensor(f"{at}.output_linear.weight", (count, self.hidden, width), width**-0.5)

    def mixture(self, block: str, count: int) -> Tensors:
        experts = self.granite_experts if self.family == "granitemoe" else self.routed_experts
        yield from experts(block, count)
        # The corrections are small beside the scores, so that no expert is starved.
        correction, shared = "e_score_correction_bias", 0
        if self.family == "ernie4_5_moe":
            name = f"{block}.mlp.moe_statics.{correction}"
            yield Tensor(name, (1, count), 0.1 / count, dtype="F32")
            shared = self.config["moe_num_shared_experts"]
        elif self.family == "deepseek_v3":
            yield Tensor(f"{block}.mlp.gate.{correction}", (count,), 0.01, dtype="F32")
            shared = self.config["n_shared_experts"]
        if shared:
            width = shared * self.config["moe_intermediate_size"]
            yield from self.mlp(f"{block}.mlp.shared_experts", width, self.has("use_bias"))

    def block(self, at: str, experts: int) -> Tensors:
        norms = ["input", "post_attention"]
        norms += ["post_self_attn", "post_mlp"] if self.family == "glm4" else []
        norms += ["pre_feedforward", "post_feedforward"] if self.family == "gemma3_text" else []
        for name in norms:
            yield from norm(f"{at}.{name}_layernorm", self.hidden)
        attention = self.latent_attention if self.family == "deepseek_v3" else self.attention
        yield from attention(f"{at}.self_attn")
        if experts:
            yield from self.mixture(at, experts)
        else:
            biased = self.has("mlp_bias", "use_bias")
            yield from self.mlp(f"{at}.mlp", self.config["intermediate_size"], biased)

    def prediction_layer(self, number: int) -> Tensors:
        hidden = self.hidden
        if self.family == "deepseek_v3":
            at = f"model.layers.{self.blocks + number}"
            yield from self.block(at, self.expert_count(self.blocks + number))
            yield from embedding(f"{at}.embed_tokens", self.vocabulary, hidden)
            for name in ("enorm", "hnorm", "shared_head.norm"):
                yield from norm(f"{at}.{name}", hidden)
            yield from linear(f"{at}.eh_proj", hidden, 2 * hidden, quantizable=False)
            yield from linear(f"{at}.shared_head.head", self.vocabulary, hidden, quantizable=False)
        elif self.family == "ernie4_5_moe":
            yield from self.block(f"model.mtp_block.{number}", experts=0)
            for name in ("emb", "hidden"):
                yield from norm(f"model.mtp_{name}_norm.{number}", hidden)
            yield from linear(f"model.mtp_linear_proj.{number}", hidden, 2 * hidden)

    def tensors(self) -> Tensors:
        yield from embedding("model.embed_tokens", self.vocabulary, self.hidden)
        for index in range(self.blocks):
            yield from self.block(f"model.layers.{index}", self.expert_count(index))
        yield from norm("model.norm", self.hidden)
        if not self.has("tie_word_embeddings"):
            yield from linear("lm_head", self.vocabulary, self.hidden, quantizable=False)
        if self.family == "ernie4_5_moe" and self.has("use_bias"):
            yield bias("lm_head", self.vocabulary)
        for number in range(self.config.get("num_nextn_predict_layers") or 0):
            yield from self.prediction_layer(number)


def gpt2(config: Config) -> Tensors:
    hidden, vocabulary = config["n_embd"], config["vocab_size"]
    inner = config.get("n_inner") or 4 * hidden
    layers = {
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "mlp.c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    yield from embedding("transformer.wte", vocabulary, hidden)
    yield from embedding("transformer.wpe", config["n_positions"], hidden, deviation=0.25)
    for index in range(config["n_layer"]):
        at = f"transformer.h.{index}"
        yield from norm(f"{at}.ln_1", hidden, biased=True) + norm(f"{at}.ln_2", hidden, biased=True)
        for name, (inputs, outputs) in layers.items():
            yield Tensor(f"{at}.{name}.weight", (inputs, outputs), inputs**-0.5)
            yield bias(f"{at}.{name}", outputs)
    yield from norm("transformer.ln_f", hidden, biased=True)
    if not config.get("tie_word_embeddings", True):
        yield from linear("lm_head", vocabulary, hidden, quantizable=False)


def chatglm(config: Config) -> Tensors:
    hidden, inner = config["hidden_size"], config["ffn_hidden_size"]
    heads, width = config["num_attention_heads"], config["kv_channels"]
    groups = config["multi_query_group_num"] if config.get("multi_query_attention") else heads
    biased, norm_biased = config.get("add_bias_linear", False), not config.get("rmsnorm", True)
    vocabulary = vocabulary_size(config)

    yield from embedding("transformer.embedding.word_embeddings", vocabulary, hidden)
    frequencies = tuple(10000 ** (-4 * pair / width) for pair in range(width // 4))
    yield Tensor("transformer.rotary_pos_emb.inv_freq", (width // 4,), 0, values=frequencies)
    for index in range(config["num_layers"]):
        at = f"transformer.encoder.layers.{index}"
        yield from norm(f"{at}.input_layernorm", hidden, norm_biased)
        rows, qkv_biased = (heads + 2 * groups) * width, biased or config.get("add_qkv_bias", False)
        yield from linear(f"{at}.self_attention.query_key_value", rows, hidden, qkv_biased)
        yield from linear(f"{at}.self_attention.dense", hidden, heads * width, biased)
        yield from norm(f"{at}.post_attention_layernorm", hidden, norm_biased)
        yield from linear(f"{at}.mlp.dense_h_to_4h", 2 * inner, hidden, biased)
        yield from linear(f"{at}.mlp.dense_4h_to_h", hidden, inner, biased)
    if config.get("post_layer_norm", True):
        yield from norm("transformer.encoder.final_layernorm", hidden, norm_biased)
    yield from linear("transformer.output_layer", vocabulary, hidden, quantizable=False)


OTHER_FAMILIES: dict[str, Callable[[Config], Tensors]] = {"gpt2": gpt2, "chatglm": chatglm}
FAMILIES = (*DECODER_DEFAULTS, *OTHER_FAMILIES)


def vocabulary_size(config: Config) -> int:
    return int(config.get("padded_vocab_size") or config["vocab_size"])


def tensors_of(config: Config, fused_experts: bool = False) -> list[Tensor]:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise GeneratorError(f"model_type is {family!r}; use one of {', '.join(FAMILIES)}")
    try:
        if family in OTHER_FAMILIES:
            tensors = list(OTHER_FAMILIES[family](config))
        else:
            tensors = list(Decoder(config, fused_experts).tensors())
    except KeyError as error:
        raise GeneratorError(f"a {family} config needs {error}; add it with --set") from None
    except (TypeError, ZeroDivisionError) as error:
        raise GeneratorError(f"the config's sizes must be positive integers ({error})") from None
    for tensor in tensors:
        if not all(isinstance(size, int) and size > 0 for size in tensor.shape):
            raise GeneratorError(f"the config gives {tensor.name} the shape {list(tensor.shape)}")
    return tensors
