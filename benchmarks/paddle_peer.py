"""Prints the seconds that Paddle's CPU operator takes on a Paddle checkpoint's linear weights.

Importing, reading and writing are left out, which favours it. Arguments: FOLDER ALGORITHM
"""

import sys
import time
from pathlib import Path

import paddle
from safetensors import safe_open


def main() -> None:
    seconds = 0.0
    for file in sorted(Path(sys.argv[1]).glob("*.safetensors")):
        with safe_open(file, "np") as tensors:
            for name in filter(lambda name: name.endswith("_proj.weight"), tensors.keys()):
                weight = paddle.to_tensor(tensors.get_tensor(name))
                start = time.monotonic()
                paddle.nn.quant.weight_quantize(weight, algo=sys.argv[2], arch=80)
                seconds += time.monotonic() - start
    print(seconds)


if __name__ == "__main__":
    main()
