"""The memory that each site really takes, against the cost that its op and its steps state."""

import pytest

from generator.checkpoint import write_model
from generator.shapes import SHAPES
from generator.tokens import write_token_ids
from program import run, succeeded
from tiny_models import write_json

GPTQ = {"quantize": {"method": "gptq"}}
HELD_OUT = {"calibration": {"held_out": 0.25}}
JOBS = {
    "static": {"quantize": {"scheme": "FP8"}},
    "gptq": GPTQ,
    "importance": HELD_OUT | {"quantize": {"scales": "importance"}},
    "wanda": {"prune": {"scope": "matrix"}, "calibration": {"inputs": "dense"}},
    "sparsegpt": HELD_OUT | {"prune": {"method": "sparsegpt", "passes": 1}},
    "corrected": HELD_OUT
    | {"correct": {}, "quantize": {"method": "gptq", "scales": "hessian", "passes": 1}},
}
# Between them they have every op: GQA, fused layers, each residual add, MLA and experts.
CASES = [("llama", job) for job in JOBS]
OTHERS = ("glm4", "deepseek_v3", "gemma3_text", "granitemoe")
CASES += [(family, job) for family in OTHERS for job in ("static", "corrected")]
WIDER = {"hidden_size": 256, "intermediate_size": 768}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("costs")
    for family in {family for family, _ in CASES}:
        write_model(folder / family, SHAPES[f"tiny-{family}"] | WIDER)
    write_token_ids(folder / "ids.jsonl", vocabulary=256, samples=16, length=128)
    return folder


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("family", "job"), CASES)
def test_a_sites_peak_is_within_its_cost(build, inputs, tmp_path, family, job, ranks):
    file = write_json(tmp_path / "job.json", JOBS[job] | {"engine": "any"})
    command = [build / "test-bin/cost_probe", inputs / family, file, inputs / "ids.jsonl"]
    lines = succeeded(run(command, ranks=ranks)).stdout.splitlines()

    assert len(lines) == ranks * (8 if family == "deepseek_v3" else 4)
    print(*lines, sep="\n")
    for line in lines:
        stated, allocated = map(int, line.split()[1:])
        assert 0 < allocated <= stated <= 1.5 * allocated, line
