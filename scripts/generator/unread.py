"""Tensors that releases hold and no description has, since the forward pass reads none."""

from collections.abc import Iterator
from dataclasses import replace

from generator.roles import described_tensors
from generator.tensors import Config, Tensor, linear, norm

WITH_PREDICTION_LAYERS = ("deepseek_v3", "ernie4_5_moe")


def copied_block(tensors: list[Tensor], number: int, to: str) -> Iterator[Tensor]:
    prefix = f"model.layers.{number}."
    for tensor in tensors:
        if tensor.name.startswith(prefix):
            yield replace(tensor, name=f"{to}.{tensor.name.removeprefix(prefix)}")


def deepseek_prediction_layer(config: Config, model: list[Tensor], number: int) -> Iterator[Tensor]:
    hidden, vocabulary, blocks = (
        config[key] for key in ("hidden_size", "vocab_size", "num_hidden_layers")
    )
    at = f"model.layers.{blocks + number}"
    yield from copied_block(model, blocks - 1, at)
    yield Tensor(f"{at}.embed_tokens.weight", (vocabulary, hidden), 1.0)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        yield norm(f"{at}.{name}", hidden)
    yield from linear(f"{at}.eh_proj", hidden, 2 * hidden, quantizable=False)
    yield from linear(f"{at}.shared_head.head", vocabulary, hidden, quantizable=False)


def ernie_prediction_layer(config: Config, number: int) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    dense = described_tensors(config | {"num_hidden_layers": 1, "moe_layer_start_index": 1})
    yield from copied_block(dense, 0, f"model.mtp_block.{number}")
    for name in ("emb", "hidden"):
        yield norm(f"model.mtp_{name}_norm.{number}", hidden)
    yield from linear(f"model.mtp_linear_proj.{number}", hidden, 2 * hidden)


def unread_tensors(config: Config, model: list[Tensor]) -> Iterator[Tensor]:
    family = config["model_type"]
    if family == "chatglm":
        width = config.get("kv_channels", 128)
        frequencies = tuple(10000 ** (-4 * pair / width) for pair in range(width // 4))
        yield Tensor("transformer.rotary_pos_emb.inv_freq", (width // 4,), 0, values=frequencies)
    if family == "ernie4_5_moe" and config.get("use_bias"):
        yield Tensor("lm_head.bias", (config["vocab_size"],), 0.1)
        for tensor in model:
            if ".shared_experts." in tensor.name:
                yield Tensor(tensor.name.replace(".weight", ".bias"), tensor.shape[:1], 0.1)
    for number in range(config.get("num_nextn_predict_layers") or 0):
        if family == "deepseek_v3":
            yield from deepseek_prediction_layer(config, model, number)
        elif family == "ernie4_5_moe":
            yield from ernie_prediction_layer(config, number)
