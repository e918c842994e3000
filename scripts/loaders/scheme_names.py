"""The schemes that a job can name. This module imports nothing heavy, so any Python can take it."""

import json
from pathlib import Path

_SCHEMA = json.loads((Path(__file__).resolve().parents[2] / "jobs/job.schema.json").read_text())
_NAMES: list[str] = _SCHEMA["properties"]["quantize"]["properties"]["scheme"]["enum"]

SCHEMES = [name for name in _NAMES if not name.startswith(("Q", "IQ", "MXFP4_MOE"))]
"""Those of compressed-tensors. The others are GGUF's types and mixes."""
MODELOPT_SCHEMES = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4", "NVFP4A16", "W4A16")
CODECS = [
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"),
]
"""GGUF's types."""
CALIBRATED = ("FP8", "NVFP4")
"""Those that need data even for rounding."""
