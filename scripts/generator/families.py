"""All tensors of a generated model, under their names on disk."""

import re
from collections import defaultdict
from dataclasses import replace

from generator.program import describe
from generator.roles import described_tensors
from generator.tensors import Config, Tensor
from generator.unread import WITH_PREDICTION_LAYERS, unread_tensors

EXPERT = re.compile(r"(.*)\.experts\.\d+\.(\w+)\.weight")
NUMBERED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def with_fused_experts(tensors: list[Tensor]) -> list[Tensor]:
    """Holds the same values as transformers has them in memory."""
    kept: dict[str, Tensor] = {}
    mixtures: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        if found := EXPERT.fullmatch(tensor.name):
            mixtures[found[1]][NUMBERED.get(found[2], found[2])].append(tensor)
        else:
            kept[tensor.name] = tensor
    for stored, layers in mixtures.items():
        module = stored.replace(".block_sparse_moe", ".mlp")
        router = kept[f"{stored}.gate.weight"]
        kept[router.name] = replace(router, name=f"{module}.gate.weight", stands_for=(router.name,))
        count = len(layers["down_proj"])
        if "gate_proj" in layers:
            pairs = zip(layers.pop("gate_proj"), layers.pop("up_proj"), strict=True)
            layers["gate_up_proj"] = [part for pair in pairs for part in pair]
        for layer, parts in layers.items():
            name, (rows, columns) = f"{module}.experts.{layer}", parts[0].shape
            kept[name] = replace(
                parts[0],
                name=name,
                shape=(count, len(parts) // count * rows, columns),
                stands_for=tuple(part.name for part in parts),
            )
    return list(kept.values())


def tensors_of(config: Config, fused_experts: bool = False) -> list[Tensor]:
    tensors = described_tensors(config)
    tensors += list(unread_tensors(config, tensors))
    return with_fused_experts(tensors) if fused_experts else tensors


def vocabulary_size(config: Config) -> int:
    return int(describe(config)["vocabulary"])


def omissions(config: Config) -> list[str]:
    """Returns a sentence for each way in which the model may be less than its config says."""
    text, found = config.get("text_config") or config, []
    if text is not config:
        found.append("only the language model is written, without any tower")
    predicts = text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers")
    if predicts and config["model_type"] not in WITH_PREDICTION_LAYERS:
        found.append("the prediction layers are left out")
    if reason := describe(config)["cannot_run"]:
        found.append(f"tensors may be missing, since the model cannot be run: {reason}")
    return found
