"""What a class of transformers calls a checkpoint's layers, and which of them are linear there."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def starred(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def patterns(names: set[str]) -> list[str]:
    return sorted({starred(name) for name in names})


def matrices_in(folder: Path) -> list[str]:
    names: list[str] = []
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            keys = tensors.keys()
            names += [key for key in keys if len(tensors.get_slice(key).get_shape()) == 2]
    return [name for name in names if name.endswith(".weight")]


def rule_of(transform: Any) -> dict[str, Any]:
    """A step of the conversion mapping, with its expressions as transformers compiles them."""
    pieces = re.split(r"\|?\(\?P<g(\d+)>", transform.compiled_sources.pattern)[1:]
    branches = sorted(zip(map(int, pieces[::2]), pieces[1::2], strict=True))
    rule: dict[str, Any] = {
        "from": [branch.removesuffix(")") for _, branch in branches],
        "to": [target.replace(r"\1", "${1}") for target in transform.target_patterns],
    }
    if transform.scope_prefix is not None:
        scope = f"{transform.scope_prefix}." if transform.scope_prefix else ""
        base = f"{transform.base_model_prefix}." if transform.base_model_prefix else ""
        rule["within"] = [base + scope, scope]
    if isinstance(transform, WeightConverter):
        rule["converts"] = True
    return rule


class Naming:
    """For a model that was loaded from `folder`."""

    def __init__(self, model: Any, folder: Path) -> None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        state = model.state_dict()
        self.rules = [rule_of(each) for each in renamings + converters]
        self.names: dict[str, str] = {}
        self.unconverted: set[str] = set()
        for name in matrices_in(folder):
            key, pattern = rename_source_key(
                name, renamings, converters, model.base_model_prefix, state
            )
            self.names[name.removesuffix(".weight")] = key.removesuffix(".weight")
            if pattern is None and key in state:
                self.unconverted.add(key.removesuffix(".weight"))


def describe(model: Any, naming: Naming) -> dict[str, Any]:
    modules = dict(model.named_modules(remove_duplicate=False))
    linear = {name for name, module in modules.items() if isinstance(module, torch.nn.Linear)}
    owners: dict[int, list[str]] = {}
    for name in sorted(linear):
        owners.setdefault(modules[name].weight.data_ptr(), []).append(name)
    tied = {name for names in owners.values() if len(names) > 1 for name in names}

    description = {
        "class": type(model).__name__,
        "base": model.base_model_prefix,
        "roots": sorted({key.split(".")[0] for key in model.state_dict()}),
        "rules": naming.rules,
        "not_linear": patterns(naming.unconverted - linear),
        # A tied layer would get its twin's codes without its scales.
        "dense": patterns(tied),
        "unstored": patterns(linear - set(naming.names.values())),
    }
    return {key: value for key, value in description.items() if value}
