"""The process in SGLang's overlay: python -m loaders.sglang_worker SM BATCH"""

import gc
import importlib
import sys
from pathlib import Path

import torch

from loaders.card import pretend_in_torch
from loaders.overlay import serve
from loaders.stubs import is_within, stub_modules

# What SGLang imports and config matching does not need.
STUBBED = ("cutlass", "deep_gemm", "flashinfer", "gguf", "sgl_kernel", "tilelang", "torchaudio")


def main() -> None:
    sm, batch = int(sys.argv[1]), Path(sys.argv[2])
    # These probe the GPU when they are imported, so they come before there seems to be one.
    for library in ("transformers.modeling_utils", "compressed_tensors", "torchvision"):
        importlib.import_module(library)
    sys.modules["vllm"] = None  # type: ignore[assignment]  # Its overlay only lends its libraries.
    stub_modules(lambda name: is_within(name, STUBBED))
    pretend_in_torch(sm)
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1
    torch.cuda.set_device = lambda device: None
    from loaders import sglang_verdict

    gc.freeze()
    serve(batch, sglang_verdict.examine)


if __name__ == "__main__":
    main()
