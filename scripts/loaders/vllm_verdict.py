"""One rank's findings on a checkpoint, from loading it and a dense control side by side."""

import re
from contextlib import suppress
from pathlib import Path

import torch

from loaders import vllm_forward, vllm_kernels, vllm_model, vllm_weights
from loaders.overlay import Json, one_line, summary
from loaders.vllm_model import Model, Rank
from loaders.vllm_weights import Tensors

# Of a row's relative error. The decoded copy differs only by its rounding to 16 bits. The source
# differs by the quantization, which at 4 bits is under half of this, and at 2 bits is over it.
TOLERANCES = {"decoded": vllm_weights.ROUNDING, "source": 0.4}
# How vLLM and its Transformers back end refuse a model type, whatever its sizes.
UNSUPPORTED = re.compile(
    r"Model architectures? .* not supported (for now|anymore)"
    r"|Layer \d+ .*(dispatch through the Transformers attention interface|more than one module)"
    r"|Argument \w+ not found in the forward method"
)


def _load(folder: str, rank: Rank) -> Model:
    config = vllm_model.parse_config(folder, rank.count)
    vllm_model.join(config, rank)
    return vllm_model.load(config)


def _load_control(request: Json, rank: Rank) -> tuple[str, Model, Tensors] | str:
    """The first dense copy that vLLM loads whole, or why there is none."""
    reasons = []
    for kind in (kind for kind in TOLERANCES if request[kind]):
        try:
            control = _load(request[kind], rank)
            weights = vllm_weights.dense_weights(control)
        except Exception as error:
            reasons.append(one_line(error))
            continue
        if (gap := next(vllm_weights.unloaded(weights), None)) is None:
            return kind, control, weights
        reasons.append(gap)
    return reasons[-1]


def examine(request: Json, index: int, folder: Path) -> Json:
    """Returns the outcome, and saves the logits of both models in the file `request["logits"]`."""
    rank = Rank(index, request["ranks"], folder / "rendezvous")
    findings: Json = {}
    for kind in ("checkpoint", *TOLERANCES):
        with suppress(Exception):
            findings["model_class"] = vllm_model.class_name(vllm_model.parse_config(request[kind]))
            break
    loaded = _load_control(request, rank)
    if isinstance(loaded, str) and (refusal := UNSUPPORTED.search(loaded)):
        return findings | {"outcome": "fails", "detail": f"unsupported model type: {refusal[0]}"}
    if isinstance(loaded, str):
        return findings | {"outcome": "untested", "detail": f"no dense copy loads: {loaded}"}
    kind, control, expected = loaded

    try:
        model = _load(request["checkpoint"], rank)
    except Exception as error:
        findings |= {"outcome": "fails", "detail": one_line(error)}
    else:
        weights = vllm_weights.dense_weights(model)
        faults = [
            *vllm_kernels.departures(model),
            *vllm_weights.unloaded(weights),
            *vllm_weights.differences(weights, expected, TOLERANCES[kind]),
        ]
        findings |= {
            "outcome": "misreads" if faults else "loads",
            "detail": summary(faults) if faults else f"weights match the {kind}",
            "kernel": vllm_kernels.chosen_kernels(model),
        }

    outcomes = [""] * rank.count
    torch.distributed.all_gather_object(outcomes, findings["outcome"])
    if "fails" not in outcomes:
        try:
            logits = {"checkpoint": vllm_forward.logits(model, weights, request["token_ids"])}
            if kind == "decoded":
                logits["decoded"] = vllm_forward.logits(control, expected, request["token_ids"])
        except Exception as error:
            return findings | {"no_logits": one_line(error)}
        if index == 0:
            torch.save(logits, request["logits"])
    return findings
