"""convert decompresses, casts, renames and reshards."""

import pytest
import torch

import judge
from program import assert_same_checkpoint, report_of, succeeded, the_error
from tiny_models import (
    INDEX,
    decoder_config,
    read_json,
    read_tensors,
    write_checkpoint,
    write_model,
)
from tools import assert_same_tensors, convert, convert_refusal

# transformers reads block FP8 only in whole blocks, and at least two to a row.
SQUARE_LLAMA = decoder_config(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
UNKNOWN = {"model_type": "unknown", "text_config": {"torch_dtype": "float32"}, "extra": [1]}
NATIVE_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


@pytest.fixture(scope="module")
def odd_tensors():
    generator = torch.Generator().manual_seed(0)
    return {
        "a.wide": torch.randn(3, 500_001, generator=generator),
        "a.experts": torch.randn(4, 6, 8, generator=generator).half(),
        "b.mask": torch.tensor([0, -torch.inf, 1 + 2**-8, 1 + 3 * 2**-8]),
        "b.scalar": torch.tensor(2.5),
        "b.empty": torch.zeros(0, 4),
        "b.positions": torch.arange(5),
        "b.flags": torch.tensor([True, False, True]),
    }


@pytest.fixture(scope="module")
def odd_model(odd_tensors, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("odd") / "model", UNKNOWN, odd_tensors, 2)
    (folder / "LICENSE").write_text("all yours")
    return folder


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "W8A8", "FP8", "FP8_BLOCK", "NVFP4A16", "MXFP4"])
def test_decompressing_gives_what_transformers_decodes(program, calibration, tmp_path, scheme):
    source = write_model(tmp_path / "model", SQUARE_LLAMA, torch.bfloat16)
    job = {"quantize": {"scheme": scheme}} | (
        {"kv_cache": {"scheme": "FP8"}} if scheme == "FP8" else {}
    )
    compressed = program.compress(source, job, calibration)
    output = convert(program, compressed, "hf")

    decoded = judge.weights_of(compressed)
    expected = read_tensors(source) | {f"{n}.weight": w.bfloat16() for n, w in decoded.items()}
    torch.testing.assert_close(read_tensors(output), expected, rtol=0, atol=0)
    assert read_json(output / "config.json") == read_json(source / "config.json")
    assert len(report_of(output)["dropped_tensors"]) == (7 + 2 if scheme == "FP8" else 0)
    assert "note" not in succeeded(program.run("verify", output)).stdout


def test_native_fp8_with_ragged_blocks_over_several_pieces(program, tmp_path):
    generator = torch.Generator().manual_seed(0)
    codes = (100 * torch.randn(2200, 1000, generator=generator)).clamp(-448, 448)
    codes = codes.to(torch.float8_e4m3fn)
    scales = torch.rand(18, 8, generator=generator)
    norm = torch.ones(4, dtype=torch.bfloat16)
    tensors = {"norm.weight": norm, "fc.weight": codes, "fc.weight_scale_inv": scales}
    source = write_checkpoint(tmp_path / "model", {"quantization_config": NATIVE_FP8}, tensors, 3)
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:2200, :1000]
    expected = {"norm.weight": norm, "fc.weight": (codes.float() * spread).bfloat16()}
    assert_same_tensors(read_tensors(convert(program, source, "hf")), expected)


