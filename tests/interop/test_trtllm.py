"""TensorRT-LLM's layout, against slices that are cut independently."""

import pytest
import torch
from safetensors.torch import save_file

import chatglm
import judge
from formats import as_plain, assert_same_tensors, convert, refusal
from interruptions import Job
from mixtures import MIXTRAL, released_tensors, write_fused, write_released
from program import assert_same_checkpoint, report_of, succeeded, the_error
from tiny_models import (
    decoder_config,
    gpt2_config,
    random_rows,
    read_json,
    read_tensors,
    write_checkpoint,
    write_json,
    write_model,
    write_rows,
)
from trtllm import read_ranks, slices

EXPERTS = MIXTRAL | {"num_local_experts": 4}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = ["llama", "mistral", "qwen2", "mixtral", "chatglm", "gpt2"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    llama = decoder_config(num_hidden_layers=3, rope_theta=500.0, rope_scaling=LLAMA3)
    qwen = decoder_config("Qwen2", tie_word_embeddings=True)
    return {
        "llama": write_model(folder / "llama", llama, torch.bfloat16, shards=2),
        "mistral": write_model(folder / "mistral", decoder_config("Mistral"), torch.float16),
        "qwen2": write_model(folder / "qwen2", qwen),
        "mixtral": write_released(folder / "mixtral", EXPERTS, torch.bfloat16),
        "chatglm": chatglm.write_chatglm(folder / "chatglm", rope_ratio=50),
        "gpt2": write_model(folder / "gpt2", gpt2_config()),
    }


def assert_slices(output, tensors, tp, pp=1):
    expected = slices(tensors, read_json(output / "config.json"), tp, pp)
    for found, wanted in zip(read_ranks(output), expected, strict=True):
        assert_same_tensors(found, wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_splitting_resharding_and_merging(program, models, family):
    """With tp 4 there are more ranks than key-value heads, and the vocabulary is padded."""
    source = models[family]
    tensors = read_tensors(source)
    eight = convert(program, source, "trtllm", "--tp", 4, "--pp", 2, ranks=3)
    assert_slices(eight, tensors, 4, 2)
    two = convert(program, eight, "trtllm", "--tp", 2)
    assert_slices(two, tensors, 2)
    assert_same_checkpoint(two, convert(program, source, "trtllm", "--tp", 2, ranks=2))
    merged = convert(program, two, "hf")
    assert_same_tensors(read_tensors(merged), tensors)
    assert read_json(merged / "config.json") == read_json(source / "config.json")
    assert sorted(path.name for path in merged.glob("*.json")) == ["config.json"]
    succeeded(program.run("verify", eight))
    succeeded(program.run("diff", source, eight))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_of_another_tool_gives_the_same_logits(program, models, tmp_path, family):
    split = convert(program, models[family], "trtllm", "--tp", 2)
    (split / "hf_origin.json").unlink()
    data = write_rows(tmp_path / "ids.jsonl", random_rows([90]))
    assert torch.equal(program.logits(split, data), program.logits(models[family], data))
    if family != "chatglm":
        judge.load(convert(program, split, "hf"))


def test_the_config_has_the_fields_of_each_family(program, models):
    wanted = {
        "llama": {
            "architecture": "LlamaForCausalLM",
            "dtype": "bfloat16",
            "vocab_size": 211,
            "norm_epsilon": 1e-3,
            "position_embedding_type": "rope_gpt_neox",
            "rotary_base": 500.0,
            "rotary_scaling": LLAMA3,
            "hidden_act": "silu",
            "mapping": {"world_size": 4, "tp_size": 2, "pp_size": 2},
        },
        "qwen2": {"qwen_type": "qwen2", "attn_bias": True, "rotary_scaling": None},
        "mixtral": {
            "hidden_act": "swiglu",
            "moe": {"num_experts": 4, "top_k": 2, "normalization_mode": 1},
        },
        "chatglm": {"chatglm_version": "chatglm3", "rotary_pct": 0.5, "rotary_base": 500000.0},
        "gpt2": {"position_embedding_type": "learned_absolute", "bias": True},
    }
    for family, fields in wanted.items():
        output = convert(program, models[family], "trtllm", "--tp", 2, "--pp", 2)
        assert fields.items() <= read_json(output / "config.json").items()


def test_fused_experts_are_split_too(program, tmp_path):
    output = convert(program, write_fused(tmp_path / "model", EXPERTS), "trtllm", "--tp", 2)
    assert_slices(output, released_tensors(EXPERTS), 2)


@pytest.mark.parametrize("axis", [0, 1])
def test_expert_parallelism_and_a_cut_embedding_are_read(program, models, axis):
    tensors = read_tensors(models["mixtral"])
    folder = convert(program, models["mixtral"], "trtllm", "--tp", 4)
    config = read_json(folder / "config.json")
    config |= {"use_parallel_embedding": True, "embedding_sharding_dim": axis}
    config["mapping"]["moe_ep_size"] = 2
    write_json(folder / "config.json", config)
    name = "transformer.vocab_embedding.weight"
    for rank, own in enumerate(slices(tensors, config, 4, moe_ep=2)):
        padded = torch.nn.functional.pad(own[name], (0, 0, 0, 1 - axis))
        own[name] = padded.chunk(4, axis)[rank].contiguous()
        save_file(own, folder / f"rank{rank}.safetensors")
    assert_same_tensors(as_plain(program, folder), tensors)


def test_bad_input_is_refused_before_anything_is_written(program, models, tmp_path):
    llama = models["llama"]
    assert "choose one of 1, 2, 4" in refusal(program, llama, "trtllm", "--tp", 3, ranks=2)
    assert "only 3 blocks" in refusal(program, llama, "trtllm", "--pp", 4)
    assert "no option of the format hf" in refusal(program, llama, "hf", "--tp", 2)
    qwen3 = write_model(tmp_path / "qwen3", decoder_config("Qwen3"))
    assert "known for Llama" in refusal(program, qwen3, "trtllm")

    split = convert(program, llama, "trtllm", "--tp", 2)
    last, config = split / "rank1.safetensors", read_json(split / "config.json")
    tensors = read_ranks(split)[1]
    save_file(tensors | {"extra": torch.ones(1)}, last)
    assert "'extra', which has no place" in refusal(program, split, "hf")
    save_file(
        tensors | {"transformer.layers.0.mlp.fc.weight": torch.ones(64, 48).to(torch.int8)}, last
    )
    write_json(split / "config.json", config | {"quantization": {"quant_algo": "W8A16"}})
    assert "GPU-specific byte order" in refusal(program, split, "hf")
    last.write_bytes(last.read_bytes()[:-1])
    assert "rank1.safetensors: is truncated" in refusal(program, split, "hf")
    last.unlink()
    assert "rank1.safetensors: is missing" in refusal(program, split, "hf")


def decode(rank, algorithm):
    """A rank's weights as TensorRT-LLM's kernels would multiply by them."""
    weights = {}
    for name, codes in rank.items():
        module = name.removesuffix(".weight")
        if codes.dtype == torch.float8_e4m3fn:
            assert rank[f"{module}.weights_scaling_factor"].dtype == torch.float32
            weights[name] = codes.float() * rank[f"{module}.weights_scaling_factor"]
        elif codes.dtype == torch.int8 and algorithm == "W4A16_AWQ":
            rows = torch.stack([codes << 4 >> 4, codes >> 4], 1).flatten(0, 1)
            scales = rank[f"{module}.weights_scaling_factor"]
            scales = scales.repeat_interleave(rows.shape[1] // scales.shape[1], 1)
            weights[name] = rows * scales * rank[f"{module}.prequant_scaling_factor"]
        elif codes.dtype == torch.int8:
            smoother = rank[f"{module}.smoother"] if module.endswith(("dense", "proj")) else 1
            weights[name] = codes * rank[f"{module}.per_channel_scale"].T / smoother
        elif name.endswith((".weight", ".bias")):
            weights[name] = codes
    return weights


QUANTIZED = {
    "trtllm-fp8": "FP8",
    "trtllm-w4a16-awq": "W4A16_AWQ",
    "trtllm-smoothquant": "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
}


@pytest.mark.parametrize(("recipe", "algorithm"), QUANTIZED.items(), ids=QUANTIZED)
def test_quantized_slices_decode_to_what_transformers_loads(
    program, llama, calibration, recipe, algorithm
):
    """The same job in compressed-tensors is the reference."""
    degrees = ["--set", "format_options.tp=4", "--set", "format_options.pp=2"]
    output = program.compress(llama, recipe, calibration, degrees, ranks=3)
    assert_same_checkpoint(output, program.compress(llama, recipe, calibration, degrees))
    twin = program.compress(
        llama, recipe, calibration, ["--set", "format=auto", "--set", "serve_tp=4"]
    )
    stored = read_tensors(twin)
    decoded = {name: stored.get(name) for name in read_tensors(llama)}
    decoded |= {f"{name}.weight": weight for name, weight in judge.weights_of(twin).items()}

    config, ranks = read_json(output / "config.json"), read_ranks(output)
    assert config["quantization"]["quant_algo"] == algorithm
    for rank, expected in zip(ranks, slices(decoded, config, 4, 2), strict=True):
        torch.testing.assert_close(decode(rank, algorithm), expected, rtol=0, atol=0)
    torch.testing.assert_close(as_plain(program, output), decoded, rtol=0, atol=0)
    if algorithm == "W4A16_AWQ":
        assert (
            config["quantization"]["group_size"] == 32 and config["quantization"]["pre_quant_scale"]
        )
    if algorithm == "FP8":
        assert config["quantization"]["kv_cache_quant_algo"] == "FP8"
        ours, theirs = "transformer.layers.0.attention", "model.layers.1.self_attn"
        cache = torch.maximum(stored[f"{theirs}.k_scale"], stored[f"{theirs}.v_scale"])
        assert ranks[5][f"{ours}.kv_cache_scaling_factor"] == cache
        assert (
            ranks[5][f"{ours}.qkv.activation_scaling_factor"]
            == stored[f"{theirs}.v_proj.input_scale"]
        )


def test_emulated_gpus_write_it_too(emulated, models, tmp_path):
    data = write_rows(tmp_path / "ids.jsonl", random_rows([40, 30]))
    output = emulated.compress(models["chatglm"], "trtllm-fp8", data, ["--set", "serve_tp=2"])
    found, expected = as_plain(emulated, output), read_tensors(models["chatglm"])
    torch.testing.assert_close(found, expected, rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize(("family", "scheme"), [("mixtral", "W8A16"), ("gpt2", "W4A16")])
def test_the_portable_route_declares_the_algorithm_and_keeps_the_floats(
    program, models, family, scheme
):
    output = program.compress(
        models[family], f"trtllm-{scheme.lower()}", flags=["--set", "serve_tp=2"]
    )
    assert read_json(output / "config.json")["quantization"]["quant_algo"] == scheme
    assert_slices(output, read_tensors(models[family]), 2)
    again = program.compress(models[family], output / "shardpress/job.json")
    assert_same_checkpoint(again, output)


def test_searched_scales_are_not_left_to_the_builder(program, models):
    job = {"quantize": {"scheme": "W8A16", "group_size": -1, "scales": "mse"}, "format": "trtllm"}
    assert "no portable place" in program.refusal(models["llama"], job)


def test_a_pruned_model_is_laid_out_too(program, models):
    job = {"prune": {"method": "magnitude", "pattern": "2:4"}}
    output = program.compress(models["gpt2"], job | {"format": "trtllm"})
    assert_slices(output, read_tensors(program.compress(models["gpt2"], job)), 1)


@pytest.mark.parametrize("recipe", ["trtllm-fp8", "trtllm-w8a16"])
def test_the_last_pass_resumes_file_by_file(program, build, models, calibration, recipe):
    job = Job(program, build, models["llama"], recipe, calibration, ["--set", "serve_tp=4"])
    assert job.with_fault("fsync", "kill", "rank2").returncode != 0
    job.finish(job.unbroken(), ranks=2)
    written = [name for rank in report_of(job.output)["ranks"] for name in rank["files_written"]]
    assert written == ["rank2.safetensors", "rank3.safetensors"]
    assert "already finished" in succeeded(job.run()).stdout


def test_jobs_that_it_cannot_hold_are_refused(program, models, calibration, tmp_path):
    llama = models["llama"]
    for source, job, flags, message in [
        (llama, "fp8", ["format=trtllm"], "no portable place"),
        (llama, "trtllm-w8a16", ["quantize.method=gptq"], "no portable place"),
        (llama, "trtllm-fp8", ['ignore=["re:.*down_proj"]'], "one algorithm for all"),
        (llama, "trtllm-fp8", ["serve_tp=2", "format_options.tp=4"], "contradicts"),
        (llama, "trtllm-fp8", ["format_options.pp=9"], "only 3 blocks"),
        (models["mixtral"], "trtllm-fp8", [], "trtllm-w8a16"),
    ]:
        settings = [word for flag in flags for word in ("--set", flag)]
        assert message in program.refusal(source, job, calibration, settings)
    tensors = read_tensors(llama)
    tensors["model.layers.2.mlp.up_proj.weight"][3, 3] = torch.nan
    source = write_checkpoint(tmp_path / "nan", read_json(llama / "config.json"), tensors)
    assert "holds NaN" in the_error(program.try_compress(source, tmp_path / "out", "trtllm-w8a16"))


def test_resharding_keeps_a_declared_algorithm_and_refuses_scales(program, models, calibration):
    declared = program.compress(models["llama"], "trtllm-w8a16")
    two = convert(program, declared, "trtllm", "--tp", 2)
    assert read_json(two / "config.json")["quantization"]["quant_algo"] == "W8A16"
    scaled = program.compress(models["llama"], "trtllm-fp8", calibration)
    assert "resharding would lose" in refusal(program, scaled, "trtllm", "--tp", 2)
    warnings = report_of(convert(program, scaled, "hf"))["warnings"]
    assert any("without its FP8 and KV-cache scales" in warning for warning in warnings)


def test_an_edited_config_must_agree_with_the_origin(program, models):
    output = convert(program, models["llama"], "trtllm")
    write_json(output / "config.json", read_json(output / "config.json") | {"rotary_base": 9.0})
    assert "hf_origin.json has 500" in refusal(program, output, "hf")


def test_a_float32_router_comes_back_unrounded(program, tmp_path):
    tensors = released_tensors(EXPERTS, torch.bfloat16)
    tensors |= {n: torch.rand(t.shape) for n, t in tensors.items() if "moe.gate" in n}
    source = write_checkpoint(tmp_path / "model", EXPERTS | {"dtype": "bfloat16"}, tensors)
    assert_same_tensors(as_plain(program, convert(program, source, "trtllm")), tensors)
