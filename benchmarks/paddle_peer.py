"""Quantizes a Paddle checkpoint in a loop over Paddle's CPU operator.

Arguments: SOURCE OUTPUT ALGORITHM. It prints the seconds that the operator alone took.
"""

import os
import sys
import time
from pathlib import Path

import paddle
from safetensors.numpy import load_file, save_file


def main(source: Path, output: Path, algorithm: str) -> None:
    seconds = 0.0
    output.mkdir()
    for file in sorted(source.glob("*.safetensors")):
        tensors = load_file(file)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = paddle.to_tensor(tensors.pop(name))
            start = time.monotonic()
            codes, scales = paddle.nn.quant.weight_quantize(weight, algo=algorithm, arch=80)
            seconds += time.monotonic() - start
            tensors[f"{name}.quant_weight"] = codes.numpy()
            tensors[f"{name}.quant_scale"] = scales.numpy()
        save_file(tensors, output / file.name)
    os.sync()
    print(seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
