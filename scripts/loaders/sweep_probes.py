"""The table's rows for ways of storing."""

import shutil
from pathlib import Path

from loaders import probes, read_limits, table, vllm_judge
from loaders.program import compress
from loaders.table import Result, Row, outcome_of
from loaders.verdicts import Subject, Verdicts


def on_all_cards(results: dict[int, Result]) -> Result:
    """The worst result, and the cards that it holds for if others do better."""
    for outcome in ("misreads", "fails", "untested"):
        cards = [sm for sm, result in results.items() if outcome_of(result) == outcome]
        if not cards:
            continue
        first = results[cards[0]]
        detail = "" if isinstance(first, str) else first["detail"]
        if len(cards) < len(results):
            detail = f"on {' and '.join(f'sm{sm}' for sm in cards)}: {detail}"
        loads = outcome == "fails" and "loads" in results.values()
        return table.result(outcome, detail, loads_somewhere=loads)
    return "loads"


def subject_of(probe: probes.Probe, work: Path) -> Subject:
    folder = work / "probes" / probe.name.replace(" ", "-")
    probes.build(probe, folder / "source")
    job = {"engine": "any"} | probe.job
    if probe.needs_data:
        probes.write_data(folder / "data.jsonl")
        job["calibration"] = {"data": "data.jsonl"}
    output = compress(folder / "source", folder / "output", job)
    if isinstance(output, str):
        raise RuntimeError(f"the probe '{probe.name}' was refused: {output}")
    return Subject(probe.model["model_type"], folder / "source", output)


def run_probes(chosen: list[probes.Probe], work: Path) -> list[Row]:
    verdicts = Verdicts(work / "verdicts")
    subjects = [subject_of(probe, work) for probe in chosen]
    columns = {"transformers": verdicts.of_transformers(subjects)}
    for key, tp in (("vllm", 1), ("vllm split", 2)):
        by_card = [verdicts.of_vllm(subjects, sm, tp) for sm in vllm_judge.CARDS]
        columns[key] = [
            on_all_cards(dict(zip(vllm_judge.CARDS, results, strict=True)))
            for results in zip(*by_card, strict=True)
        ]
    columns["sglang"] = [
        read_limits.of_sglang(probe.name) if matched == "untested" else matched
        for probe, matched in zip(chosen, verdicts.of_sglang(subjects), strict=True)
    ]
    columns["trtllm"] = [read_limits.of_trtllm(probe.name) for probe in chosen]
    shutil.rmtree(work / "probes")
    return [
        {"probe": probe.name} | {key: results[index] for key, results in columns.items()}
        for index, probe in enumerate(chosen)
    ]
