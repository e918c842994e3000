"""Tiny random checkpoints of every model type, laid out as that type's releases are.

A name is a model type, or "type+variant" where some releases differ from the plain build.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from loaders.release_keys import add_release_keys
from loaders.tiny_config import FIRST_MARKER, Settings, tiny_config
from loaders.tiny_layouts import NOISE, lay_out_as_released
from loaders.tiny_settings import AUTO_CLASSES, NEED_MORE_THAN_TEXT, SETTINGS, VARIANTS

CAUSAL_TYPES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT_TYPES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MAX_PARAMETERS = 16_000_000


class CannotBuildError(Exception):
    """No tiny model of this type can be made."""


class NoTextInputError(Exception):
    """The forward pass of this type needs more than token ids."""


def names() -> list[str]:
    return sorted({*CAUSAL_TYPES, *IMAGE_TEXT_TYPES, *AUTO_CLASSES, *VARIANTS})


def auto_class(name: str) -> Any:
    """Returns the class of transformers that loads the whole model, towers included."""
    model_type = name.partition("+")[0]
    if model_type in AUTO_CLASSES:
        return getattr(transformers, AUTO_CLASSES[model_type])
    if model_type in IMAGE_TEXT_TYPES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build(name: str, folder: Path) -> None:
    """Writes a bfloat16 checkpoint, the same on every call, or raises `CannotBuildError`."""
    if name not in names():
        raise CannotBuildError(f"{name} is neither a known model type nor a variant of one")
    try:
        model = random_model(name)
    except Exception as error:  # Each model's code rejects a config in its own way.
        raise CannotBuildError(f"{name}: {type(error).__name__}: {error}") from error
    variants = name.split("+")[1:]
    model.save_pretrained(folder, save_original_format="fused" not in variants)
    lay_out_as_released(Path(folder), model.config, variants)
    add_release_keys(Path(folder))


def inputs(name: str, config: Any) -> dict[str, torch.Tensor]:
    """Returns a small input for the forward pass, or raises `NoTextInputError`."""
    if name in NEED_MORE_THAN_TEXT:
        raise NoTextInputError(f"{name} does not run on text alone")
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, FIRST_MARKER, (1, 24), generator=generator)
    if name == "whisper":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        features = torch.randn(shape, generator=generator).bfloat16()
        return {"input_features": features, "decoder_input_ids": ids}
    if config.is_encoder_decoder and auto_class(name) is not transformers.AutoModelForCausalLM:
        return {"input_ids": ids, "decoder_input_ids": ids}
    return {"input_ids": ids}


def merged(base: Settings, more: Settings) -> Settings:
    nested = {k: merged(base[k], v) for k, v in more.items() if isinstance(base.get(k), dict)}
    return base | more | nested


def random_model(name: str) -> Any:
    """Counts the parameters first, since a size that no rule knows could fill the memory."""
    model_type = name.partition("+")[0]
    settings = merged(SETTINGS.get(model_type, {}), VARIANTS.get(name, {}))
    with torch.device("meta"):
        count = auto_class(name).from_config(tiny_config(model_type, settings)).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters; give it sizes in tiny_settings.py")

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        config = tiny_config(model_type, settings)
        model = auto_class(name).from_config(config, dtype=torch.bfloat16)
        # Norms, biases and some routers start as constants, which would hide a lost tensor.
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.add_(torch.randn(tensor.shape), alpha=NOISE)
            elif key.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts
                ranking = torch.rand(len(tensor), config.n_routed_experts).argsort()
                tensor.copy_(ranking[:, : tensor.shape[1]])
    return model
