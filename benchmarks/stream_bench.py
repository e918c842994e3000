"""Times compression that needs no data against a copy, and against llm-compressor."""

import argparse
import json
import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from large_model import Shape, write_model
from measure import BenchmarkError, Measurement, measure
from options import BUILD, CHECKOUT, positive, whole_cores
from programs import HERE, cpu_environment

SCHEMES = ("FP8_DYNAMIC", "W4A16")
NARROW = Shape(vocabulary=1024)
SIZES = {
    "1 GB": replace(NARROW, blocks=8),
    "3 GB": replace(NARROW, blocks=25),
    "10 GB": replace(NARROW, blocks=82),
    "one tensor of 2 GB": Shape(family="unknown", single=(65536, 16384)),
    "100,000 tensors": Shape(family="unknown", hidden=128, mlp=128, blocks=65, experts=512),
}


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.folder: Path = options.output.resolve()
        self.repeats: int = options.repeats
        self.cores = whole_cores()[:2]
        self.model, self.result = self.folder / "model", self.folder / "result"
        self.program = BUILD / "bin" / "shardpress"

    @contextmanager
    def workspace(self, parser: argparse.ArgumentParser) -> Iterator[None]:
        """Pins the cores, and removes the large files afterwards."""
        os.sched_setaffinity(0, self.cores)
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.model.exists() or self.result.exists():
            parser.error(f"--output: {self.folder} already has a model or result; remove them")
        try:
            yield
        except BenchmarkError as error:
            sys.exit(f"{parser.prog}: error: {error}")
        finally:
            for folder in (self.model, self.result):
                shutil.rmtree(folder, ignore_errors=True)

    def run(self, command: list[str], repeats: int) -> Measurement:
        """Returns the run of median time. Each starts with the source cached and the disk idle."""
        runs = []
        for _ in range(repeats):
            shutil.rmtree(self.result, ignore_errors=True)
            for file in filter(Path.is_file, self.model.iterdir()):
                with file.open("rb", buffering=0) as stream:
                    while stream.read(1 << 24):
                        pass
            os.sync()
            runs.append(measure(command, cpu_environment(len(self.cores)), self.folder / "log.txt"))
        median = statistics.median_low(run.seconds for run in runs)
        return next(run for run in runs if run.seconds == median)

    def copy(self) -> Measurement:
        script = 'cp -r --reflink=never "$0" "$1" && sync'
        return self.run(["sh", "-c", script, str(self.model), str(self.result)], self.repeats)

    def ours(self, scheme: str, ranks: int) -> tuple[Measurement, int, float]:
        """Also returns the largest peak memory of a rank, and how often the source was read."""
        launcher = ["mpirun", "-n", str(ranks), "--bind-to", "none"] if ranks > 1 else []
        command = [*launcher, str(self.program), "compress", str(self.model), str(self.result)]
        command += ["--device", "cpu", "--threads", str(len(self.cores) // ranks)]
        measured = self.run([*command, "--set", f"quantize.scheme={scheme}"], self.repeats)
        report = json.loads((self.result / "shardpress" / "report.json").read_text())
        read = sum(rank["bytes_read"] for rank in report["ranks"]) / report["source_bytes"]
        return measured, max(rank["peak_memory_bytes"] for rank in report["ranks"]), read

    def peer(self, scheme: str) -> Measurement:
        script = HERE / "stream_peer.py"
        return self.run([sys.executable, str(script), str(self.model), str(self.result), scheme], 1)

    def compare(self) -> None:
        size = write_model(self.model, Shape())
        copy = self.copy()
        print(
            f"\n{size / 1e9:.2f} GB on {len(self.cores)} cores. cp -r, sync: {copy.seconds:.2f} s\n"
        )
        print("| Scheme | Program | Time | Copies | Speed-up | Memory per rank | Read |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for scheme in SCHEMES:
            peer = self.peer(scheme)
            print(
                f"| {scheme} | llm-compressor | {peer.seconds:.1f} s | "
                f"{peer.seconds / copy.seconds:.2f} | | {peer.peak_memory_bytes / 1e6:.0f} MB | |"
            )
            for ranks in sorted({1, len(self.cores)}):
                ours, memory, read = self.ours(scheme, ranks)
                threads = len(self.cores) // ranks
                print(
                    f"| | shardpress, {ranks} x {threads} | {ours.seconds:.2f} s | "
                    f"{ours.seconds / copy.seconds:.2f} | {peer.seconds / ours.seconds:.1f} | "
                    f"{memory / 1e6:.0f} MB | {read:.2f} |",
                    flush=True,
                )

    def scale(self) -> None:
        print("\n| Source | Size | W4A16 | Per GB | Memory per rank |\n|---|--:|--:|--:|--:|")
        for name, shape in SIZES.items():
            gigabytes = write_model(self.model, shape) / 1e9
            ours, memory, _ = self.ours("W4A16", len(self.cores))
            print(
                f"| {name} | {gigabytes:.2f} GB | {ours.seconds:.2f} s | "
                f"{ours.seconds / gigabytes:.2f} s | {memory / 1e6:.0f} MB |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-stream.sh", description=__doc__)
    parser.add_argument("--only", choices=["compare", "scale"], help="default: both tables")
    parser.add_argument("--repeats", type=positive, default=3, help="default: 3")
    default = CHECKOUT / "out" / "bench-stream"
    parser.add_argument("--output", type=Path, default=default, help="needs 13 GB while it runs")
    options = parser.parse_args()
    bench = Bench(options)
    with bench.workspace(parser):
        if options.only != "scale":
            bench.compare()
        if options.only != "compare":
            bench.scale()


if __name__ == "__main__":
    main()
