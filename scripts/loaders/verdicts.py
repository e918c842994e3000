"""Asks the judges about outputs, and remembers each answer by the bytes that it was for."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from loaders import sglang_judge, table, transformers_judge, vllm_judge
from loaders.program import Output
from loaders.table import Result

UNSUPPORTED = "unsupported model type"


@dataclass(frozen=True)
class Subject:
    name: str  # Of the tiny model.
    source: Path
    output: Output


def sglang_result(verdict: sglang_judge.Verdict) -> Result:
    if verdict.outcome in ("matches", "untested"):
        return "untested"
    if "not supported for the current GPU" in verdict.detail:
        return table.result("fails", f"on sm90: {verdict.detail}", loads_somewhere=True)
    return table.result(verdict.outcome, verdict.detail)


class Verdicts:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sources: dict[Path, list[transformers_judge.Source]] = {}

    def remembered(
        self, judge: str, subjects: Sequence[Subject], ask: Callable[[list[Subject]], list[Result]]
    ) -> list[Result]:
        (self.folder / judge).mkdir(parents=True, exist_ok=True)
        files = [self.folder / judge / subject.output.digest() for subject in subjects]
        new = {file: each for file, each in zip(files, subjects, strict=True) if not file.exists()}
        for file, result in zip(new, ask(list(new.values())) if new else [], strict=True):
            file.write_text(json.dumps(result))
        return [json.loads(file.read_text()) for file in files]

    def of_transformers(self, subjects: Sequence[Subject]) -> list[Result]:
        def ask(each: Subject) -> Result:
            if each.source not in self.sources:
                self.sources = {
                    each.source: transformers_judge.open_sources(each.name, each.source)
                }
            sources = self.sources[each.source]
            verdict = transformers_judge.judge(sources, each.output.folder, each.output.decoded())
            return table.result(verdict.outcome, verdict.detail)

        return self.remembered("transformers", subjects, lambda new: list(map(ask, new)))

    def of_vllm(self, subjects: Sequence[Subject], sm: int, tp: int) -> list[Result]:
        def ask(new: list[Subject]) -> list[Result]:
            cases = [
                vllm_judge.Case(each.output.folder, each.output.decoded(), sm, tp, each.source)
                for each in new
            ]
            return [
                table.result(each.outcome, each.detail, lacks_model=UNSUPPORTED in each.detail)
                for each in vllm_judge.judge(cases)
            ]

        return self.remembered(f"vllm-sm{sm}-tp{tp}", subjects, ask)

    def of_sglang(self, subjects: Sequence[Subject]) -> list[Result]:
        """Matching the config shows failures, and no success."""

        def ask(new: list[Subject]) -> list[Result]:
            cases = [sglang_judge.Case(each.output.folder, each.source) for each in new]
            return list(map(sglang_result, sglang_judge.judge(cases)))

        return self.remembered("sglang", subjects, ask)
