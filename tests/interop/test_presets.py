"""The block, FP4, MX and odd-width schemes, against llm-compressor and transformers."""

import pytest
import torch
from compressed_tensors.quantization import disable_quantization

import judge
import peer
from program import assert_same_checkpoint, report_of, succeeded
from tiny_models import (
    decoder_config,
    linear_names,
    random_rows,
    random_tensors,
    read_json,
    read_rows,
    read_tensors,
    same_bytes,
    write_checkpoint,
    write_model,
    write_rows,
)

INTEGERS = ["W2A16", "W3A16", "W5A16", "W6A16", "W7A16", "W4A8", "W4AFP8"]
FLOATS = ["FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP4", "MXFP8A16", "MXFP8"]
# Whole blocks, which span tiles and so ranks.
CONFIG = decoder_config(
    hidden_size=256, intermediate_size=384, num_hidden_layers=1, num_attention_heads=4
)
BLOCK = "model.layers.0"
FOR_TRANSFORMERS = {"engine": "transformers"}


def job_for(scheme, **more):
    return {"quantize": {"scheme": scheme} | more}


def assert_same_tensors(ours, theirs):
    ours, theirs = read_tensors(ours), read_tensors(theirs)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not same_bytes(ours[name], theirs[name])] == []


def assert_decodes_as_transformers(program, folder):
    torch.testing.assert_close(program.weights(folder), judge.weights_of(folder), rtol=0, atol=0)


