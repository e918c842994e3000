"""Tiny mixtures of experts and their relatives, and transformers as the judge of their experts.

Modules go by their names on disk, where each expert has three matrices.
"""

import json
import re
from collections import defaultdict

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import judge
from tiny_models import VOCABULARY, decoder_config, random_rows, random_tensors, write_checkpoint

EXPERTS = r"re:.*\.experts\."
GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 16}}
STATIC = {"quantize": {"scheme": "FP8"}}
EVERY_REFINEMENT = {
    "calibration": {"held_out": 0.25},
    "smooth": {"method": "awq"},
    "correct": {},
    "prune": {"method": "sparsegpt", "sparsity": 0.3, "passes": 1, "owl": {}},
    "quantize": {"method": "gptq", "scales": "hessian", "passes": 1},
    "keep": ["masks", "hessians"],
}


def _config(family, model_type, **settings):
    return decoder_config(family, model_type=model_type, pad_token_id=0, eos_token_id=0) | settings


MIXTRAL = _config("Mixtral", "mixtral", num_local_experts=5, num_experts_per_tok=2)
QWEN3_MOE = _config(
    "Qwen3Moe",
    "qwen3_moe",
    head_dim=32,
    num_experts=5,
    num_experts_per_tok=2,
    moe_intermediate_size=48,
    norm_topk_prob=True,
)
ERNIE = _config("Ernie4_5", "ernie4_5", head_dim=32, use_bias=False)
ERNIE_MOE = _config(
    "Ernie4_5_Moe",
    "ernie4_5_moe",
    moe_num_experts=5,
    moe_k=2,
    moe_intermediate_size=48,
    moe_num_shared_experts=2,
    moe_layer_start_index=1,
)
DEEPSEEK = _config(
    "DeepseekV3",
    "deepseek_v3",
    num_key_value_heads=4,
    q_lora_rank=48,
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    qk_rope_head_dim=8,
    v_head_dim=12,
    n_routed_experts=9,
    n_group=3,
    topk_group=2,
    num_experts_per_tok=3,
    n_shared_experts=2,
    moe_intermediate_size=32,
    first_k_dense_replace=1,
    routed_scaling_factor=1.7,
)
GLM = _config("Glm", "glm", head_dim=32, attention_bias=True)
GLM4 = _config("Glm4", "glm4", head_dim=32, attention_bias=True)
MIXTURES = {each["model_type"]: each for each in (MIXTRAL, QWEN3_MOE, ERNIE_MOE, DEEPSEEK)}


def is_expert(name):
    return ".experts." in name


def expert_of(module):
    return module.rpartition(".")[0]


def _expert_modules(model_type, experts, index):
    """The names on disk of an expert's gate, up and down."""
    if model_type == "mixtral":
        experts = experts.replace(".mlp.", ".block_sparse_moe.")
        return [f"{experts}.{index}.{leaf}" for leaf in ("w1", "w3", "w2")]
    return [f"{experts}.{index}.{leaf}_proj" for leaf in ("gate", "up", "down")]


def fused_tensors(config, dtype=torch.float32):
    """Random values under the names that transformers has in memory, with 3-D experts."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**json.loads(json.dumps(config)))
        )
    tensors, generator = random_tensors(config), torch.Generator().manual_seed(2)
    for name, blank in skeleton.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            # Enough to change many choices, and too little to starve an expert.
            tensors[name] = 0.03 * torch.randn(blank.shape, generator=generator)
        elif blank.ndim == 3:
            tensors[name] *= (blank.shape[1] / blank.shape[2]) ** 0.5
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def _as_released(model_type, tensors):
    """Views of `tensors`, so that writing to one changes the model."""
    released = {}
    for name, tensor in tensors.items():
        parent, _, leaf = name.rpartition(".")
        if tensor.ndim == 3:
            for index, matrix in enumerate(tensor):
                gate, up, down = _expert_modules(model_type, parent, index)
                parts = [down] if leaf == "down_proj" else [gate, up]
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    released[f"{part}.weight"] = rows
        elif model_type == "mixtral":
            released[name.replace(".mlp.", ".block_sparse_moe.")] = tensor
        else:
            released[name.replace(".gate.moe_statics.", ".moe_statics.")] = tensor
    return released


def released_tensors(config, dtype=torch.float32):
    """The values of `fused_tensors`, as the model's makers store them."""
    views = _as_released(config["model_type"], fused_tensors(config, dtype))
    return {name: view.clone() for name, view in views.items()}


