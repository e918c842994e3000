"""The table's rows for model types: first their names, then what became of each job."""

import json
import shutil
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from loaders import (
    sweep_jobs,
    tiny_models,
    tiny_remote,
    transformers_judge,
    transformers_names,
    vllm_judge,
)
from loaders.program import Job, Output, compress
from loaders.table import ALL_JOBS, Row
from loaders.transformers_names import Naming, matrices_in, starred
from loaders.verdicts import Subject, Verdicts
from loaders.vllm_section import section_of

UNCHECKED = {"engine": "any"}
# The probes cover the other cards, and two ranks.
CARD = 90
# vLLM is slow to start, and the outputs take room.
BATCH = 40
# vLLM reads these experts only as the twin stores them. Once they are split, the two are alike.
VLLM_TWINS = {"qwen3_vl_moe+fused": "qwen3_vl_moe"}


def model_names() -> list[str]:
    return sorted([*tiny_models.names(), *tiny_remote.TWINS])


def built(name: str, work: Path) -> Path:
    folder = work / "models" / name
    if not (folder / "config.json").exists():
        (tiny_remote if name in tiny_remote.TWINS else tiny_models).build(name, folder)
    return folder


def is_judged(name: str, job: str, engine: str) -> bool:
    if engine == "transformers":
        return name not in tiny_remote.TWINS and not job.startswith("modelopt")
    leaves_experts_fused = "dense" in job or job in ("ignore", "modelopt")
    return not (name in VLLM_TWINS and leaves_experts_fused)


def source_for(engine: str, name: str, work: Path) -> Path:
    return built(VLLM_TWINS.get(name, name) if engine == "vllm" else name, work)


def outputs_of(
    name: str, work: Path, settings: Job, only: list[str] | None = None
) -> Iterator[tuple[str, Output | str]]:
    """For each job, or only for some, its output or its refusal."""
    source = built(name, work)
    folder = work / "outputs" / name
    first = compress(source, folder / "fp8", sweep_jobs.FIRST_JOB | UNCHECKED)
    if isinstance(first, str):
        yield from ((job, first) for job in sweep_jobs.MAIN_JOBS)
        return
    for job, keys in sweep_jobs.jobs_for(first):
        if only is not None and job not in only:
            continue
        is_first = keys | settings == sweep_jobs.FIRST_JOB | UNCHECKED
        yield job, first if is_first else compress(source, folder / job, keys | settings)


def split_mixtures(name: str, work: Path) -> tuple[set[str], bool]:
    """Their starred paths in an output, and whether the source has them fused."""
    source = built(name, work)
    output = compress(source, work / "outputs" / name / "fp8", sweep_jobs.FIRST_JOB | UNCHECKED)
    modules = [] if isinstance(output, str) else output.quantized_modules()
    experts = [module for module in modules if sweep_jobs.is_expert(module)]
    shutil.rmtree(work / "outputs" / name)
    paths = {starred(module).rpartition(".experts.*.")[0] + ".experts" for module in experts}
    return paths, bool(experts) and f"{experts[0]}.weight" not in matrices_in(source)


def describe(names: list[str], work: Path) -> list[Row]:
    rows: list[Row] = []
    found: list[tuple[Row, dict[str, str], set[str]]] = []
    for name in names:
        print(f"describing {name}", file=sys.stderr)
        try:
            folder = built(name, work)
            is_known = name not in tiny_remote.TWINS
            sources = transformers_judge.open_sources(name, folder) if is_known else []
            models = [each.model for each in sources]
        except Exception as error:  # Each model's code has its own errors.
            rows.append({"model": name, "unbuilt": transformers_judge.one_line(error)})
            continue
        config = json.loads((folder / "config.json").read_text())
        namings = [Naming(model, folder) for model in models]
        mixtures, is_fused = split_mixtures(name, work)
        classes = list(map(transformers_names.describe, models, namings))
        rows.append(
            {
                "model": name,
                "type": config["model_type"],
                "text": (config.get("text_config") or {}).get("model_type", ""),
                "class": config["architectures"][0],
                "experts": bool(mixtures),
                "fused": is_fused,
                "transformers": {"classes": classes},
            }
        )
        found.append((rows[-1], namings[0].names if namings else {}, mixtures))
    descriptions = vllm_judge.describe(
        [source_for("vllm", row["model"], work) for row, _, _ in found]
    )
    for (row, own_names, mixtures), description in zip(found, descriptions, strict=True):
        row["vllm"] = section_of(description, own_names, mixtures)
    return rows


def run_jobs(rows: list[Row], work: Path, engines: list[str], jobs: list[str] | None) -> None:
    """Replaces the rows' runs, or only those of some jobs."""
    verdicts = Verdicts(work / "verdicts")
    pending = iter(row for row in rows if "unbuilt" not in row)
    while batch := list(islice(pending, BATCH)):
        runs: list[tuple[Row, str, Output]] = []
        for row in batch:
            name = row["model"]
            print(f"compressing {name}", file=sys.stderr)
            for engine in engines:
                runs_before = row[engine].pop("runs", {})
                if kept := {k: v for k, v in runs_before.items() if jobs and k not in jobs}:
                    row[engine]["runs"] = kept
            for job, output in outputs_of(name, work, UNCHECKED, jobs):
                if isinstance(output, Output):
                    runs.append((row, job, output))
        for engine in engines:
            # Where even the source does not load, one job shows why.
            judged = [
                (row, job if row[engine].get("classes") else ALL_JOBS, output)
                for row, job, output in runs
                if (row[engine].get("classes") or job == "fp8")
                and is_judged(row["model"], job, engine)
            ]
            subjects = [
                Subject(row["model"], source_for(engine, row["model"], work), output)
                for row, _, output in judged
            ]
            results = (
                verdicts.of_vllm(subjects, CARD, 1)
                if engine == "vllm"
                else verdicts.of_transformers(subjects)
            )
            for (row, job, _), result in zip(judged, results, strict=True):
                if job != ALL_JOBS or (isinstance(result, dict) and "lacks_model" in result):
                    row[engine].setdefault("runs", {})[job] = result
        shutil.rmtree(work / "outputs")
