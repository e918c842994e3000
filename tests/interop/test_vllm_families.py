"""vLLM loads calibrated outputs of the families most in demand. See test_vllm.py."""

import os

import pytest

from loaders.vllm_judge import Case, judge
from program import report_of, succeeded
from swept import tiny
from tiny_models import random_rows, write_rows

pytestmark = pytest.mark.skipif(
    os.environ.get("SHARDPRESS_SLOW_TESTS") != "1", reason="run scripts/engine-checks.sh"
)

DENSE = ["qwen3_5", "gemma4", "gemma4_text+shared_kv", "gemma4_unified"]
MIXTURES = ["qwen3_5_moe+fused+mtp", "gemma4+moe", "gemma4_text+moe", "glm_moe_dsa"]
MIXTURES += ["nemotron_h", "nemotron_h+latent", "deepseek_v4"]
CACHE_LATENTS = {"glm_moe_dsa", "deepseek_v4"}
# Each recipe, and the card that it is meant for.
CARDS = {"w4a16-best": 90, "fp8": 90, "fp8-static": 90, "experts-w4a16": 90, "experts-nvfp4": 100}
CASES = [
    (name, recipe)
    for name in DENSE + MIXTURES
    for recipe in CARDS
    if name in MIXTURES or not recipe.startswith("experts")
]


@pytest.fixture(scope="module")
def verdicts(request, program, tmp_path_factory):
    """Of the selected tests alone, and in one batch, since vLLM is slow to start."""
    data = write_rows(tmp_path_factory.mktemp("data") / "ids.jsonl", random_rows([128] * 24))
    cases = {}
    for item in request.session.items:
        if item.module is not request.module:
            continue
        name, recipe = item.callspec.params["name"], item.callspec.params["recipe"]
        source, decoded = tiny(program, name), program.fresh_path("decoded")
        flags = ["--engine", "vllm", "--threads", "1"]
        flags += ["--set", "kv_cache=null"] if name in CACHE_LATENTS else []
        output = program.compress(source, recipe, None if recipe == "fp8" else data, flags)
        succeeded(program.run("convert", output, decoded, "--to", "hf"))
        cases[name, recipe] = Case(output, decoded, CARDS[recipe])
    return dict(zip(cases, zip(cases.values(), judge([*cases.values()]), strict=True), strict=True))


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_vllm_holds_our_weights(verdicts, name, recipe):
    case, verdict = verdicts[name, recipe]
    print(name, recipe, verdict)
    assert verdict.outcome == "loads", verdict
    assert verdict.detail.startswith("weights match the decoded"), verdict
    assert verdict.kernel and ("Experts" in verdict.kernel) == (name in MIXTURES), verdict
    assert report_of(case.checkpoint)["engines"]["vllm"] == "loads"
