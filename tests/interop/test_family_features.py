"""What the newer blocks ask of smoothing, snapshots, caches and the reading of configs."""

import pytest
import torch

import judge
from families import write_family
from family_configs import yarn
from interruptions import Job
from program import assert_same_checkpoint, modules_of, report_of
from tiny_models import (
    random_rows,
    read_json,
    read_rows,
    read_tensors,
    same_bytes,
    write_checkpoint,
)

GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32}, "engine": "any"}
SMOOTH = {"smooth": {"method": "smoothquant"}}
SCAN = "model.layers.0.linear_attn"


def edited(source, folder, changes):
    config = read_json(source / "config.json")
    config.get("text_config", config).update(changes)
    return write_checkpoint(folder, config, read_tensors(source))


def test_smoothing_rescales_the_dense_readers_of_a_norm(program, family, calibration):
    source = family("qwen3_5_text")
    before, after = map(read_tensors, (source, program.compress(source, SMOOTH, calibration)))
    norm = "model.layers.0.input_layernorm.weight"
    factors = (1 + before[norm]) / (1 + after[norm])
    assert factors.std() > 0.01
    for reader in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"):
        name = f"{SCAN}.{reader}.weight"
        torch.testing.assert_close(after[name], before[name] * factors, rtol=1e-4, atol=0)


def test_an_ignored_reader_keeps_its_bytes_and_its_norm(program, family, calibration):
    source, job = family("qwen3_5_text"), SMOOTH | {"ignore": [f"{SCAN}.in_proj_a"]}
    before, after = map(read_tensors, (source, program.compress(source, job, calibration)))
    for name in ("model.layers.0.input_layernorm.weight", f"{SCAN}.in_proj_a.weight"):
        assert same_bytes(before[name], after[name])


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma2"])
def test_smoothing_a_gain_of_one_plus_w_in_bfloat16(program, calibration, tmp_path, name):
    """It may cost what rounding the weights once more does, and no more."""
    source = write_family(tmp_path / "narrow", name, torch.bfloat16)
    rows = random_rows([60, 40], seed=5)
    reference = judge.load(source)
    smoothed = judge.load(program.compress(source, SMOOTH, calibration))
    wide = judge.load(source)
    for each in wide.parameters():
        each.data *= 1 + (torch.rand_like(each) - 0.5) / 128
    loss, noise = (judge.scores(each, rows, reference)["kl"] for each in (smoothed, wide))
    assert 0 < loss < 2 * noise


@pytest.mark.parametrize(
    ("name", "replays"),
    [
        ("deepseek_v4", False),
        ("qwen4_exp", False),
        ("gemma4_text", False),
        ("gemma4_text+shared", True),
        ("glm_moe_dsa+shared", True),
    ],
)
def test_a_stopped_job_goes_on(program, build, family, calibration, name, replays):
    """A snapshot holds every stream, but no keys or choices that a later block takes over."""
    job = Job(program, build, family(name), GPTQ | {"correct": {}}, calibration)
    job.stop_after_blocks(1, ranks=2)
    job.finish(job.unbroken(), ranks=3)
    assert report_of(job.output)["resumed"]["replayed_blocks"] == int(replays)


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", "qwen3_vl_moe", "granitemoehybrid"])
def test_dense_fused_experts_are_replayed(program, build, family, calibration, name):
    job = Job(program, build, family(name), GPTQ | {"format": "hf"}, calibration)
    job.kill_at_shard(3)
    assert "replayed block 1/" in job.finish(job.unbroken(), ranks=2).stderr


@pytest.mark.parametrize("inputs", ["block", "dense"])
@pytest.mark.parametrize(
    "name", ["qwen4_exp", "gemma4_text+shared", "glm5_next+other", "deepseek_v4"]
)
def test_other_inputs_give_the_same_bytes_on_any_ranks(program, family, calibration, name, inputs):
    job = GPTQ | {"calibration": {"inputs": inputs}}
    assert_same_checkpoint(
        *(program.compress(family(name), job, calibration, ranks=n) for n in (1, 3))
    )


@pytest.mark.parametrize(
    "name", ["qwen4_exp", "gemma4_text+shared", "glm5_next+other", "deepseek_v4"]
)
def test_block_inputs_are_dense_in_the_first_block_alone(program, family, calibration, name):
    block, dense = (
        read_tensors(
            program.compress(family(name), GPTQ | {"calibration": {"inputs": each}}, calibration)
        )
        for each in ("block", "dense")
    )
    differing = [key for key in block if not same_bytes(block[key], dense[key])]
    assert differing and not any("layers.0." in key for key in differing)


@pytest.mark.parametrize(
    ("name", "attention"),
    [("qwen3_next", "model.layers.1.self_attn"), ("nemotron_h", "backbone.layers.2.mixer")],
)
def test_a_hybrid_has_cache_scales_for_its_attention_alone(
    program, family, calibration, name, attention
):
    source = family(name)
    job = {"kv_cache": {}, "engine": "any"}
    stored = read_tensors(program.compress(source, job, calibration, ranks=2))
    scales = {key: each.item() for key, each in stored.items() if key.endswith("_scale")}
    model, block = judge.load(source), int(attention.split(".")[2])
    with torch.no_grad():
        caches = [
            model(torch.tensor([row])).past_key_values.layers[block]
            for row in read_rows(calibration)
        ]
    expected = {
        f"{attention}.{part[0]}_scale": max(
            getattr(each, part).abs().max() for each in caches
        ).item()
        / 448
        for part in ("keys", "values")
    }
    assert scales == pytest.approx(expected, rel=1e-4)


def test_leftover_keys_and_values_of_gemma_4_change_nothing(program, family, calibration, tmp_path):
    """Its releases hold these layers also for the blocks that share another's."""
    source = family("gemma4_text+shared")
    tensors = read_tensors(source)
    for name in [
        name
        for name in tensors
        if name.startswith(("model.layers.1.self_attn.k_", "model.layers.1.self_attn.v_"))
    ]:
        tensors[name.replace("layers.1.", "layers.4.")] = tensors[name].clone()
    released = write_checkpoint(tmp_path / "model", read_json(source / "config.json"), tensors)
    assert program.evaluate(released, calibration) == program.evaluate(source, calibration)
    outputs = [program.compress(each, GPTQ, calibration) for each in (released, source)]
    assert modules_of(outputs[1]).items() <= modules_of(outputs[0]).items()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v4", "scoring_func", "tanh"),
        ("gemma3", "attn_logit_softcapping", 30.0),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("glm_moe_dsa", "topk_method", "greedy"),
        ("glm5_next", "index_kpool_always_select_tail", False),
        ("granitemoehybrid", "normalization_function", "layernorm"),
        ("kimi_linear", "mla_use_nope", False),
        ("minimax_m2", "use_routing_bias", False),
        ("minimax_m3_vl", "use_gemma_norm", False),
        (
            "mistral4",
            "rope_parameters",
            yarn(mscale_all_dim=1.0, attention_factor=1.0)["rope_parameters"],
        ),
        ("nemotron_h", "mlp_hidden_act", "mish"),
        ("step3p7+other", "use_rope_layers", [False, True]),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5_moe", "norm_topk_prob", False),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(
    program, family, calibration, tmp_path, name, key, value
):
    source = edited(family(name), tmp_path / "model", {key: value})
    assert key in program.refusal(source, GPTQ, calibration)
    assert modules_of(program.compress(source, "fp8", flags=["--engine", "any"]))
