"""Compares our GGUF files with llama.cpp's own. scripts/bench-gguf.sh starts this."""

import json
import os
import re
import shutil
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import programs
from accuracy.texts import write_source_code
from children import find_model, output_of, reporting_errors, say
from loaders import llama_cpp
from measure import BenchmarkError, Measurement, measure
from options import CHECKOUT, common_parser, names, parse_common, positive

DESCRIPTION = """\
Quantizes a model with shardpress, and with llama-imatrix and llama-quantize, on the same tokens:
the first chunks of the calibration text. llama-perplexity then gives each file's KL divergence from
the unquantized one. conda-forge's llama.cpp has no AVX2, so for fair times, set
SHARDPRESS_LLAMA_CPP to a folder with the programs of a build that has."""
CHUNK = 512
Settings = dict[str, str]


def parse_options() -> Namespace:
    parser = common_parser("scripts/bench-gguf.sh", DESCRIPTION, length=CHUNK)
    add = parser.add_argument
    add("--mixes", type=names, default=["Q4_K_M"], help="with commas between (default: Q4_K_M)")
    add("--plain", action="store_true", help="also run plain GPTQ into the first mix")
    add("--generate", action="store_true", help="also let the model write as many samples again")
    add("--ours-only", action="store_true", help="leave out llama.cpp's own files")
    add("--chunks", type=positive, default=8, help="of each test text (default: %(default)s)")
    add("--output", type=Path, default=CHECKOUT / "out" / "gguf", help="default: out/gguf")
    return parse_common(parser)


@dataclass(frozen=True)
class Comparison:
    options: Namespace
    model: Path

    @property
    def dense(self) -> Path:
        return Path(self.options.output, "dense.gguf")

    @property
    def imatrix(self) -> Path:
        return Path(self.options.output, "imatrix.gguf")

    def llama(self, name: str, *arguments: str | Path) -> list[str]:
        return [str(each) for each in (llama_cpp.program(name), *arguments)]

    def timed(self, label: str, command: list[str]) -> Measurement:
        say(f"running {label}")
        return measure(command, os.environ, self.options.output / f"{label}.log")

    def perplexity(self, file: Path, text: Path, *flags: str) -> str:
        """The first run on a text saves the logits that later ones compare with."""
        arguments: list[str | Path] = ["--model", file, "--file", text, "--ctx-size", str(CHUNK)]
        arguments += ["--chunks", str(self.options.chunks), "--threads", self.threads]
        arguments += ["--kl-divergence-base", self.options.output / f"{text.name}.logits"]
        return llama_cpp.run("perplexity", *arguments, *flags)

    @property
    def threads(self) -> str:
        return str(len(self.options.cores))

    def row(self, title: str, file: Path, texts: list[Path], steps: list[Measurement]) -> str:
        say(f"scoring {title}")
        cells = [title, f"{file.stat().st_size / 1e6:.1f} MB"]
        for text in texts:
            found = re.search(r"Mean +KLD: +(\S+)", self.perplexity(file, text, "--kl-divergence"))
            if found is None:
                raise BenchmarkError(f"llama-perplexity gave no KL for {file}")
            cells.append(f"{float(found[1]):.4f}")
        cells.append(f"{sum(step.cpu_seconds for step in steps):.0f} s")
        cells.append(f"{max(step.peak_memory_bytes for step in steps) / 1e6:.0f} MB")
        return f"| {' | '.join(cells)} |"

    def calibration(self) -> Path:
        """The chunks that llama-imatrix takes, which are the first of the text."""
        options = self.options
        ids = llama_cpp.token_ids(self.dense, options.calibration_text.read_text())
        rows = [ids[i * options.length :][: options.length] for i in range(options.samples)]
        file = Path(options.output, "calibration.jsonl")
        file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        return file

    def observe(self) -> Measurement:
        options = self.options
        command = self.llama("imatrix", "--model", self.dense, "--file", options.calibration_text)
        command += ["--ctx-size", str(options.length), "--chunks", str(options.samples), "--no-ppl"]
        return self.timed("imatrix", [*command, "--threads", self.threads, "-o", str(self.imatrix)])

    def theirs(self, mix: str, observing: Measurement, texts: list[Path]) -> str:
        file = self.options.output / "llama.cpp.gguf"
        command = self.llama("quantize", "--imatrix", self.imatrix, self.dense, file, mix)
        steps = [observing, self.timed("quantize", [*command, self.threads])]
        row = self.row(f"*llama.cpp's {mix}*", file, texts, steps)
        file.unlink()
        return row

    def ours(
        self, title: str, recipe: str | None, settings: Settings, data: Path, texts: list[Path]
    ) -> str:
        options = self.options
        # The model's own samples come on top of the text's.
        samples = options.samples * (2 if "calibration.generate" in settings else 1)
        task = programs.Task(
            recipe or "gptq", self.model, data, samples, options.length, options.cores
        )
        program, ranks = options.build / "bin" / "shardpress", len(options.cores)
        run = programs.shardpress(task, program, ranks, options.output, settings, recipe)
        shutil.rmtree(run.output, ignore_errors=True)
        say(f"running {title}")
        took = measure(run.command, run.environment, Path(f"{run.output}.log"))
        row = self.row(title, run.output / "model.gguf", texts, [took])
        shutil.rmtree(run.output)
        return row

    def run(self) -> None:
        options = self.options
        code = options.output / "source-code.txt"
        write_source_code(code)
        texts = [options.test_text, code]
        program = options.build / "bin" / "shardpress"
        # llama.cpp runs float16 faster than bfloat16 on most processors.
        flags = ["--to", "gguf", "--dtype", "float16", "--overwrite"]
        output_of([program, "convert", self.model, self.dense, *flags])
        for text in texts:
            self.perplexity(self.dense, text)
        observing = None if options.ours_only else self.observe()

        data = self.calibration()
        print("| File | Size | KL, prose | KL, source code | CPU time | Memory |")
        print("|---|--:|--:|--:|--:|--:|")
        for mix in options.mixes:
            if observing:
                print(self.theirs(mix, observing, texts), flush=True)
            recipe = f"gguf-{mix.lower()}"
            rows: list[tuple[str, str | None, Settings]] = [(f"`{recipe}`", recipe, {})]
            if options.generate:
                rows.append(
                    (f"`{recipe}`, with its own samples", recipe, {"calibration.generate": "{}"})
                )
            if options.plain and mix == options.mixes[0]:
                plain = {"quantize.scheme": mix, "quantize.method": "gptq"}
                rows.append((f"Plain GPTQ into {mix}", None, plain))
            for row in rows:
                print(self.ours(*row, data, texts), flush=True)
        for file in (self.dense, *options.output.glob("*.logits")):
            file.unlink()


def benchmark(options: Namespace) -> None:
    if not llama_cpp.is_installed():
        raise BenchmarkError("llama.cpp is not installed; install micromamba, and run this again")
    os.sched_setaffinity(0, options.cores)
    options.output.mkdir(parents=True, exist_ok=True)
    Comparison(options, find_model(options.model)).run()


if __name__ == "__main__":
    with reporting_errors():
        benchmark(parse_options())
