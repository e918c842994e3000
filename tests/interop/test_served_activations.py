"""Layers are fitted to the activations and the KV cache that an engine will give them."""

import h5py
import pytest
import torch
from compressed_tensors.quantization.lifecycle.forward import forward_quantize

import judge
from interruptions import Job
from program import assert_same_checkpoint
from tiny_models import linear_names, read_rows, read_tensors


def gptq(scheme, **calibration):
    quantize = {"scheme": scheme, "method": "gptq"}
    calibration = {"quantize_activations": True} | calibration
    return {"quantize": quantize, "calibration": calibration, "keep": ["hessians"], "engine": "any"}


def hessian_errors(output, rows):
    """Each layer's Hessian against that of its inputs in transformers: as they come, and as
    compressed-tensors quantizes them."""
    model, seen = judge.load(output), {}
    names = [name for name in linear_names(model.state_dict()) if name[-6] in "qon"]
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(
            lambda layer, inputs: seen.setdefault(layer, []).append(inputs[0])
        )
    with torch.no_grad():
        for row in rows:
            model(torch.tensor([row]))
    errors = {}
    with h5py.File(output / "shardpress" / "statistics.h5") as file:
        for name in filter(file["inputs"].__contains__, names):
            layer, ours = (
                model.get_submodule(name),
                torch.tensor(file["inputs"][name]["hessian"][:]),
            )
            plain = torch.cat(seen[layer], 1)
            served = plain
            if arguments := layer.quantization_scheme.input_activations:
                served = forward_quantize(layer, plain, "input", arguments)
            errors[name] = [
                ((x[0].T @ x[0] - ours).norm() / ours.norm()).item() for x in (plain, served)
            ]
    assert len(errors) >= 4
    return errors


@pytest.mark.parametrize("scheme", ["W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4"])
def test_the_hessian_is_of_the_quantized_inputs(program, llama, calibration, scheme):
    output = program.compress(llama, gptq(scheme), calibration, ranks=2)
    errors = hessian_errors(output, read_rows(calibration))
    print(errors)
    plain, served = errors["model.layers.0.self_attn.q_proj"]
    assert served < 0.3 * plain
    # Further on, a value that rounds the other way changes all that follows it.
    plain, served = torch.tensor(list(errors.values())).mean(0)
    assert served < 0.7 * plain


def test_a_static_scale_spans_the_input_that_is_served(program, llama, calibration):
    model, largest = judge.load(program.compress(llama, gptq("FP8"), calibration)), {}
    for name in linear_names(model.state_dict()):
        model.get_submodule(name).register_forward_pre_hook(
            lambda layer, inputs: largest.setdefault(layer, []).append(inputs[0].abs().max())
        )
    judge.logits(model, read_rows(calibration))
    assert len(largest) == 14
    for layer, values in largest.items():
        assert layer.input_scale.item() == pytest.approx(max(values).item() / 448, rel=2e-3)


def test_it_is_off_by_default(program, llama, calibration):
    output = program.compress(llama, gptq("W8A8") | {"calibration": {}}, calibration)
    plain, served = hessian_errors(output, read_rows(calibration))[
        "model.layers.0.self_attn.q_proj"
    ]
    assert plain < 0.01 * served


def test_attention_reads_the_quantized_cache(program, llama, calibration):
    def error(**keys):
        output = program.compress(llama, gptq("W8A16", **keys) | {"kv_cache": {}}, calibration)
        return hessian_errors(output, read_rows(calibration))["model.layers.0.self_attn.o_proj"][0]

    assert error() < 0.1 * error(quantize_activations=False)


def test_rounding_alone_is_as_it_was(program, llama, calibration):
    outputs = [
        program.compress(llama, {"quantize": {"scheme": "FP8"}, "calibration": keys}, calibration)
        for keys in ({}, {"quantize_activations": True})
    ]
    assert_same_checkpoint(*outputs)
    assert "model.layers.0.mlp.down_proj.input_scale" in read_tensors(outputs[0])


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_the_same_bytes_on_any_ranks_and_after_a_kill(program, build, family, calibration, name):
    keys = gptq("NVFP4", held_out=0.25) | {"correct": {}, "kv_cache": {}, "keep": []}
    job = Job(program, build, family(name), keys, calibration)
    expected = job.unbroken()
    assert_same_checkpoint(expected, program.compress(family(name), keys, calibration, ranks=3))
    job.kill_at_shard(3)
    job.finish(expected, "--groups", 2, ranks=2)


def test_the_same_bytes_on_any_gpus(emulated, llama, calibration):
    keys = gptq("NVFP4", held_out=0.25) | {"correct": {}, "kv_cache": {}}
    assert_same_checkpoint(*(emulated.compress(llama, keys, calibration, ranks=n) for n in (1, 2)))
