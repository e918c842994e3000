"""TensorRT-LLM's slices of a Hugging Face model, cut with PyTorch."""

import re

import torch
from safetensors.torch import load_file

from tiny_models import read_json


def read_ranks(folder):
    count = read_json(folder / "config.json")["mapping"]["world_size"]
    assert len(list(folder.glob("*.safetensors"))) == count
    return [load_file(folder / f"rank{rank}.safetensors") for rank in range(count)]


def _as_llama(tensors, heads, kv_heads):
    """Under Llama's names, so that one function cuts all families."""
    names = {
        r"^(transformer\.)?(h|encoder\.layers)\.": "model.layers.",
        r"^(transformer\.)?(wte|embedding\.word_embeddings)": "model.embed_tokens",
        r"^(transformer\.)?(ln_f|encoder\.final_layernorm)": "model.norm",
        r"^(transformer\.)?wpe": "positions",
        r"^transformer\.output_layer": "lm_head",
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        r"attn\.c_attn|self_attention\.query_key_value": "qkv",
        r"attn\.c_proj|self_attention\.dense": "self_attn.o_proj",
        r"mlp\.c_fc": "mlp.gate_proj",
        r"mlp\.(c_proj|dense_4h_to_h)": "mlp.down_proj",
    }
    result = {}
    for name, tensor in tensors.items():
        tensor = tensor.T if re.search(r"\.c_\w+\.weight", name) else tensor
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        if ".qkv." in name:
            size = len(tensor) // (heads + 2 * kv_heads)
            parts = tensor.split([heads * size, kv_heads * size, kv_heads * size])
            for letter, part in zip("qkv", parts, strict=True):
                result[name.replace("qkv", f"self_attn.{letter}_proj")] = part
        else:
            result[name] = tensor
    return result


def _block(own, rank, tp, kv_heads, moe_ep):
    def rows(tensor, part=rank, parts=tp):
        return tensor.chunk(parts)[part]

    def repeated(tensor):
        heads = tensor.unflatten(0, (kv_heads, -1))
        return rows(heads.repeat_interleave(max(tp // kv_heads, 1), 0).flatten(0, 1))

    cut = {}
    for leaf in ("weight", "bias"):
        get = {name.removesuffix(f".{leaf}"): t for name, t in own.items() if name.endswith(leaf)}
        for theirs, ours in [("input_layernorm", "input"), ("post_attention_layernorm", "post")]:
            if theirs in get:
                cut[f"{ours}_layernorm.{leaf}"] = get[theirs]
        if "self_attn.q_proj" in get:
            q, k, v = (get[f"self_attn.{letter}_proj"] for letter in "qkv")
            cut[f"attention.qkv.{leaf}"] = torch.cat([rows(q), repeated(k), repeated(v)])
        for theirs, ours in [
            ("self_attn.o_proj", "attention.dense"),
            ("mlp.down_proj", "mlp.proj"),
        ]:
            if theirs in get:
                whole = get[theirs]
                cut[f"{ours}.{leaf}"] = whole if leaf == "bias" else whole.chunk(tp, 1)[rank]
        for theirs, ours in [("mlp.gate_proj", "mlp.fc"), ("mlp.up_proj", "mlp.gate")]:
            if theirs in get:
                cut[f"{ours}.{leaf}"] = rows(get[theirs])
        if "mlp.dense_h_to_4h" in get:
            gate, up = get["mlp.dense_h_to_4h"].chunk(2)
            cut[f"mlp.fc.{leaf}"] = torch.cat([rows(up), rows(gate)])
    if (router := own.get("block_sparse_moe.gate.weight")) is not None:
        experts = torch.arange(len(router)).chunk(moe_ep)[rank % moe_ep]
        part, parts = rank // moe_ep, tp // moe_ep
        w1, w2, w3 = (
            [own[f"block_sparse_moe.experts.{e}.w{i}.weight"] for e in experts] for i in "123"
        )
        cut["mlp.router.weight"] = router.float()
        cut["mlp.fc.weight"] = torch.stack(
            [
                torch.cat([rows(up, part, parts), rows(gate, part, parts)])
                for up, gate in zip(w3, w1, strict=True)
            ]
        )
        cut["mlp.proj.weight"] = torch.stack([down.chunk(parts, 1)[part] for down in w2])
    return cut


def slices(tensors, config, tp, pp=1, moe_ep=1):
    """`config` is TensorRT-LLM's."""
    kv_heads = config["num_key_value_heads"]
    tensors = _as_llama(tensors, config["num_attention_heads"], kv_heads)
    head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    head = torch.nn.functional.pad(head, (0, 0, 0, -len(head) % tp))
    ranks = []
    for stage, blocks in enumerate(torch.arange(config["num_hidden_layers"]).tensor_split(pp)):
        for rank in range(tp):
            cut = {}
            for local, block in enumerate(blocks):
                prefix = f"model.layers.{block}."
                own = {
                    n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)
                }
                for name, tensor in _block(own, rank, tp, kv_heads, moe_ep).items():
                    cut[f"transformer.layers.{local}.{name}"] = tensor
            if stage == 0:
                cut["transformer.vocab_embedding.weight"] = tensors["model.embed_tokens.weight"]
                cut["transformer.position_embedding.weight"] = tensors.get("positions.weight")
            if stage == pp - 1:
                cut["transformer.ln_f.weight"] = tensors["model.norm.weight"]
                cut["transformer.ln_f.bias"] = tensors.get("model.norm.bias")
                cut["lm_head.weight"] = head.chunk(tp)[rank]
            ranks.append({n: t.contiguous().clone() for n, t in cut.items() if t is not None})
    return ranks
