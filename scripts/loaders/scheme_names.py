"""The schemes that a job can name. This module imports nothing heavy, so any Python can take it."""

import json
from pathlib import Path

_SCHEMA = json.loads((Path(__file__).resolve().parents[2] / "jobs/job.schema.json").read_text())
_NAMES: list[str] = _SCHEMA["properties"]["quantize"]["properties"]["scheme"]["enum"]

SCHEMES = [name for name in _NAMES if not name.startswith(("Q", "IQ", "MXFP4_MOE"))]
"""Those of compressed-tensors. The others are GGUF's types and mixes."""
MODELOPT_SCHEMES = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4", "NVFP4A16", "W4A16")
GGUF_TYPES = [
    *(
        name
        for name in _NAMES
        if name not in SCHEMES and not name.endswith(("_S", "_M", "_L", "_MOE"))
    ),
    "MXFP4",
]
CALIBRATED = ("FP8", "NVFP4")
"""Those that need data even for rounding."""
