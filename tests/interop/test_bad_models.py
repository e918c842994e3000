"""A damaged or unsupported model gets one message, and leaves nothing that could be loaded."""

import pytest
import torch

import judge
from program import assert_nothing_loadable, the_error
from tiny_models import (
    decoder_config,
    random_tensors,
    read_json,
    read_rows,
    read_tensors,
    write_checkpoint,
    write_json,
    write_model,
)

CONFIG = decoder_config()
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def sharded(tmp_path):
    return write_model(tmp_path / "model", CONFIG, torch.bfloat16, shards=3)


def shard(folder, number):
    return folder / f"model-{number:05}-of-00003.safetensors"


def test_a_placeholder_for_a_shard(program, sharded):
    pointer = (
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 4976698672\n"
    )
    shard(sharded, 2).write_text(pointer)
    message = program.refusal(sharded, "fp8", ranks=2)
    assert shard(sharded, 2).name in message
    assert "placeholder" in message
    assert "never downloaded" in message


def test_every_bad_shard_is_listed_at_once(program, sharded, calibration):
    whole = shard(sharded, 3).read_bytes()
    shard(sharded, 3).write_bytes(whole[:-1000])
    shard(sharded, 1).unlink()

    message = program.refusal(sharded, "w4a16-gptq", calibration, ranks=2)

    assert shard(sharded, 1).name in message
    assert shard(sharded, 2).name not in message
    assert shard(sharded, 3).name in message
    assert str(len(whole)) in message
    assert str(len(whole) - 1000) in message
    assert shard(sharded, 3).name in the_error(program.run("eval", sharded, "--data", calibration))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("model-00002-of-00003.safetensors", b""),
        ("model-00002-of-00003.safetensors", b"<html>Not found</html>"),
        ("model-00002-of-00003.safetensors", (4).to_bytes(8, "little") + b'{"a"'),
        ("model.safetensors.index.json", b'{"weight_map": 3}'),
        ("config.json", b'{"model_type": "llama",'),
        ("config.json", b"[]"),
    ],
)
def test_a_garbled_file_is_named(program, sharded, file, content):
    (sharded / file).write_bytes(content)
    assert file in program.refusal(sharded, "fp8")


@pytest.mark.parametrize("name", [UP, "model.layers.1.input_layernorm.weight", "lm_head.weight"])
def test_a_missing_tensor_is_named(program, calibration, tmp_path, name):
    tensors = random_tensors(CONFIG)
    del tensors[name]
    source = write_checkpoint(tmp_path / "model", CONFIG, tensors)
    assert name in program.refusal(source, "w4a16-gptq", calibration)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"intermediate_size": 128}, "mlp."),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_act": "mish"}, "mish"),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"type": "longrope", "factor": 2.0}}, "short_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "freq_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_honoured(program, sharded, calibration, change, named):
    write_json(sharded / "config.json", read_json(sharded / "config.json") | change)
    assert named in program.refusal(sharded, "w4a16-gptq", calibration)


def test_a_nested_text_config_is_not_mistaken_for_a_plain_one(program, sharded, calibration):
    nested = CONFIG | {"rope_scaling": {"type": "linear", "factor": 4.0}}
    scores = []
    for config in (CONFIG, nested, {"model_type": "llava", "text_config": nested}):
        write_json(sharded / "config.json", config)
        scores.append(program.evaluate(sharded, calibration))
    assert scores[0] != scores[1] == scores[2]


