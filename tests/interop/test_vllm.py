"""vLLM's own loader judges our outputs. scripts/engine-checks.sh installs it and runs these."""

import os
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import save_file

from loaders import schemes
from loaders.tiny_models import build as build_tiny
from loaders.vllm_judge import CARDS, MAX_KL, Case, describe, judge
from program import report_of, started, succeeded
from tiny_models import (
    random_rows,
    read_json,
    read_tensors,
    write_checkpoint,
    write_json,
    write_rows,
)
from tools import convert

pytestmark = pytest.mark.skipif(
    os.environ.get("SHARDPRESS_SLOW_TESTS") != "1", reason="run scripts/engine-checks.sh"
)

W4A16 = {"quantize": {"scheme": "W4A16"}}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Where vLLM does not load a scheme right: the outcome, the cards, and a part of the reason.
LIMITS = {
    ("W4A8", "linear"): ("misreads", CARDS, "reads as packed"),
    ("W4A8", "experts"): ("fails", CARDS, "only supported on CPU"),
    ("W4AFP8", "linear"): ("fails", (80, 100), "No compressed-tensors compatible scheme"),
    ("MXFP4A16", "linear"): ("misreads", (90, 100), "quantized activations"),
    ("MXFP8A16", "linear"): ("misreads", (100,), "quantized activations"),
    ("MXFP8A16", "experts"): ("misreads", (100,), "quantized activations"),
    ("modelopt FP8_DYNAMIC", "experts"): ("fails", CARDS, "is invalid for input"),
    ("modelopt FP8_BLOCK", "experts"): ("fails", CARDS, "is invalid for input"),
    ("modelopt W4A16", "linear"): ("fails", CARDS, "currently only supports"),
    ("modelopt W4A16", "experts"): ("fails", CARDS, "currently only supports"),
    ("W4A16 by rows", "experts"): ("fails", (90,), "AssertionError"),
    ("W8A16 by rows", "experts"): ("fails", (90,), "AssertionError"),
}


