"""Loads a checkpoint in transformers as a user would, and compares every weight that it holds."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.logger import LoggerConfig, configure_logger

from loaders import tiny_models

Weights = dict[str, torch.Tensor]

# The decoded copy holds the same numbers, but for the order of two roundings to bfloat16.
DECODED_TOLERANCE = 0.01
# Four bits leave an error near 0.11 in random weights, and an unrelated weight is off by 1.4.
ROUNDING_TOLERANCE = 0.2


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""


def quieten() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    configure_logger(LoggerConfig(disabled=True))


def load(auto_class: Any, folder: Path) -> tuple[Any, dict[str, Any]]:
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    return model, report


def weights_of(model: Any) -> Weights:
    weights: Weights = dict(model.state_dict())
    # For a quantized Llama 4, transformers makes a module of each expert.
    for name, module in model.named_modules():
        if type(module).__name__ == "SequentialLlama4TextExperts":
            inputs = [torch.cat([each.gate_proj.weight, each.up_proj.weight]).T for each in module]
            weights[f"{name}.gate_up_proj"] = torch.stack(inputs)
            weights[f"{name}.down_proj"] = torch.stack([each.down_proj.weight.T for each in module])
    return weights


def first_difference(found: Weights, expected: Weights, tolerance: float) -> str | None:
    for name, tensor in expected.items():
        other = found.get(name)
        if other is None or other.shape != tensor.shape:
            return name
        if torch.equal(other.to(tensor.dtype), tensor):
            continue
        error = (other.float() - tensor.float()).norm()
        if not error <= tolerance * tensor.float().norm():
            return name
    return None


def one_line(error: BaseException) -> str:
    text = re.sub(r"\S*/\S*", "a path", str(error).strip().split("\n")[0])
    return f"{type(error).__name__}: {text}"[:120].rstrip()


class Source:
    """A dense checkpoint, as one auto class loads it."""

    def __init__(self, name: str, folder: Path, auto_class: Any) -> None:
        self.auto_class = auto_class
        self.model, report = load(auto_class, folder)
        if report["missing_keys"] or report["mismatched_keys"]:
            raise ValueError(f"{auto_class.__name__} does not load all of {name}")
        self.weights = weights_of(self.model)
        try:
            self.inputs: dict[str, Any] | None = tiny_models.inputs(name, self.model.config)
            self.run(self.model)
        except Exception:  # Some models do not run on text alone.
            self.inputs = None

    def run(self, model: Any) -> None:
        """The first forward pass decodes the weights."""
        if self.inputs is not None:
            with torch.no_grad():
                model(**self.inputs)
        elif hasattr(getattr(model, "hf_quantizer", None), "compressor"):
            model.hf_quantizer.compressor.decompress_model(model)

    def judge(self, output: Path, decoded: Path) -> Verdict:
        try:
            model, report = load(self.auto_class, output)
            self.run(model)
        except Exception as error:
            return Verdict("fails", one_line(error))
        if missing := sorted(report["missing_keys"]):
            return Verdict("misreads", f"finds no {missing[0]}")
        weights = weights_of(model)
        wrong = first_difference(weights, self.weights, tolerance_of(output))
        if wrong is None and decoded != output:
            copy = weights_of(load(self.auto_class, decoded)[0])
            wrong = first_difference(weights, copy, DECODED_TOLERANCE)
        return Verdict("loads") if wrong is None else Verdict("misreads", f"gets {wrong} wrong")


def tolerance_of(output: Path) -> float:
    """Each bit below four doubles the error of rounding."""
    bits = re.findall(r'"num_bits": (\d)', (output / "config.json").read_text())
    return ROUNDING_TOLERANCE * 2.0 ** (4 - min([4, *map(int, bits)]))


def open_sources(name: str, folder: Path) -> list[Source]:
    """The model under its own auto class, and a multimodal one also as a language model."""
    own = tiny_models.auto_class(name)
    sources = [Source(name, folder, own)]
    if own is transformers.AutoModelForImageTextToText:
        try:
            text = Source(name, folder, transformers.AutoModelForCausalLM)
        except Exception:  # Most have no such class.
            return sources
        if type(text.model) is not type(sources[0].model):
            sources.append(text)
    return sources


def judge(sources: list[Source], output: Path, decoded: Path) -> Verdict:
    """The worst that any of the classes does."""
    order = ["loads", "fails", "misreads"]
    verdicts = [source.judge(output, decoded) for source in sources]
    return max(verdicts, key=lambda verdict: order.index(verdict.outcome))
