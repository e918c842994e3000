"""Measures what llama.cpp does with each architecture and each type of our GGUF files."""

from pathlib import Path

from loaders import gguf_models, llama_cpp, table
from loaders.program import compress, run
from loaders.scheme_names import CODECS

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# llama.cpp looks GELU up in a table of float16.
FLOAT32_TOLERANCE = 3e-4
# llama.cpp rounds a layer's inputs to 8 bits, or to the weights' type.
TOLERANCE = 0.05


def outcome(file: Path, dense: Path, tolerance: float) -> str:
    try:
        logits = llama_cpp.last_logits(file, gguf_models.PROMPT)
    except llama_cpp.LlamaCppError:
        return "fails"
    return "loads" if gguf_models.logit_error(dense, logits) <= tolerance else "misreads"


def converted(source: Path, dtype: str) -> Path:
    file = source.with_name(f"{source.name}-{dtype}.gguf")
    run("convert", source, file, "--to", "gguf", "--dtype", dtype, "--overwrite").check_returncode()
    return file


def measure(work: Path) -> list[table.Row]:
    outcomes: dict[str, str] = {}
    for name in gguf_models.MODELS:
        source = gguf_models.build(name, work / name)
        architecture = name.split("+")[0]
        if outcomes.get(architecture, "loads") == "loads":
            file = converted(source, "float32")
            outcomes[architecture] = outcome(file, source, FLOAT32_TOLERANCE)
    source = work / "llama"
    for name, dtype in FLOATS.items():
        outcomes[name] = outcome(converted(source, dtype), source, TOLERANCE)
    for name in CODECS:
        job = {"quantize": {"scheme": name}, "format": "gguf", "format_options": {"pure": True}}
        output = compress(source, work / name, job)
        if isinstance(output, str):
            raise RuntimeError(output)
        dense = work / f"{name}-decoded"
        run("convert", output.folder, dense, "--to", "hf").check_returncode()
        outcomes[name] = outcome(output.folder / "model.gguf", dense, TOLERANCE)
    return [{"format": f"gguf: {name}", "llama.cpp": each} for name, each in outcomes.items()]
