"""Job settings that shape the output: ignore, format, dtype, shards, group size and serve_tp."""

import re

import pytest
import torch
from safetensors.torch import load_file

import judge
from chatglm import write_chatglm
from program import report_of
from textbook import minmax_grid
from tiny_models import (
    INDEX,
    decoder_config,
    gpt2_config,
    linear_names,
    random_tensors,
    read_json,
    read_tensors,
    same_bytes,
    write_checkpoint,
    write_model,
)

W4A16 = {"quantize": {"scheme": "W4A16"}}


def group_size_of(output):
    (group,) = judge.quantization_config(output)["config_groups"].values()
    return group["weights"]["group_size"]


@pytest.mark.parametrize(
    ("ignore", "ignored"),
    [
        (["re:.*self_attn"], r"self_attn"),
        (["model.layers.1.mlp.down_proj", "lm_head"], r"1\.mlp\.down_proj"),
        ([r"re:model\.layers\.0\."], r"layers\.0\."),
    ],
    ids=["attention", "path", "block"],
)
@pytest.mark.parametrize(
    "job",
    [
        {"quantize": {"scheme": "W4A16", "method": "gptq"}},
        {"prune": {"method": "magnitude", "sparsity": 0.5}},
    ],
    ids=["gptq", "magnitude"],
)
def test_ignored_modules_are_left_alone(program, llama_bf16, calibration, job, ignore, ignored):
    output = program.compress(llama_bf16, job | {"ignore": ignore}, calibration)

    dense, decoded = judge.weights_of(llama_bf16), judge.weights_of(output)
    for name, weight in dense.items():
        assert torch.equal(decoded[name], weight) == bool(re.search(ignored, name)), name
    assert same_bytes(*(read_tensors(folder)["lm_head.weight"] for folder in (llama_bf16, output)))
    judge.assert_logits_match(program, output, calibration)


def test_ignoring_part_of_a_fused_set_is_refused(program, llama):
    message = program.refusal(llama, W4A16 | {"ignore": ["re:.*k_proj"]})
    assert "k_proj" in message
    assert "q_proj" in message


def test_format_hf_stores_the_decoded_weights(program, llama_bf16, calibration):
    job = {"quantize": {"scheme": "W4A16_ASYM", "method": "gptq"}}
    packed = program.compress(llama_bf16, job, calibration)
    dense = program.compress(llama_bf16, job | {"format": "hf"}, calibration)

    assert judge.quantization_config(dense) is None
    assert read_tensors(dense).keys() == read_tensors(llama_bf16).keys()
    torch.testing.assert_close(judge.weights_of(dense), judge.weights_of(packed), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["transformer.", ""], ids=["prefixed", "bare"])
def test_gpt2_output_is_dense(program, calibration, tmp_path, prefix):
    config = gpt2_config()
    tensors = {n.replace("transformer.", prefix): t for n, t in random_tensors(config).items()}
    source = write_checkpoint(tmp_path / "model", config, tensors)

    output = program.compress(source, {"quantize": {"scheme": "W4A16", "group_size": 32}}, ranks=2)

    assert judge.quantization_config(output) is None
    assert {n: t.shape for n, t in read_tensors(output).items()} == {
        n: t.shape for n, t in tensors.items()
    }
    dense = judge.weights_of(source)
    for name, weight in judge.weights_of(output).items():
        assert torch.equal(
            weight.double(), minmax_grid(dense, name, "W4A16", 32).nearest(dense[name])
        )
    judge.assert_logits_match(program, output, calibration)


def test_gpt2_as_compressed_tensors_is_refused(program, tmp_path):
    source = write_model(tmp_path / "model", gpt2_config())
    assert "format" in program.refusal(source, W4A16 | {"format": "compressed-tensors"})


@pytest.mark.parametrize(
    ("source_type", "dtype", "dtype_key"),
    [
        (torch.float32, "bfloat16", "dtype"),
        (torch.float32, "float16", "torch_dtype"),
        (torch.bfloat16, "float32", "dtype"),
    ],
    ids=str,
)
def test_dtype(program, tmp_path, source_type, dtype, dtype_key):
    config = decoder_config("Qwen2")
    source = write_model(tmp_path / "model", config, source_type, dtype_key=dtype_key)

    output = program.compress(source, W4A16 | {"dtype": dtype})

    assert read_json(output / "config.json")[dtype_key] == dtype
    original, written, target = read_tensors(source), read_tensors(output), getattr(torch, dtype)
    assert {t.dtype for t in written.values() if t.is_floating_point()} == {target}
    for name in original.keys() & written.keys():
        assert same_bytes(written[name], original[name].to(target)), name
    torch.testing.assert_close(program.weights(output), judge.weights_of(output), rtol=0, atol=0)


