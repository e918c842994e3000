"""vLLM's loader as a judge of checkpoints, on a machine without a GPU.

vLLM's own code parses the config, chooses the class, schemes and kernels for the given card,
creates the parameters, and loads and slices them. They are then decoded and compared with a dense
copy that vLLM has loaded too. Where the model runs on a CPU, its logits are also compared with
those that transformers gives for the decoded copy. Repacking and the kernels are not run.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

import torch
import transformers

from loaders.overlay import VERBOSE, Json, run_batch

Outcome = Literal["loads", "fails", "misreads", "untested"]

MAX_KL = 2e-4
CARDS = (80, 90, 100)
TOKEN_IDS = [3 + (37 * position + position**2) % 90 for position in range(48)]
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING" if VERBOSE else "CRITICAL",
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True)
class Case:
    checkpoint: Path
    decoded: Path  # From `shardpress convert CHECKPOINT DECODED --to hf`.
    sm: int = 90
    tp: int = 1
    # The dense original. It is the control if vLLM does not load the decoded copy's layout.
    source: Path | None = None


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str
    kl: float | None = None  # The median over tokens, which ignores the few whose routing flips.
    model_class: str = ""
    kernel: str = ""


@dataclass(frozen=True)
class Lookup:
    """How vLLM finds a checkpoint module in `ignore` and `targets`."""

    layer: str  # The name of vLLM's layer.
    parts: list[str]  # The names that it tries too, if the layer is fused, or instead, for experts.
    mapped: str  # What it turns an entry with the module's plain name into.
    plain_name_works: bool  # Whether listing the plain names of the layer's modules ignores it.
    experts: bool


@dataclass(frozen=True)
class Description:
    """A model type in vLLM. Modules have the checkpoint's names, with "*" for each number."""

    model_class: str = ""
    fused: list[list[str]] = field(default_factory=list)  # The modules that share a parameter.
    lookups: dict[str, Lookup] = field(default_factory=dict)
    dense_only: list[str] = field(default_factory=list)  # Built without support for quantization.
    not_loaded: list[str] = field(default_factory=list)  # Such as prediction layers.
    error: str = ""  # Why nothing could be measured.


def _run(task: str, sm: int, requests: Sequence[Json]) -> list[list[Json]]:
    return run_batch(["vllm"], ["loaders.vllm_worker", task, str(sm)], requests, ENVIRONMENT)


def judge(cases: Sequence[Case]) -> list[Verdict]:
    """Starts vLLM once for each card among the cases, which takes about 15 s, so batch them."""
    verdicts = {}
    _reference.cache_clear()
    with tempfile.TemporaryDirectory() as temporary:
        for sm in sorted({case.sm for case in cases}):
            batch = {
                case: Path(temporary, f"{n}.pt") for n, case in enumerate(cases) if case.sm == sm
            }
            answers = _run("examine", sm, [_request(*item) for item in batch.items()])
            for (case, logits), ranks in zip(batch.items(), answers, strict=True):
                verdicts[case] = _verdict(case, ranks, logits)
    return [verdicts[case] for case in cases]


def describe(sources: Sequence[Path]) -> list[Description]:
    """Loads each dense checkpoint, and reports where its matrices went."""
    descriptions = []
    for (answer,) in _run("describe", 90, [{"checkpoint": str(s.resolve())} for s in sources]):
        if "crash" in answer:
            descriptions.append(Description(error=answer["crash"]))
        else:
            lookups = {module: Lookup(**found) for module, found in answer.pop("lookups").items()}
            descriptions.append(Description(**answer, lookups=lookups))
    return descriptions


def _request(case: Case, logits: Path) -> Json:
    return {
        "checkpoint": str(case.checkpoint.resolve()),
        "decoded": str(case.decoded.resolve()),
        "source": case.source and str(case.source.resolve()),
        "ranks": case.tp,
        "token_ids": TOKEN_IDS,
        "logits": str(logits),
    }


def _verdict(case: Case, ranks: list[Json], logits_file: Path) -> Verdict:
    if crash := next((rank["crash"] for rank in ranks if "crash" in rank), None):
        return Verdict("untested", f"the judge crashed: {crash}")
    worst = min(ranks, key=lambda r: ("untested", "fails", "misreads", "loads").index(r["outcome"]))
    no_logits = worst.pop("no_logits", "")
    verdict = Verdict(**worst)
    if verdict.outcome in ("untested", "fails"):
        return verdict

    if not no_logits and (reference := _reference(case.decoded)) is None:
        no_logits = "transformers cannot run the decoded copy"
    if not no_logits:
        kl = {kind: _median_kl(reference, got) for kind, got in torch.load(logits_file).items()}
        if kl["checkpoint"] <= MAX_KL:
            return replace(verdict, kl=kl["checkpoint"])
        if kl.get("decoded", torch.inf) <= MAX_KL:
            detail = verdict.detail if verdict.outcome == "misreads" else "the logits differ"
            return replace(verdict, outcome="misreads", detail=detail, kl=kl["checkpoint"])
        no_logits = f"their KL is {kl['checkpoint']:.0e}, and no dense copy does better"
    if verdict.outcome == "misreads":
        return verdict
    return replace(verdict, detail=f"{verdict.detail}; no logits: {no_logits}")


@lru_cache(maxsize=256)
def _reference(decoded: Path) -> torch.Tensor | None:
    try:
        config = transformers.AutoConfig.from_pretrained(decoded, trust_remote_code=False)
        model_class = getattr(transformers, config.architectures[0])
        with torch.no_grad():
            model = model_class.from_pretrained(decoded, dtype=torch.float32)
            return model(input_ids=torch.tensor([TOKEN_IDS]), use_cache=False).logits[0]
    except Exception:  # Whether transformers loads it is another judge's question.
        return None


def _median_kl(expected: torch.Tensor, found: torch.Tensor) -> float:
    if found.shape != expected.shape:
        return float("inf")
    p, q = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    return max(0.0, float((p.exp() * (p - q)).sum(-1).nan_to_num(torch.inf).median()))
