"""Usage: python3 -m gate.compare EARLIER_BUILD BUILD CACHE [PATTERN]

Runs each case with both builds, and fails unless they write the same bytes. The models and the
earlier build's checksums are kept in CACHE.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gate.cases import Case, all_cases
from generator.checkpoint import write_model
from generator.families import tensors_of
from generator.shapes import SHAPES
from generator.tokens import write_token_ids

Checksums = dict[str, str]
# The run's own folder also holds times and the log. Of the report, these keys are results.
KEPT_FILES = ("masks.h5", "statistics.h5", "checksums.json")
REPORT_KEYS = ("modules", "experts", "engines")
NEWER_FORMATS = ("gguf", "modelopt")
ENVIRONMENT = {
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "CUDA_VISIBLE_DEVICES": "0",
    "EMULATION_CAPABILITY": "80",
}


class CommandError(Exception):
    pass


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def prepare_model(case: Case, cache: Path) -> Path:
    config = SHAPES[f"tiny-{case.shape}"] | case.settings
    folder = cache / "models" / checksum(json.dumps([config, case.fused_experts]).encode())
    if not (folder / "ids.jsonl").exists():
        write_model(folder / "model", config, tensors_of(config, case.fused_experts))
        write_token_ids(folder / "ids.jsonl", vocabulary=256, samples=12, length=100)
    return folder


def checksums_of(work: Path) -> Checksums:
    found = {
        str(path.relative_to(work)): checksum(path.read_bytes())
        for path in sorted(work.rglob("*"))
        if path.is_file() and (path.parent.name != "shardpress" or path.name in KEPT_FILES)
    }
    for report in work.glob("*/shardpress/report.json"):
        results = json.loads(report.read_text())
        for key in REPORT_KEYS:
            name = f"{report.relative_to(work)}: {key}"
            found[name] = checksum(json.dumps(results.get(key)).encode())
    return found


def run_case(case: Case, build: Path, inputs: Path) -> Checksums:
    module = build / "test-bin/libshardpress_cuda_emulated.so"
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(case.ranks)]
    found: Checksums = {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "JOB").write_text(json.dumps(case.job))
        paths = {"MODEL": inputs / "model", "DATA": inputs / "ids.jsonl", "JOB": work / "JOB"}
        for command in case.commands:
            words = [str(paths.get(word, word)) for word in command.split()] + ["--threads=1"]
            words += [] if words[0] == "convert" else [f"--device={case.device}"]
            result = subprocess.run(
                [*(launcher if case.ranks > 1 else []), build / "bin/shardpress", *words],
                cwd=work,
                env=os.environ | ENVIRONMENT | {"SHARDPRESS_CUDA_MODULE": str(module)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            if result.returncode != 0:
                raise CommandError(f"`{command}` fails:\n{result.stderr[-600:]}")
            if words[0] == "eval":
                scores = json.loads(result.stdout).items()
                found |= {f"eval: {key}": repr(x) for key, x in scores if isinstance(x, float)}
        return found | checksums_of(work)


def expected_of(case: Case, earlier: Path, inputs: Path) -> Checksums:
    key = checksum(f"{case} {inputs.name} {KEPT_FILES} {REPORT_KEYS}".encode())
    record = earlier / "checksums" / key
    if not record.exists():
        found = run_case(case, earlier, inputs)
        record.parent.mkdir(exist_ok=True)
        record.write_text(json.dumps(found))
    return dict(json.loads(record.read_text()))


def is_new(case: Case, earlier: Path) -> bool:
    """Whether the earlier commit lacks the family or the format, going by its own scripts."""
    shapes, cases = (
        (earlier.parent / "scripts" / name).read_text()
        for name in ("generator/shapes.py", "gate/cases.py")
    )
    lacks_format = any(name in case.name and f"{name}/" not in cases for name in NEWER_FORMATS)
    return lacks_format or f'"{case.shape}"' not in shapes


def fault_in(case: Case, earlier: Path, build: Path, inputs: Path) -> str | None:
    try:
        expected = expected_of(case, earlier, inputs)
    except CommandError as error:
        return f"with the earlier build, {error}"
    try:
        found = run_case(case, build, inputs)
    except CommandError as error:
        return str(error)
    differing = [key for key in expected | found if expected.get(key) != found.get(key)]
    return f"differs in {', '.join(differing)}" if differing else None


def main(earlier: Path, build: Path, cache: Path, pattern: str) -> bool:
    chosen = [case for case in all_cases() if re.search(pattern, case.name)]
    cases = [case for case in chosen if not is_new(case, earlier)]
    inputs = [prepare_model(case, cache) for case in cases]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        faults = list(pool.map(lambda case, at: fault_in(case, earlier, build, at), cases, inputs))
    for case, fault in zip(cases, faults, strict=True):
        if fault is not None:
            print(f"{case.name}: {fault}")
    print(f"{faults.count(None)} of {len(cases)} cases give the same bytes")
    if len(chosen) > len(cases):
        print(f"{len(chosen) - len(cases)} more need what the earlier commit lacks")
    return bool(cases) and not any(faults)


if __name__ == "__main__":
    folders = [Path(word).resolve() for word in sys.argv[1:4]]
    sys.exit(not main(folders[0], folders[1], folders[2], "".join(sys.argv[4:5])))