def write_released(folder, config, dtype=torch.float32, shards=1):
    return write_checkpoint(folder, config, released_tensors(config, dtype), shards)


def write_fused(folder, config, dtype=torch.float32, shards=1):
    return write_checkpoint(folder, config, fused_tensors(config, dtype), shards)


def linear_only(tensors):
    """The weights of the blocks' linear layers, by module. Routers are not among them."""
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in tensors.items()
        if re.search(r"(_proj|_proj_with_mqa|\.w[123])\.weight$", name)
    }


def _linear_views(model):
    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    return linear_only(_as_released(model.config.model_type, tensors))


def weights_of(folder):
    """Each linear module's weight as transformers loads it."""
    return _linear_views(judge.load(folder))


@torch.no_grad()
def _record(model, rows):
    seen, weights = defaultdict(list), _linear_views(model)

    def route(experts, tokens, choices):
        for index in range(len(model.get_submodule(experts).down_proj)):
            gate, up, down = _expert_modules(model.config.model_type, experts, index)
            routed = tokens[(choices == index).any(-1)]
            seen[gate].append(routed)
            seen[up].append(routed)
            gated = torch.nn.functional.silu(routed @ weights[gate].T)
            seen[down].append(gated * (routed @ weights[up].T))

    def note(name, inputs):
        if name in weights:
            seen[name].append(inputs[0].flatten(end_dim=-2))
        else:
            route(name, *inputs[:2])

    hooks = [
        module.register_forward_pre_hook(lambda _, inputs, name=name: note(name, inputs))
        for name, module in model.named_modules()
        if name in weights or name.endswith(".experts")
    ]
    judge.logits(model, rows)
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(parts).double() for name, parts in seen.items()}


def activations(source, compressed, rows, inputs="compressed"):
    """As `judge.activations`. An expert sees the tokens routed to it, without their weights."""
    model, seen = judge.load(source, torch.float32), {}
    views = _linear_views(model)

    def compress(inside):
        for name, weight in compressed.items():
            if inside in name:
                views[name].copy_(weight)

    if inputs != "block":
        if inputs == "compressed":
            compress("")
        return _record(model, rows)
    for block in range(model.config.num_hidden_layers):
        inside = f".layers.{block}."
        seen |= {name: value for name, value in _record(model, rows).items() if inside in name}
        compress(inside)
    return seen


def routed_counts(seen):
    return {expert_of(name): len(inputs) for name, inputs in seen.items() if is_expert(name)}


RARE_TOKEN = VOCABULARY - 1
# However five experts are dealt to three ranks, some rank's get no token in some block.
UNUSED = [f"model.layers.{b}.mlp.experts.{e}" for b, e in [(0, 2), (0, 4), (1, 0), (1, 2)]]
RARE = ["model.layers.0.mlp.experts.0", "model.layers.1.mlp.experts.4"]


def write_starved(folder):
    """A mixture whose routers never pick `UNUSED`, and pick `RARE` for `RARE_TOKEN` alone."""
    tensors = released_tensors(QWEN3_MOE)
    # Feature 0 is on for every token, and feature 1 for the rare one. No block disturbs them.
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, :2] = torch.tensor([1.0, 0.0])
    embedding[RARE_TOKEN, 1] = 1
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[:2] *= 0.01
        elif name.endswith("post_attention_layernorm.weight"):
            tensor[:2] = 1
    for expert in UNUSED + RARE:
        mlp, index = expert.split(".experts.")
        pull = 20.0 if expert in RARE else 0.0
        tensors[f"{mlp}.gate.weight"][int(index), :2] = torch.tensor([-10.0, pull])
    return write_checkpoint(folder, QWEN3_MOE, tensors)


def starving_rows(rare=1):
    rows = [[token % RARE_TOKEN for token in row] for row in random_rows([90, 130, 7, 64, 109])]
    rows[1][40 : 40 + rare] = [RARE_TOKEN] * rare
    return rows
