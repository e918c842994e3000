"""SGLang's config matching judges our outputs. scripts/engine-checks.sh runs these."""

import os
import shutil

import pytest

from loaders import schemes
from loaders.release_keys import add_release_keys
from loaders.sglang_judge import Case, judge
from loaders.tiny_models import build as build_tiny
from tiny_models import read_json, read_tensors, write_checkpoint, write_json

pytestmark = pytest.mark.skipif(
    os.environ.get("SHARDPRESS_SLOW_TESTS") != "1", reason="run scripts/engine-checks.sh"
)

# SGLang fuses the shared expert into the routed ones only where there are 256 of those.
DEEPSEEK = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
}


def job_for(scheme, **overrides):
    """`overrides` gives the scheme of the layers that have a part of that name."""
    changes = [
        {"match": rf"re:.*\.{k}(\.|$)", "quantize": {"scheme": v}} for k, v in overrides.items()
    ]
    return {"quantize": {"scheme": scheme}, "overrides": changes}


# The source, and a job for SGLang whose output must match.
JOBS = {
    "one scheme": ("llama", job_for("W4A16")),
    "native block FP8": ("qwen3_moe", job_for("FP8_BLOCK") | {"format": "fp8"}),
    **{
        f"mixed precision in {name}": (name, job_for("W4A16", o_proj="W8A16"))
        for name in ("llama", "qwen3", "mixtral", "glm4_moe")
    },
    "experts with a scheme of their own": ("qwen3_moe", job_for("FP8_DYNAMIC", experts="W4A16")),
    "shared and routed experts that differ": ("deepseek", job_for("FP8_DYNAMIC", experts="W4A16")),
    "latent attention in FP8 blocks": ("deepseek", job_for("FP8_BLOCK", experts="W4A16")),
    "a dense tower": ("qwen2_5_vl", job_for("W4A16")),
    "a dense prediction layer": ("deepseek+mtp", job_for("W4A16")),
}


def write_source(name, folder):
    if name == "deepseek":
        schemes.write_model(folder, "deepseek_v3", DEEPSEEK)
    elif name == "deepseek+mtp":
        write_61_blocks_and_a_prediction_layer(folder)
    else:
        build_tiny(name, folder)
    add_release_keys(folder)
    return folder


def write_61_blocks_and_a_prediction_layer(folder):
    """SGLang renames only a prediction layer that is block 61, as in DeepSeek-V3."""
    build_tiny("deepseek_v3+mtp", folder)
    config, tiny = read_json(folder / "config.json"), read_tensors(folder)
    copies = {"0": range(60), "1": [60], "2": [61]}
    tensors = {name: value for name, value in tiny.items() if ".layers." not in name}
    for name in sorted(tiny.keys() - tensors.keys()):
        _, _, block, rest = name.split(".", 3)
        tensors |= {f"model.layers.{copy}.{rest}": tiny[name].clone() for copy in copies[block]}
    shutil.rmtree(folder)
    write_checkpoint(
        folder, config | {"num_hidden_layers": 61, "first_k_dense_replace": 60}, tensors
    )


@pytest.fixture(scope="module")
def verdicts(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    sources = {name: write_source(name, folder / name) for name in {n for n, _ in JOBS.values()}}
    cases = {}
    for title, (name, job) in JOBS.items():
        output = program.compress(sources[name], job, flags=["--engine", "sglang"])
        cases[title] = Case(output, sources[name], draft=name.endswith("+mtp"))
    return dict(zip(cases, judge(list(cases.values())), strict=True))


@pytest.mark.parametrize("title", JOBS)
def test_every_layer_gets_its_scheme(verdicts, title):
    assert verdicts[title].outcome == "matches", verdicts[title]


def test_experts_from_gptq_may_use_the_triton_kernel(program, calibration, tmp_path):
    source = write_source("qwen3_moe", tmp_path / "source")
    output = program.compress(source, "w4a16-gptq", calibration, ["--engine", "sglang"])

    (verdict,) = judge([Case(output, source, sm=100)])

    assert verdict.outcome == "matches" and "WNA16TritonMoE" in verdict.schemes, verdict


def test_configs_that_misstate_a_layer_are_caught(program, tmp_path):
    source = write_source("qwen3_moe", tmp_path / "source")
    job = job_for("FP8_DYNAMIC") | {"ignore": ["lm_head", r"re:.*\.experts\."]}
    output = program.compress(source, job, flags=["--engine", "sglang"])

    def declaring(name, targets, ignore):
        config = read_json(output / "config.json")
        declared = config["quantization_config"]
        (group,) = (group for group in declared["config_groups"].values() if group["targets"])
        declared |= {"config_groups": {"group_0": group | {"targets": targets}}, "ignore": ignore}
        write_json(shutil.copytree(output, tmp_path / name) / "config.json", config)
        return Case(tmp_path / name, source)

    right, cast, untargeted = judge(
        [
            declaring("right", ["Linear"], job["ignore"]),
            declaring("cast", ["Linear"], ["lm_head"]),
            declaring("untargeted", [r"re:.*\.o_proj"], job["ignore"]),
        ]
    )

    assert right.outcome == "matches", right
    assert cast.outcome == "misreads" and "experts.w13_weight is cast" in cast.detail, cast
    assert untargeted.outcome == "fails" and "qkv_proj" in untargeted.detail, untargeted
