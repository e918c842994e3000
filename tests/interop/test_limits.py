"""Input past each limit of docs/limits.md is refused, under a cap of 500 MB.

scripts/bench-failures.sh times the same refusals.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from oversized_inputs import (
    CAP_BYTES,
    CASES,
    CONFIG,
    DATA,
    INDEX,
    JOB,
    add_job_and_data,
    safetensors,
)
from program import Program, assert_nothing_loadable, succeeded, the_error
from tiny_models import decoder_config, write_json, write_model


@pytest.fixture
def model(tmp_path: Path) -> Iterator[Path]:
    folder = write_model(tmp_path / "damaged", decoder_config())
    add_job_and_data(folder)
    yield folder
    shutil.rmtree(folder)  # pytest would keep gigabytes of these.


@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused_cheaply(program: Program, model: Path, case: str) -> None:
    damage, file, limit = CASES[case]
    damage(model)
    output = model.parent / "output"
    command = program.compress_command(model, output, model / JOB, model / DATA, ["--threads", 1])

    message = the_error(program.start(["prlimit", f"--data={CAP_BYTES}", *command]))

    assert file in message
    assert f"exceeds the limit of {limit}" in message
    assert_nothing_loadable(output)


def test_a_checkpoint_with_the_tensors_of_the_largest_models_is_read(
    program: Program, tmp_path: Path
) -> None:
    """Kimi-K2 in NVFP4 has about 280,000. Here they are even in one file."""
    names = [
        f"language_model.model.layers.{block}.mlp.experts.{expert}.down_proj.part_{part}"
        for block in range(61)
        for expert in range(384)
        for part in range(12)
    ]
    header = {
        name: {"dtype": "U8", "shape": [1, 1], "data_offsets": [i, i + 1]}
        for i, name in enumerate(names)
    }
    (tmp_path / "a").write_bytes(safetensors(json.dumps(header)) + bytes(len(names)))
    write_json(tmp_path / INDEX, {"weight_map": dict.fromkeys(names, "a")})
    write_json(tmp_path / CONFIG, {})
    assert f"weights: {61 * 384 * 12}\n" in succeeded(program.run("inspect", tmp_path)).stdout