@pytest.mark.parametrize(
    ("job", "name", "value", "ranks"),
    [
        ("w4a16-gptq", UP, torch.nan, 2),
        ("fp8", UP, torch.inf, 2),
        ("wanda-2of4", UP, -torch.inf, 1),
        ("fp8-static", UP, torch.nan, 1),
        ("w4a16-gptq", "model.layers.0.post_attention_layernorm.weight", torch.nan, 1),
        ("w4a16-gptq", "model.embed_tokens.weight", torch.inf, 1),
    ],
)
def test_a_non_finite_weight_is_named(program, calibration, tmp_path, job, name, value, ranks):
    tensors = random_tensors(CONFIG, torch.bfloat16)
    tensors[name].view(-1)[-5] = value
    source = write_checkpoint(tmp_path / "model", CONFIG, tensors)
    message = program.refusal(source, job, calibration, ranks=ranks)
    assert name in message
    assert "damping" not in message


def loud_model(folder, dtype, gain):
    """The input of the first block's down projection grows with the square of `gain`."""
    tensors = random_tensors(CONFIG)
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"] *= gain
    return write_checkpoint(folder, CONFIG, {name: t.to(dtype) for name, t in tensors.items()})


def test_activations_beyond_float16_are_computed_in_a_wider_type(program, calibration, tmp_path):
    source, rows = loud_model(tmp_path / "model", torch.float16, 300), read_rows(calibration)
    flags = ["--set", "quantize.method=gptq"]

    output = program.compress(source, "fp8-static", calibration, flags, ranks=2)

    written = read_tensors(output)
    assert all(tensor.float().isfinite().all() for tensor in written.values())
    decoded = program.weights(output)
    seen = judge.activations(source, decoded, rows)["model.layers.0.mlp.down_proj"].abs().max()
    assert seen > torch.finfo(torch.float16).max
    scale = written["model.layers.0.mlp.down_proj.input_scale"]
    assert scale.item() == pytest.approx(seen.item() / 448, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "gain", "job", "named"),
    [
        pytest.param(torch.float16, 1e4, "fp8-static", "0.mlp.down_proj", id="scale"),
        pytest.param(torch.float32, 1e25, "w4a16-gptq", "0.mlp.down_proj", id="activation"),
    ],
)
def test_an_overflow_is_never_written(program, calibration, tmp_path, dtype, gain, job, named):
    source, output = loud_model(tmp_path / "model", dtype, gain), tmp_path / "output"
    result = program.try_compress(source, output, job, calibration)
    assert result.returncode in (1, 2), result.stderr
    message = the_error(result, result.returncode)
    assert named in message
    assert "damping" not in message
    assert_nothing_loadable(output)


@pytest.mark.parametrize("name", [UP, "model.norm.weight"])
def test_a_weight_too_large_for_the_output_type(program, tmp_path, name):
    tensors = random_tensors(CONFIG, torch.bfloat16)
    tensors[name].view(-1)[3] = 1e6
    source = write_checkpoint(tmp_path / "model", CONFIG, tensors)
    job = {"prune": {"method": "magnitude", "sparsity": 0.5}, "dtype": "float16"}
    assert name in program.refusal(source, job)


def test_an_overflow_inside_a_norm_is_not_taken_for_zeros(program, calibration, tmp_path):
    tensors = random_tensors(CONFIG)
    tensors["model.layers.0.mlp.down_proj.weight"][3, 5] = 1e30
    source = write_checkpoint(tmp_path / "model", CONFIG, tensors)
    for recipe in ("w4a16-gptq", "wanda-2of4"):
        message = program.refusal(source, recipe, calibration, exit_code=1)
        assert "overflow" in message and "damping" not in message
    assert "overflow" in the_error(program.run("eval", source, "--data", calibration), 1)


def test_a_weight_that_would_decode_to_infinity(program, tmp_path):
    # Its code is -8 and its scale 65000 / 7.5, and their product is past float16's 65504.
    tensors = random_tensors(CONFIG, torch.float16)
    tensors[UP][0, 0] = -65000
    source = write_checkpoint(tmp_path / "model", CONFIG, tensors)
    message = program.refusal(source, {"quantize": {"scheme": "W4A16"}}, exit_code=1, ranks=2)
    assert UP.removesuffix(".weight") in message and "dtype=float32" in message