@pytest.mark.parametrize(("size", "limit"), [("5GB", 5 * 10**9), ("60KB", 60_000)])
def test_shards_and_index(program, llama_bf16, size, limit):
    output = program.compress(llama_bf16, "fp8", flags=["--set", f"max_shard_size={size}"], ranks=2)

    shards = {file.name: load_file(file) for file in sorted(output.glob("*.safetensors"))}
    count = len(shards)
    assert list(shards) == [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    index = read_json(output / INDEX)
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert index["metadata"]["total_size"] == sum(sizes)
    assert max(sizes) <= limit
    for shard in shards.values():
        assert len(set(re.findall(r"layers\.(\d+)", " ".join(shard)))) <= 1
    assert judge.weights_of(output).keys() == set(linear_names(read_tensors(llama_bf16)))


@pytest.mark.parametrize(
    ("hidden", "intermediate", "serve_tp", "expected"),
    [(128, 384, 1, 128), (128, 192, 1, 64), (64, 96, 1, 32), (256, 384, 2, 64)],
)
def test_automatic_group_size(program, tmp_path, hidden, intermediate, serve_tp, expected):
    config = decoder_config(hidden_size=hidden, intermediate_size=intermediate, num_hidden_layers=1)
    source = write_model(tmp_path / "model", config)

    output = program.compress(source, W4A16 | {"serve_tp": serve_tp}, ranks=1)

    assert group_size_of(output) == expected
    assert read_json(output / "shardpress" / "job.json")["quantize"]["group_size"] == expected
    if expected != 128:
        log = (output / "shardpress" / "log.txt").read_text()
        assert re.search(rf"group.*\b{expected}\b", log)
    torch.testing.assert_close(program.weights(output), judge.weights_of(output), rtol=0, atol=0)


def test_one_scale_per_row(program, calibration, tmp_path):
    """With 100 columns, each row of the down projection ends in a half-filled word."""
    source = write_model(tmp_path / "model", decoder_config(intermediate_size=100))
    job = {"quantize": {"scheme": "W4A16_ASYM", "group_size": -1}}

    output = program.compress(source, job, ranks=2)

    dense = judge.weights_of(source)
    for name, weight in judge.weights_of(output).items():
        grid = minmax_grid(dense, name, "W4A16_ASYM", weight.shape[1])
        assert torch.equal(weight.double(), grid.nearest(dense[name]))
    judge.assert_logits_match(program, output, calibration)


@pytest.mark.parametrize(("intermediate", "serve_tp"), [(192, 1), (384, 2)])
def test_a_group_size_that_does_not_fit_is_refused(program, tmp_path, intermediate, serve_tp):
    config = decoder_config(hidden_size=256, intermediate_size=intermediate, num_hidden_layers=1)
    job = {"quantize": {"scheme": "W4A16", "group_size": 128}, "serve_tp": serve_tp}
    cause, remedy = program.refusal(write_model(tmp_path / "model", config), job).split("remedy:")
    assert "down_proj" in cause
    assert "64" in remedy


def test_the_report_gives_the_programs_own_peak_memory(program, llama_bf16):
    """Linux's getrusage would carry over the peak of the process that launched it."""
    ballast = b"x" * 500_000_000
    (rank,) = report_of(program.compress(llama_bf16, W4A16))["ranks"]
    assert 1_000_000 < rank["peak_memory_bytes"] < len(ballast)


def test_the_report_gives_sizes_and_version(program, llama_bf16):
    output = program.compress(llama_bf16, W4A16)

    report = report_of(output)
    assert report["program"]["version"] in program.run("--version").stdout
    assert report["calibration"] is None
    for key, folder in (("source_bytes", llama_bf16), ("output_bytes", output)):
        data = sum(tensor.nbytes for tensor in read_tensors(folder).values())
        assert data <= report[key] <= sum(f.stat().st_size for f in folder.iterdir() if f.is_file())
    shapes = {name: list(weight.shape) for name, weight in judge.weights_of(llama_bf16).items()}
    assert {m["name"]: [m["rows"], m["columns"]] for m in report["modules"]} == shapes


def test_serving_splits_chatglms_attention_output(program, tmp_path):
    # Halves of the attention's 128 features hold groups of 64, though the MLP's would hold 128.
    source = write_chatglm(
        tmp_path / "model",
        hidden_size=128,
        num_attention_heads=4,
        kv_channels=32,
        ffn_hidden_size=256,
    )
    assert group_size_of(program.compress(source, W4A16 | {"serve_tp": 2})) == 64