def arguments_of(folder):
    """What a serving engine acts on."""
    config = judge.quantization_config(folder)
    (group,) = config["config_groups"].values()
    keys = ["num_bits", "type", "symmetric", "strategy", "group_size", "dynamic"]
    keys += ["block_structure", "scale_dtype"]
    parts = [group[part] for part in ("weights", "input_activations")]
    return config["format"], [part and [part.get(key) for key in keys] for part in parts]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Has a row of zeros, tiny and signed values, and siblings whose ranges differ."""
    tensors = random_tensors(CONFIG, torch.bfloat16)
    weight = tensors[f"{BLOCK}.mlp.down_proj.weight"]
    weight[0] = 0
    weight[1] = -weight[1].abs() * 1e-4
    weight[3, :2] = torch.tensor([-0.0, -1e-9])
    tensors[f"{BLOCK}.mlp.up_proj.weight"][-1] *= 4
    tensors[f"{BLOCK}.self_attn.v_proj.weight"][100] *= 8
    return write_checkpoint(tmp_path_factory.mktemp("presets") / "model", CONFIG, tensors)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("presets") / "ids.jsonl", random_rows([130] * 4))


@pytest.mark.parametrize("scheme", INTEGERS + FLOATS)
def test_rounding_gives_the_tensors_of_llm_compressor(program, model, tmp_path, scheme):
    ours = program.compress(model, job_for(scheme) | FOR_TRANSFORMERS)
    stored_as = "pack-quantized" if scheme == "W4AFP8" else None
    theirs = peer.quantize(model, tmp_path / "peer", scheme, stored_as=stored_as)
    assert_same_tensors(ours, theirs)
    assert arguments_of(ours) == arguments_of(theirs)
    assert_decodes_as_transformers(program, ours)
    torch.testing.assert_close(program.weights(theirs), program.weights(ours), rtol=0, atol=0)


def test_w4a8_is_packed_for_vllm(program, model):
    packed = program.compress(model, job_for("W4A8"))
    assert f"{BLOCK}.mlp.up_proj.weight_packed" in read_tensors(packed)
    assert_decodes_as_transformers(program, packed)
    plain = program.compress(model, job_for("W4A8") | FOR_TRANSFORMERS)
    torch.testing.assert_close(program.weights(packed), program.weights(plain), rtol=0, atol=0)


def test_nvfp4_stores_the_global_scales_of_its_inputs(program, model, data, tmp_path):
    ours = program.compress(model, job_for("NVFP4"), data)
    theirs = peer.quantize(model, tmp_path / "peer", "NVFP4", read_rows(data))
    assert arguments_of(ours) == arguments_of(theirs)
    written = read_tensors(ours)
    for name, tensor in read_tensors(theirs).items():
        assert name.endswith("input_global_scale") or same_bytes(written[name], tensor), name
    seen = judge.activations(model, judge.weights_of(ours), read_rows(data))
    for name in linear_names(read_tensors(model)):
        expected = 448 * 6 / seen[name].abs().max().item()
        assert written[f"{name}.input_global_scale"].item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("scheme", ["W3A16", "W4AFP8", "FP8_BLOCK", "NVFP4", "MXFP4A16", "MXFP8"])
def test_gptq_beats_rounding_on_any_ranks(program, model, data, scheme):
    job = job_for(scheme, method="gptq") | FOR_TRANSFORMERS
    output = program.compress(model, job, data)
    assert_same_checkpoint(output, program.compress(model, job, data, ranks=3))
    assert_decodes_as_transformers(program, output)

    dense, found = program.weights(model), program.weights(output)
    rounded = program.weights(program.compress(model, job_for(scheme) | FOR_TRANSFORMERS, data))
    for name, inputs in judge.activations(model, found, read_rows(data)).items():
        if name in dense:
            errors = [
                (inputs @ (w[name] - dense[name]).double().T).norm() for w in (found, rounded)
            ]
            assert errors[0] < 0.9 * errors[1], name


@pytest.mark.parametrize("scheme", ["W4AFP8", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8"])
def test_eval_quantizes_activations_as_transformers(program, model, tmp_path, scheme):
    """A value that noise carries over a tie spoils its row, so not every token has to match."""
    data = write_rows(tmp_path / "ids.jsonl", random_rows([3] * 20))
    repeated = write_rows(tmp_path / "repeated.jsonl", read_rows(data) * 5)
    output = program.compress(model, job_for(scheme), repeated)
    loaded, ours = judge.load(output), program.logits(output, data)

    def matching_tokens():
        errors = judge.token_errors(ours, judge.logits(loaded, read_rows(data)))
        return (errors < judge.LOGIT_TOLERANCE).double().mean().item()

    assert matching_tokens() >= 0.75
    disable_quantization(loaded.get_submodule(f"{BLOCK}.mlp.down_proj"))
    assert matching_tokens() == 0


def test_partial_blocks_are_written_with_a_warning(program, tmp_path):
    config = decoder_config(hidden_size=192, intermediate_size=200, num_hidden_layers=1)
    source = write_model(tmp_path / "model", config, torch.bfloat16)
    output = program.compress(source, job_for("FP8_BLOCK"), ranks=2)
    assert_same_tensors(output, peer.quantize(source, tmp_path / "peer", "FP8_BLOCK"))
    written, name = read_tensors(output), f"{BLOCK}.mlp.down_proj"
    scales = written[f"{name}.weight_scale"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    expected = written[f"{name}.weight"].bfloat16() * scales[:192, :200]
    assert torch.equal(program.weights(output)[name], expected.float())
    theirs, vllm = report_of(output)["warnings"]
    assert "transformers fails on FP8_BLOCK with an even partial block of columns" in theirs
    assert "vLLM fails on FP8_BLOCK with an even partial block of fused rows" in vllm
    assert "FP8_DYNAMIC" in program.refusal(source, job_for("FP8_BLOCK") | {"strict": True})


def test_transformers_reads_partial_rows_of_blocks(program, llama_bf16):
    assert_decodes_as_transformers(program, program.compress(llama_bf16, job_for("FP8_BLOCK")))


def test_native_partial_blocks_are_refused(program, tmp_path):
    config = decoder_config(hidden_size=384, intermediate_size=128, num_hidden_layers=1)
    source = write_model(tmp_path / "model", config, torch.bfloat16)
    job = job_for("FP8_BLOCK") | {"format": "fp8"}
    assert "transformers silently" in program.refusal(source, job)
    output = program.compress(source, job | {"engine": "any"})
    ours, theirs = program.weights(output), judge.weights_of(output)
    misread = {name.split(".")[-1] for name in ours if not torch.equal(ours[name], theirs[name])}
    assert misread == {"k_proj", "v_proj"}, "transformers has changed, and so should the table"


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (
            job_for("FP8_BLOCK") | {"serve_tp": 2, "ignore": ["re:.*mlp"]},
            "blocks that serving splits",
        ),
        (job_for("W4AFP8", group_size=32), "W4AFP8 in groups of 32"),
    ],
    ids=["split-blocks", "w4afp8"],
)
def test_what_vllm_refuses_is_announced(program, model, job, words):
    (warning,) = report_of(program.compress(model, job))["warnings"]
    assert words in warning and "vLLM" in warning
    assert words in program.refusal(model, job | {"strict": True})


def test_fp4_makes_the_model_bfloat16(program, llama):
    output = program.compress(llama, job_for("NVFP4A16"))
    assert read_json(output / "config.json")["dtype"] == "bfloat16"
    assert_decodes_as_transformers(program, output)
    insisted = job_for("NVFP4A16") | {"dtype": "float16"}
    assert "bfloat16" in report_of(program.compress(llama, insisted))["warnings"][0]
    assert "outside bfloat16" in program.refusal(llama, insisted | {"strict": True})


def test_fixed_groups_that_do_not_fit_are_refused(program, tmp_path):
    source = write_model(tmp_path / "model", decoder_config(intermediate_size=80))
    cause, remedy = program.refusal(source, job_for("MXFP4")).split("remedy:")
    assert "80 columns" in cause and "overrides" in remedy
    assert "groups of 32" in program.refusal(source, job_for("MXFP4", group_size=16))
    override = {"match": "re:.*down_proj", "quantize": {"scheme": "FP8_DYNAMIC"}}
    job = job_for("MXFP4") | {"overrides": [override]}
    succeeded(program.try_compress(source, tmp_path / "output", job))


def test_native_fp8_holds_the_codes_of_fp8_block(program, model):
    native = program.compress(model, job_for("FP8_BLOCK") | {"format": "fp8"}, ranks=2)
    assert judge.quantization_config(native)["quant_method"] == "fp8"
    assert read_tensors(native)[f"{BLOCK}.mlp.up_proj.weight_scale_inv"].dtype == torch.float32
    assert_decodes_as_transformers(program, native)
    blocks = program.compress(model, job_for("FP8_BLOCK"))
    torch.testing.assert_close(program.weights(native), program.weights(blocks), rtol=0, atol=0)
    assert "FP8_BLOCK" in program.refusal(model, job_for("FP8_DYNAMIC") | {"format": "fp8"})
