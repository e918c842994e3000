"""The memory and work that each site really takes, against its op's and its steps' costs."""

from typing import NamedTuple

import pytest

from generator.checkpoint import write_model
from generator.shapes import SHAPES
from generator.tokens import write_token_ids
from program import succeeded
from test_family_logits import ON_GPU
from tiny_models import random_rows, write_json, write_rows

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
# Between them they have GQA, fused layers, each residual add, MLA and experts.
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


class Usage(NamedTuple):
    kind: str
    name: str
    stated_bytes: int
    bytes: int
    stated_flops: int
    flops: int


def probe(program, build, model, job, data, *first_block, ranks=1):
    file = write_json(program.fresh_path("job.json"), job | {"engine": "any"})
    command = [build / "test-bin/cost_probe", model, file, data, *first_block]
    lines = succeeded(program.start(command, ranks=ranks)).stdout.splitlines()
    print(*lines, sep="\n")
    return [Usage(kind, name, *map(int, rest)) for kind, name, *rest in map(str.split, lines)]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("family", "job"), CASES)
def test_a_sites_peak_is_within_its_cost(program, build, inputs, family, job, ranks):
    usages = probe(program, build, inputs / family, JOBS[job], inputs / "ids.jsonl", ranks=ranks)
    sites = [each for each in usages if each.kind == "site"]

    assert len(sites) == ranks * (8 if family == "deepseek_v3" else 4)
    for site in sites:
        assert 0 < site.bytes <= site.stated_bytes <= 1.5 * site.bytes, site


@pytest.fixture(scope="module")
def whole_chunks(tmp_path_factory):
    """A scan's work is stated without the padding of a sample's last chunk."""
    return write_rows(tmp_path_factory.mktemp("costs") / "ids.jsonl", random_rows([128, 64] * 2))


def assert_costs_hold(usages):
    assert {"site", "ops"} <= {each.kind for each in usages}
    for each in usages:
        assert each.bytes <= each.stated_bytes, each
        if each.kind == "site":
            assert each.stated_bytes <= 1.5 * each.bytes, each
    # Ranks take turns at a router's batches, so its work is stated as their mean.
    for key in {each[:2] for each in usages}:
        ranks = [each for each in usages if each[:2] == key]
        stated = sum(each.stated_flops for each in ranks)
        assert stated == pytest.approx(sum(each.flops for each in ranks), rel=0.05), key


UNUSUAL = [*ON_GPU, "kimi_linear", "granitemoehybrid", "qwen3_next+mtp"]
IN_CI = ("qwen4_exp", "deepseek_v4", "nemotron_h+latent")
IN_GROUPS = {"quantize": JOBS["corrected"]["quantize"] | {"group_size": 32}}
UNUSUAL_JOBS = {"static": JOBS["static"], "corrected": JOBS["corrected"] | IN_GROUPS}


@pytest.mark.parametrize(
    ("job", "ranks"),
    [
        ("static", 3),
        *(pytest.param("corrected", ranks, marks=pytest.mark.slow) for ranks in (1, 3)),
    ],
)
@pytest.mark.parametrize("name", UNUSUAL)
def test_every_ops_cost_holds(program, build, family, whole_chunks, name, job, ranks):
    arguments = [family(name), UNUSUAL_JOBS[job], whole_chunks, 0]
    assert_costs_hold(probe(program, build, *arguments, ranks=ranks))


@pytest.mark.parametrize(
    ("job", "ranks"), [("static", 2), pytest.param("corrected", 1, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=() if each in IN_CI else pytest.mark.slow) for each in UNUSUAL],
)
def test_emulated_costs_hold(emulated, build, family, whole_chunks, name, job, ranks):
    arguments = [family(name), UNUSUAL_JOBS[job], whole_chunks, 0]
    assert_costs_hold(probe(emulated, build, *arguments, ranks=ranks))


@pytest.mark.parametrize("name", ["qwen3_next", "kimi_linear", "nemotron_h"])
def test_a_scans_memory_is_at_most_linear_in_the_length(program, build, family, tmp_path, name):
    def first_site(length):
        data = write_rows(tmp_path / f"{length}.jsonl", random_rows([length]))
        job = JOBS["static"] | {"calibration": {"length": length}}
        usages = probe(program, build, family(name), job, data, 0)
        assert_costs_hold(usages)
        return usages[0]

    short, long = first_site(512), first_site(2048)
    assert short.bytes < long.bytes <= 4 * short.bytes
    assert long.flops == 4 * short.flops
