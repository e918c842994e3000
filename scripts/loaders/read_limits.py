"""What engines that cannot be run here were read to do, by probe. Nothing here claims a load."""

from loaders import table
from loaders.table import Result

OTHER_WIDTHS = ("W2A16", "W3A16", "W5A16", "W6A16", "W7A16")

# TensorRT-LLM 1.3 parses FP8 by row or block, NVFP4 with its inputs, and MXFP4.
TRTLLM_FAILS = (
    *OTHER_WIDTHS,
    *("W4A16", "W4A16_ASYM", "W8A16", "W4A8", "W4AFP8", "FP8", "NVFP4A16", "MXFP8", "MXFP8A16"),
    *("sparse-bitmask", "sparse-24-bitmask"),
)
TRTLLM_MISREADS = {"W8A8": "it takes the integers for FP8"}

# SGLang 1.0.1, beyond what its config matching shows.
SGLANG_FAILS = (*OTHER_WIDTHS, "W4A8", "MXFP8A16")
SGLANG_FAILS_EXACTLY = ("W4AFP8", "W8A8 experts")

# Its INT4 kernels take groups of 64 and 128. Its experts have no FP8 by row, and INT4 only with
# stored scales for their inputs.
TRTLLM_FAILS_FROM = (
    *("modelopt W4A16 in groups of 16", "modelopt W4A16 in groups of 32"),
    *("modelopt W4A16 experts", "modelopt FP8_DYNAMIC experts", "FP8_DYNAMIC experts"),
)

READ = "read in its source"


def scheme_of(probe: str) -> str:
    return probe.split(" ")[0]


def of_trtllm(probe: str) -> Result:
    if scheme_of(probe) in TRTLLM_MISREADS:
        return table.result("misreads", f"{TRTLLM_MISREADS[scheme_of(probe)]}; {READ}")
    fails = scheme_of(probe) in TRTLLM_FAILS or probe.startswith(TRTLLM_FAILS_FROM)
    return table.result("fails", READ) if fails else "untested"


def of_sglang(probe: str) -> Result:
    fails = scheme_of(probe) in SGLANG_FAILS or probe in SGLANG_FAILS_EXACTLY
    return table.result("fails", READ) if fails else "untested"