def test_any_tensors_are_cast_and_renamed(program, odd_model, odd_tensors):
    renames = ("--rename", "a.=model.a.", "--rename", "b.=")
    output = convert(program, odd_model, "hf", "--dtype", "bfloat16", *renames)
    expected = {
        name.replace("a.", "model.a.").replace("b.", ""): (
            tensor.bfloat16() if tensor.is_floating_point() else tensor
        )
        for name, tensor in odd_tensors.items()
    }
    assert_same_tensors(read_tensors(output), expected)
    cast = {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16"}}
    assert read_json(output / "config.json") == UNKNOWN | cast
    assert (output / "LICENSE").read_text() == "all yours"
    assert "renamed" in succeeded(program.run("verify", output)).stdout


def test_resharding_gives_the_same_bytes_on_any_ranks(program, llama_bf16):
    flags = ("--max-shard-size", "150kB")
    output = convert(program, llama_bf16, "hf", *flags, "--threads", "1")
    shards = list(output.glob("model-*.safetensors"))
    assert len(shards) > 5
    assert max(shard.stat().st_size for shard in shards) < 152_000
    assert_same_tensors(read_tensors(output), read_tensors(llama_bf16))
    judge.load(output)
    for ranks in (2, 3, 5):
        assert_same_checkpoint(output, convert(program, llama_bf16, "hf", *flags, ranks=ranks))

    joining = ("convert", llama_bf16, output, "--to", "hf")
    assert "--overwrite" in the_error(program.run(*joining))
    succeeded(program.run(*joining, "--overwrite", ranks=2))
    assert [file.name for file in output.glob("model*")] == ["model.safetensors"]
    assert not (output / INDEX).exists()
    judge.load(output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["trtllm"], "cannot be written for TensorRT-LLM"),
        (["onnx"], "hf, compressed-tensors, sparse-bitmask, sparse-24-bitmask"),
        (["compressed-tensors"], "convert never quantizes"),
        (["sparse-bitmask"], "has no linear layer"),
        (["hf", "--dtype", "int8"], "use float32, bfloat16 or float16"),
        (["hf", "--rename", "a."], "is not OLD=NEW"),
        (["hf", "--rename", "c.=d."], "no tensor's name contains 'c.'"),
        (["hf", "--rename", "mask=flags"], "would both be named 'b.flags'"),
        (["hf", "--rename", "b.mask=__metadata__"], "a name that no tensor may have"),
        (["hf", "--rename", "b.mask=caf\udce9"], "a name that no tensor may have"),
        (["hf", "--ignore", "a"], "sparse formats only"),
        (["hf", "--max-shard-size", "big"], "is not a size"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_requests(program, odd_model, arguments, cause):
    assert cause in convert_refusal(program, odd_model, *arguments)


def test_a_cast_that_overflows_stops_all_ranks(program, tmp_path):
    tensors = {"a": torch.ones(8), "b": torch.tensor([1, 70000.0])}
    source = write_checkpoint(tmp_path / "model", UNKNOWN, tensors)
    flags = ("--dtype", "float16", "--max-shard-size", "16")
    message = convert_refusal(program, source, "hf", *flags, ranks=2)
    assert "'b' holds 70000, which is too large for float16" in message


@pytest.mark.parametrize(
    ("config", "name", "cause"),
    [
        ({"quant_method": "hqq"}, "fc.W_q", "'quantization_config.quant_method' is 'hqq'"),
        (None, "fc.weight_packed", "do not say how to decode"),
        (NATIVE_FP8, "fc.weight", "do not say how to decode"),
        ({"sparsity_config": {"format": "marlin-24"}}, "fc.meta", "is 'marlin-24'"),
    ],
    ids=["hqq", "no config", "no scale", "marlin"],
)
def test_an_unknown_packing_is_refused(program, tmp_path, config, name, cause):
    tensors = {"norm": torch.ones(2), name: torch.ones(4, 4).to(torch.float8_e4m3fn)}
    source = write_checkpoint(tmp_path / "model", {"quantization_config": config}, tensors)
    assert cause in convert_refusal(program, source, "hf")


def test_a_checkpoint_that_stays_quantized_is_only_resharded(program, llama_bf16):
    source = program.compress(llama_bf16, {"quantize": {"scheme": "W4A16"}})
    output = convert(program, source, "compressed-tensors")
    assert_same_tensors(read_tensors(output), read_tensors(source))
    assert read_json(output / "config.json") == read_json(source / "config.json")
    for flags in (("--dtype", "float16"), ("--rename", "mlp=ffn")):
        assert "stays quantized" in convert_refusal(program, source, "compressed-tensors", *flags)

    succeeded(program.run("convert", llama_bf16, source, "--to", "hf", "--overwrite"))
    assert not (source / "shardpress" / "job.json").exists()


def test_one_shard_is_not_taken_for_the_model(program, odd_model):
    shard = odd_model / "model-00002-of-00002.safetensors"
    assert "is only one shard" in convert_refusal(program, shard, "hf")
    compressed = program.try_compress(shard, program.fresh_path("output"), "fp8")
    assert "is only one shard" in the_error(compressed)


def test_narrowing_what_a_model_keeps_wide_is_a_warning(program, tmp_path):
    tensors = {"weight": torch.ones(2).bfloat16(), "router.bias": torch.ones(2)}
    source = write_checkpoint(tmp_path / "model", UNKNOWN, tensors)
    [warning] = report_of(convert(program, source, "hf", "--dtype", "float16"))["warnings"]
    assert (
        "narrows 1 tensor that this 16-bit model keeps in float32, such as router.bias" in warning
    )