@pytest.fixture(scope="module")
def matrix(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("schemes")
    rows = schemes.run_matrix(program.executable, folder)
    shutil.rmtree(folder)
    return {(row["scheme"], row["layers"], row["sm"], row["tp"]): row for row in rows}


@pytest.mark.parametrize("layers", schemes.LAYERS)
@pytest.mark.parametrize("scheme", schemes.JOBS)
def test_a_scheme_gives_the_decoded_logits_but_for_known_limits(matrix, scheme, layers):
    outcome, cards, reason = LIMITS.get((scheme, layers), ("", (), ""))
    for sm, tp in product(CARDS, (1, 2)):
        row = matrix[scheme, layers, sm, tp]
        if sm in cards:
            assert row["outcome"] == outcome and reason in row["detail"], row
        else:
            assert row["outcome"] == "loads" and row["kernel"], row
            assert row["kl"] is not None and row["kl"] <= MAX_KL, row


def swap_gate_and_up(config, tensors):
    for part in ("weight_packed", "weight_scale"):
        gate, up = (f"model.layers.1.mlp.experts.3.{x}_proj.{part}" for x in ("gate", "up"))
        tensors[gate], tensors[up] = tensors[up], tensors[gate]


def drop_a_scale(config, tensors):
    del tensors["model.layers.0.self_attn.o_proj.weight_scale"]


def unshare_a_global_scale(config, tensors):
    """Halves both scales of k, which keeps its values. vLLM uses q's global scale for it."""
    for part in ("weight_global_scale", "weight_scale"):
        scale = tensors[name := f"model.layers.0.self_attn.k_proj.{part}"]
        tensors[name] = (scale.float() / 2).to(scale.dtype)


def change_the_rotation(config, tensors):
    config["rope_parameters"]["rope_theta"] /= 100


def drop_a_row(config, tensors):
    name = "model.layers.0.self_attn.o_proj.weight_packed"
    tensors[name] = tensors[name][1:].clone()


SPOILS = {
    drop_a_row: ("fails", "Error"),
    swap_gate_and_up: ("misreads", "layers.1.mlp.experts.routed_experts.w13_weight is off by"),
    drop_a_scale: ("misreads", "layers.0.self_attn.o_proj.weight is not loaded"),
    unshare_a_global_scale: ("misreads", "layers.0.self_attn.qkv_proj.weight is off by 50%"),
    change_the_rotation: ("misreads", "the logits differ"),
}


def test_spoiled_checkpoints_are_caught_and_do_not_end_the_batch(program, tmp_path):
    source = schemes.write_model(tmp_path / "source", *schemes.LAYERS["experts"][:2])
    job = {"quantize": {"scheme": "NVFP4A16"}}
    sound = schemes.compress(program.executable, source, job, tmp_path / "sound")
    cases = []
    for spoil in SPOILS:
        config, tensors = (
            read_json(sound.checkpoint / "config.json"),
            read_tensors(sound.checkpoint),
        )
        spoil(config, tensors)
        (folder := tmp_path / spoil.__name__).mkdir()
        write_json(folder / "config.json", config)
        save_file(tensors, folder / "model.safetensors")
        cases.append(replace(sound, checkpoint=folder))

    *spoiled, last = judge([*cases, sound])

    for verdict, (outcome, reason) in zip(spoiled, SPOILS.values(), strict=True):
        assert verdict.outcome == outcome and reason in verdict.detail, verdict
    assert last.outcome == "loads" and last.kl <= MAX_KL, last


def test_the_source_is_the_control_where_the_decoded_copy_does_not_load(program, tmp_path):
    source = schemes.write_model(tmp_path / "source", *schemes.LAYERS["linear"][:2])
    written = schemes.compress(program.executable, source, W4A16, tmp_path / "job")
    tensors = read_tensors(written.decoded)
    del tensors["model.layers.1.mlp.down_proj.weight"]
    partial = write_checkpoint(tmp_path / "partial", read_json(source / "config.json"), tensors)

    alone, with_source = judge(
        [Case(written.checkpoint, partial), Case(written.checkpoint, partial, source=source)]
    )

    assert alone.outcome == "untested" and "down_proj.weight is not loaded" in alone.detail
    assert with_source.outcome == "loads" and "match the source" in with_source.detail


def test_mixed_rotated_and_pruned_outputs_load(program, tmp_path):
    rows = [[token % 128 for token in row] for row in random_rows([128] * 16)]
    data = write_rows(tmp_path / "ids.jsonl", rows)
    method = {"quantize": {"method": "gptq"}, "engine": "vllm", "serve_tp": 2}
    method |= {"calibration": {"data": str(data)}, "rotate": {}}
    jobs = [("linear", method | {"target_size": bits}) for bits in (3, 6)]
    jobs += [("experts", method | {"target_size": 4.5, "prune_experts": {}})]
    cases = []
    for number, (layers, job) in enumerate(jobs):
        source = schemes.write_model(tmp_path / f"source{number}", *schemes.LAYERS[layers][:2])
        output = program.compress(source, job)
        assert report_of(output)["engines"]["vllm"] == "loads"
        assert len(read_json(output / "config.json")["quantization_config"]["config_groups"]) > 1
        decoded = convert(program, output, "hf")
        cases += [Case(output, decoded, tp=tp) for tp in (1, 2)]
    for verdict in judge(cases):
        assert verdict.outcome == "loads" and verdict.kl <= MAX_KL, verdict


def tiny_source(name, parent):
    build_tiny(name, parent / name)
    return parent / name


def test_wrappers_hybrids_and_fused_experts_load_with_their_experts_quantized(program, tmp_path):
    names = ["deepseek_v3", "gemma4+moe", "granitemoehybrid", "llama4", "nemotron_h"]
    names += ["qwen3_5_moe+fused", "qwen3_vl_moe"]
    cases = []
    for name in names:
        source = tiny_source(name, tmp_path)
        case = schemes.compress(program.executable, source, W4A16, tmp_path / "jobs" / name, "vllm")
        cases.append(replace(case, source=source))

    for name, verdict in zip(names, judge(cases), strict=True):
        assert verdict.outcome == "loads" and "Experts" in verdict.kernel, (name, verdict)


def test_a_description_names_what_is_fused_renamed_and_kept_dense(tmp_path):
    qwen, unsupported = describe([tiny_source(n, tmp_path) for n in ("qwen3_5_moe+mtp", "rwkv")])

    block = "model.language_model.layers.*."
    assert qwen.model_class == "Qwen3_5MoeForConditionalGeneration"
    assert [f"{block}linear_attn.in_proj_{part}" for part in ("qkv", "z")] in qwen.fused
    assert [f"{block}self_attn.{part}_proj" for part in "kqv"] in qwen.fused
    lookup = qwen.lookups[f"{block}self_attn.k_proj"]
    assert lookup.layer == "language_model.model.layers.*.self_attn.qkv_proj"
    assert lookup.mapped == "language_model.model.layers.*.self_attn.k_proj"
    assert lookup.mapped in lookup.parts and lookup.plain_name_works
    assert f"{block}mlp.gate" in qwen.dense_only
    assert "mtp.layers.*.self_attn.q_proj" in qwen.not_loaded
    assert "not supported" in unsupported.error


def test_a_trained_mixture_shrinks_to_a_third_and_gives_the_decoded_logits(program, tmp_path):
    if not isinstance(config := try_to_load_from_cache(GRANITE, "config.json"), str):
        pytest.skip(f"{GRANITE} is not in the cache; scripts/engine-checks.sh fetches it")
    output, decoded = tmp_path / "output", tmp_path / "decoded"
    command = [program.executable, "compress", GRANITE, output]
    command += ["--set", "quantize.scheme=W4A16", "--engine", "vllm"]
    with started(command, ranks=2) as process:
        log = process.communicate(timeout=900)[1]
    assert process.returncode == 0, log
    succeeded(program.run("convert", output, decoded, "--to", "hf"))

    def size(folder):
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    share = size(output) / size(Path(config).parent)
    (verdict,) = judge([Case(output, decoded)])
    shutil.rmtree(tmp_path)

    print(f"{share:.4f} of the source's bytes; {verdict}")
    assert share <= 0.32
    assert verdict.outcome == "loads" and "Experts" in verdict.kernel, verdict
    assert verdict.kl is not None and verdict.kl <= MAX_KL, verdict
