"""Runs one recipe with llm-compressor, the way its examples do: load, oneshot, save.

It computes in float32, which on most processors is both faster and more exact than bfloat16.
"""

import argparse
import json
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.offload import remove_dispatch
from datasets import Dataset
from llmcompressor import oneshot
from transformers import AutoModelForCausalLM, AutoTokenizer

from peer_recipes import RECIPES

PACKAGES = ("llmcompressor", "compressed-tensors", "transformers", "torch")


def is_quantized(module: Any) -> bool:
    return hasattr(module, "quantization_scheme")


def cast_stored_floats(model: Any, dtype: Any) -> None:
    """Gives each tensor the type that it would be saved in, had the model been loaded in `dtype`.

    A quantized layer's weights stay as they are, since saving makes codes of them, and so does
    NVFP4's global scale, which is always float32.
    """
    # The offloading that oneshot leaves in place would cast each new tensor back.
    remove_dispatch(model)
    for module in model.modules():
        kept = ("weight", "weight_global_scale") if is_quantized(module) else ()
        for name, tensor in list(module.named_parameters(recurse=False)):
            if tensor.dtype == torch.float32 and name not in kept:
                setattr(module, name, torch.nn.Parameter(tensor.to(dtype), requires_grad=False))
    model.tie_weights()


def without_quantization(model: Any, source: Path) -> Any:
    """Returns a plain model with the weights of `model`, which rounding to nearest leaves whole."""
    plain = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tensors = model.state_dict()
    plain.load_state_dict({name: tensors[name] for name in plain.state_dict()})
    return plain


def mixture_loading() -> Any:
    """Loads experts straight into the layers that are quantized. Older releases lack it."""
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe

    return load_quantizable_moe()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    add = parser.add_argument
    add("--version", action="version", version=versions)
    add("recipe", choices=RECIPES)
    add("model", type=Path)
    add("token_ids", type=Path)
    add("output", type=Path)
    add("--settings", type=json.loads, default={}, help="the recipe's arguments, as JSON")
    add("--batch-size", type=int, default=1)
    add("--dtype", default="float32", help="the type of the saved floats, scales included")
    add("--smooth-only", action="store_true", help="save the smoothed weights, unquantized")
    add("--mixture", action="store_true", help="it has experts, which get only their own tokens")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    rows = [json.loads(line) for line in args.token_ids.read_text().splitlines()]
    with mixture_loading() if args.mixture else nullcontext():
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list(rows),
        recipe=RECIPES[args.recipe](**args.settings),
        num_calibration_samples=len(rows),
        shuffle_calibration_samples=False,
        batch_size=args.batch_size,
        **({"moe_calibrate_all_experts": False} if args.mixture else {}),
    )
    if args.smooth_only:
        without_quantization(model, args.model).save_pretrained(args.output)
    else:
        if args.dtype != "float32":
            cast_stored_floats(model, getattr(torch, args.dtype))
        # A pruned model is stored dense by both programs.
        model.save_pretrained(args.output, save_compressed=any(map(is_quantized, model.modules())))
    tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
