"""SGLang's config matching as a judge of checkpoints, on a machine without a GPU.

SGLang's own code builds the model, finds each layer's scheme in the config, and loads the tensors.
The checkpoint "matches" if that fills every parameter with tensors of its own type. Unlike in
`vllm_judge`, no value is compared and nothing is computed, so it may still load wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loaders.overlay import run_batch

Outcome = Literal["matches", "fails", "misreads", "untested"]


@dataclass(frozen=True)
class Case:
    checkpoint: Path
    dense: Path  # The source or the decoded copy. If it does not load either, nothing is known.
    sm: int = 90
    draft: bool = False  # Builds the prediction layer, as for speculative decoding.


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str
    model_class: str = ""
    schemes: str = ""  # The classes that SGLang chose for the quantized layers.


def judge(cases: Sequence[Case]) -> list[Verdict]:
    """Starts SGLang once for each card among the cases, so batch them."""
    verdicts = {}
    for sm in sorted({case.sm for case in cases}):
        batch = [case for case in cases if case.sm == sm]
        requests = [
            {
                "checkpoint": str(c.checkpoint.resolve()),
                "dense": str(c.dense.resolve()),
                "draft": c.draft,
            }
            for c in batch
        ]
        command = ["loaders.sglang_worker", str(sm)]
        answers = run_batch(["sglang", "vllm"], command, requests, {"SGLANG_HOST_IP": "127.0.0.1"})
        for case, (answer,) in zip(batch, answers, strict=True):
            if "crash" in answer:
                answer = {"outcome": "untested", "detail": f"the judge crashed: {answer['crash']}"}
            verdicts[case] = Verdict(**answer)
    return [verdicts[case] for case in cases]
