"""Times conversions against a copy, and Paddle's quantization against Paddle's own operator."""

import argparse
import shutil
import sys
from pathlib import Path

from large_model import Shape, write_model
from measure import Measurement
from options import CHECKOUT, positive
from programs import HERE
from scale.tables import print_table
from stream_bench import Bench


class Conversions(Bench):
    """The result of each step becomes the source of the next."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.rows: list[dict[str, str]] = []

    def shardpress(self, *arguments: object) -> Measurement:
        return self.run([str(word) for word in (self.program, *arguments)], self.repeats)

    def add(self, name: str, *arguments: object) -> None:
        # Anew each time, since a disk's speed drifts.
        copy = self.copy()
        ours = self.shardpress(*arguments)
        written = sum(file.stat().st_size for file in self.result.iterdir())
        self.rows.append(
            {
                "Conversion": name,
                "Output": f"{written / 1e9:.2f} GB",
                "Time": f"{ours.seconds:.2f} s",
                "Copy": f"{copy.seconds:.2f} s",
                "In copies": f"{ours.seconds / copy.seconds:.2f}",
                "Memory": f"{ours.peak_memory_bytes / 1e6:.0f} MB",
            }
        )

    def convert(self, name: str, *flags: object, source: str = "", output: str = "") -> None:
        self.add(name, "convert", self.model / source, self.result / output, "--to", *flags)
        if not (self.result / "config.json").exists():
            shutil.copy(self.model / "config.json", self.result)
        shutil.rmtree(self.model)
        self.result.rename(self.model)

    def against_paddle(self, bits: int) -> dict[str, str]:
        algorithm = f"weight_only_int{bits}"
        python = ["env", f"PYTHONPATH={Path(sys.prefix) / 'frameworks'}", sys.executable]
        script = [str(word) for word in (HERE / "paddle_peer.py", self.model, self.result)]
        loop = self.run([*python, *script, algorithm], 1)
        operator = float((self.folder / "log.txt").read_text().split()[-1])
        flags = ["--job", f"paddle-int{bits}", "--device", "cpu"]
        ours = self.shardpress("compress", self.model, self.result, *flags)
        return {
            "Algorithm": algorithm,
            "Paddle's loop": f"{loop.seconds:.1f} s",
            "Its operator alone": f"{operator:.1f} s",
            "Its memory": f"{loop.peak_memory_bytes / 1e6:.0f} MB",
            "shardpress": f"{ours.seconds:.2f} s",
            "Speed-up": f"{loop.seconds / ours.seconds:.1f}",
            "Memory": f"{ours.peak_memory_bytes / 1e6:.0f} MB",
        }

    def run_all(self) -> None:
        size = write_model(self.model, Shape(tied=False, blocks=11))
        self.convert("To PyTorch", "torch", output="a.pth")
        self.convert("PyTorch to MindSpore", "mindspore", source="a.pth", output="a.ckpt")
        self.convert("From MindSpore", "hf", source="a.ckpt")
        self.convert("To TensorRT-LLM, tp 4 and pp 2", "trtllm", "--tp", 4, "--pp", 2)
        self.add("`strip`", "strip", "--checkpoint_dir", self.model, "--out_dir", self.result)
        self.convert("From there to tp 2", "trtllm", "--tp", 2)
        self.convert("From TensorRT-LLM", "hf")
        write_model(self.model, Shape(family="ernie4_5", tied=False, blocks=11))
        self.convert("To `.pdparams`", "pdparams")
        self.add(
            "From there to Paddle's safetensors",
            "convert",
            self.model,
            self.result,
            "--to",
            "paddle",
        )
        self.convert("From Paddle", "hf")
        self.convert("To Paddle's safetensors", "paddle")
        print_table(f"{size / 1e9:.2f} GB on {len(self.cores)} cores", self.rows)
        print_table("From Paddle's layout", [self.against_paddle(bits) for bits in (8, 4)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-convert.sh", description=__doc__)
    parser.add_argument("--repeats", type=positive, default=3, help="default: 3")
    default = CHECKOUT / "out" / "bench-convert"
    parser.add_argument("--output", type=Path, default=default, help="needs 6 GB while it runs")
    bench = Conversions(parser.parse_args())
    with bench.workspace(parser):
        bench.run_all()


if __name__ == "__main__":
    main()
