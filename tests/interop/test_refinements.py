"""Scale search, coordinate descent and error correction, and their checks on held-out samples."""

import pytest
import torch

import judge
from program import modules_of, report_of, succeeded
from textbook import damped_hessian, output_error
from tiny_models import (
    WIDE_LLAMA,
    decoder_config,
    random_rows,
    random_tensors,
    read_rows,
    read_tensors,
    write_checkpoint,
    write_model,
    write_rows,
)

DENSE = {"calibration": {"inputs": "dense"}}


def quantized(program, llama, calibration, **settings):
    job = DENSE | {"quantize": settings, "engine": "transformers"}
    return program.compress(llama, job, calibration)


@pytest.mark.parametrize(
    "scheme", ["W4A16", "W3A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"]
)
def test_importance_lowers_every_rows_weighted_error(
    program, llama, llama_bf16, calibration, scheme
):
    # In bfloat16, plain rounding of other schemes rounds each step, which a row may gain by.
    source = llama_bf16 if "FP4" in scheme else llama
    dense = program.weights(source)
    seen = judge.activations(source, {}, read_rows(calibration), "dense")
    plain = program.weights(quantized(program, source, calibration, scheme=scheme))
    output = quantized(program, source, calibration, scheme=scheme, scales="importance")
    report = modules_of(output)
    for name, weight in judge.weights_of(output).items():
        squares = seen[name].square().sum(0)
        before, after = (
            ((w - dense[name]).square() * squares).sum(1) for w in (plain[name], weight)
        )
        assert (after <= before * (1 + 1e-5)).all(), name
        # A power of two leaves little to choose.
        assert after.sum() < (1 if scheme == "MXFP4A16" else 0.99) * before.sum(), name
        estimate = (after.sum() / (dense[name].square() * squares).sum()).sqrt().item()
        assert report[name]["output_error"] == pytest.approx(estimate, rel=1e-4)
        assert report[name]["output_error_from"] == "norms"


@pytest.mark.parametrize("passes", [0, 1])
def test_a_tall_layers_error_is_estimated_closely(program, tmp_path, passes):
    calibration = write_rows(tmp_path / "ids.jsonl", random_rows([256] * 24))
    config = decoder_config(hidden_size=128, intermediate_size=2048, num_hidden_layers=1)
    source = write_model(tmp_path / "model", config)
    output = quantized(program, source, calibration, method="gptq", passes=passes)
    dense, report = program.weights(source), modules_of(output)
    seen = judge.activations(source, {}, read_rows(calibration), "dense")
    for name in ("model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"):
        error = output_error(dense[name], judge.weights_of(output)[name], seen[name])
        assert report[name]["output_error_from"] == "hessian"
        assert report[name]["output_error"] == pytest.approx(error, rel=0.03), name


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "NVFP4A16"])
def test_each_refinement_lowers_the_output_error(program, llama, calibration, dense_inputs, scheme):
    dense = program.weights(llama)

    def error(load=program.weights, **settings):
        output = quantized(program, llama, calibration, scheme=scheme, **settings)
        return sum(output_error(dense[n], w, dense_inputs[n]) for n, w in load(output).items())

    gptq, searched = error(method="gptq"), error(method="gptq", scales="hessian")
    assert error(scales="hessian") < error()
    assert error(method="gptq", scales="importance") < gptq
    assert error(judge.weights_of, method="gptq", scales="hessian", passes=2) < searched
    assert searched < 0.95 * gptq


def test_passes_end_where_no_code_can_be_bettered(program, llama, calibration, dense_inputs):
    settings = {"scheme": "W8A8", "scales": "importance", "negative_scales": True}
    output = quantized(program, llama, calibration, **settings, passes=100)
    tensors, dense = read_tensors(output), program.weights(llama)
    for name, weight in program.weights(output).items():
        hessian = damped_hessian(dense_inputs[name])
        wish = (dense[name] - weight).double() @ hessian / hessian.diagonal()
        steps = wish / tensors[f"{name}.weight_scale"]
        inside = (tensors[f"{name}.weight"] > -128) & (tensors[f"{name}.weight"] < 127)
        assert steps[inside].abs().max() < 0.501, name
        assert (tensors[f"{name}.weight_scale"] > 0).all()


@torch.no_grad()
def sums_after(model, rows, name):
    """What a module gives, plus the residual if it adds to that."""
    block, kind = name.rsplit(".", 2)[0], name.rsplit(".", 1)[1]
    seen = []
    if kind == "o_proj":
        norm = model.get_submodule(f"{block}.post_attention_layernorm")
        hook = norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    else:
        module = model.get_submodule(block if kind == "down_proj" else name)
        hook = module.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    judge.logits(model, rows)
    hook.remove()
    return torch.cat(seen).double()


# Only the first block loses weights, so the second's are the corrected ones as they are.
HALF_PRUNED = {
    "prune": {"method": "magnitude", "sparsity": 0},
    "overrides": [{"match": r"re:.*\.0\.", "prune": {"sparsity": 0.5}}],
}


def corrections(program, llama, output, rows):
    """For each module of the second block: its step, its inputs, and its miss before the step."""
    dense, found = program.weights(llama), program.weights(output)
    source, result = judge.load(llama), judge.load(output)
    seen = judge.activations(llama, found, rows)
    for name in [name for name in dense if ".1." in name]:
        step, inputs = (found[name] - dense[name]).double(), seen[name]
        miss = sums_after(source, rows, name) - sums_after(result, rows, name) + inputs @ step.T
        yield name, step, inputs, miss


def test_correction_is_the_least_squares_step(program, llama, calibration):
    job = HALF_PRUNED | {"correct": {"strength": 0.5}}
    output = program.compress(llama, job, calibration, ranks=3)
    for name, step, inputs, miss in corrections(program, llama, output, read_rows(calibration)):
        expected = torch.linalg.solve(damped_hessian(inputs), inputs.T @ miss).T
        assert (2 * step - expected).norm() < 1e-3 * expected.norm(), name
        assert modules_of(output)[name]["correction"] == 0.5


@pytest.mark.parametrize("quantizes_activations", [False, True])
def test_correction_spares_massive_tokens(program, calibration, tmp_path, quantizes_activations):
    tensors = random_tensors(WIDE_LLAMA)
    tensors["model.embed_tokens.weight"][::8] *= 10 / tensors["model.embed_tokens.weight"].std()
    llama = write_checkpoint(tmp_path / "model", WIDE_LLAMA, tensors)
    job = HALF_PRUNED | {"correct": {}}
    if quantizes_activations:
        # Only the first block's MLP is quantized, so the second block's inputs are plain ones.
        override = {"match": r"re:.*\.0\.mlp", "quantize": {"scheme": "W8A8"}}
        job |= {"overrides": [*job["overrides"], override], "engine": "any"}
        job |= {"calibration": {"quantize_activations": True}}
    output, rows = program.compress(llama, job, calibration, ranks=2), read_rows(calibration)

    name = "model.layers.1.self_attn.o_proj"
    source, result, inputs = judge.load(llama), judge.load(output), []
    before = [sums_after(each, rows, "model.layers.0.mlp.down_proj") for each in (source, result)]
    layer = result.get_submodule(name)
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0].double()))
    miss = sums_after(source, rows, name) - sums_after(result, rows, name)
    seen, step = torch.cat(inputs), (layer.weight - source.get_submodule(name).weight).double()
    miss += seen @ step.T

    def distance():
        expected = torch.linalg.solve(damped_hessian(seen), seen.T @ miss).T
        return (step - expected).norm() / expected.norm()

    with_all_tokens = distance()
    squares = before[0].square().sum(1, keepdim=True)
    miss -= (before[0] - before[1]) * (1 - 4 * squares.median() / squares).clamp(min=0)
    assert distance() < 0.2 * with_all_tokens


def test_held_out_samples_choose_the_share_of_the_step(program, llama, calibration):
    job = HALF_PRUNED | {"correct": {}, "calibration": {"held_out": 0.1}}
    output = program.compress(llama, job, calibration, ranks=2)
    held_out, report = read_rows(calibration)[-1:], modules_of(output)
    for name, step, inputs, miss in corrections(program, llama, output, held_out):
        assert 0 < report[name]["correction"] < 1
        gain = inputs @ step.T
        assert ((miss * gain).sum() / gain.square().sum()).item() == pytest.approx(1, abs=2e-3)


def test_negative_scales_help(program, llama_bf16, calibration, tmp_path):
    settings = {"scheme": "W3A16", "scales": "importance"}
    plain, turned = (
        quantized(program, llama_bf16, calibration, **settings, negative_scales=allowed)
        for allowed in (False, True)
    )
    name = "model.layers.1.mlp.up_proj"
    assert (read_tensors(plain)[f"{name}.weight_scale"] > 0).all()
    assert (read_tensors(turned)[f"{name}.weight_scale"] < 0).any()
    assert modules_of(turned)[name]["output_error"] < modules_of(plain)[name]["output_error"]
    assert report_of(turned)["warnings"] == []
    succeeded(program.run("verify", turned))
    succeeded(program.run("convert", turned, tmp_path / "dense", "--to", "hf"))
    decoded = read_tensors(tmp_path / "dense")[f"{name}.weight"]
    assert torch.equal(decoded.float(), judge.weights_of(turned)[name])


@pytest.mark.parametrize(
    ("best", "plain"),
    [
        ("w4a16-best", {"quantize": {"method": "gptq"}}),
        ("nvfp4-best", {"quantize": {"scheme": "NVFP4", "method": "gptq"}}),
        ("2of4-best", {"prune": {"method": "sparsegpt", "pattern": "2:4"}}),
    ],
)
def test_the_best_recipes_lose_less_on_new_samples(program, llama_bf16, tmp_path, best, plain):
    data = write_rows(tmp_path / "ids.jsonl", random_rows([128] * 48))
    rows, reference = random_rows([128] * 8, seed=7), judge.load(llama_bf16)
    outputs = [program.compress(llama_bf16, job, data) for job in (best, plain)]
    ours, baseline = (judge.scores(judge.load(each), rows, reference)["kl"] for each in outputs)
    print(f"KL ratio {ours / baseline:.3f}")
    assert ours < 0.95 * baseline
    assert report_of(outputs[0])["calibration"]["held_out"] == 6


def test_held_out_samples_take_no_part_in_a_fit(program, llama, calibration, tmp_path):
    rows = read_rows(calibration)[:8]
    job = {"quantize": {"method": "gptq"}}
    held = program.compress(
        llama,
        job | {"calibration": {"held_out": 0.25}, "eval": {"skip": True}},
        write_rows(tmp_path / "all.jsonl", rows),
    )
    rest = program.compress(llama, job, write_rows(tmp_path / "rest.jsonl", rows[:3] + rows[4:7]))
    assert all(map(torch.equal, read_tensors(held).values(), read_tensors(rest).values()))
    assert "no refinement to check" in report_of(held)["warnings"][0]


def test_what_does_worse_on_held_out_samples_is_declined(program, llama, tmp_path):
    # Refinements fit the few tokens of the first sample closely, and the second has others.
    data = write_rows(tmp_path / "ids.jsonl", [[1, 2, 3] * 50, *random_rows([300])])
    job = {"calibration": {"inputs": "dense", "held_out": 0.5}}
    refined = job | {"quantize": {"passes": 20, "damping": 1e-4}}
    output = program.compress(llama, refined, data, ranks=2)
    seen = judge.activations(llama, {}, read_rows(data)[1:], "dense")
    unchecked = {"calibration": {"inputs": "dense"}, "quantize": refined["quantize"]}
    bold = program.weights(
        program.compress(
            llama, unchecked, write_rows(tmp_path / "first.jsonl", read_rows(data)[:1])
        )
    )
    plain = program.weights(program.compress(llama, {"quantize": {}}))
    dense, report, declined = program.weights(llama), modules_of(output), 0
    for name, weight in program.weights(output).items():
        errors = [output_error(dense[name], each[name], seen[name]) for each in (bold, plain)]
        is_worse = errors[0] > errors[1]
        declined += is_worse
        assert report[name]["declined"] == (["quantize.passes"] if is_worse else [])
        assert torch.equal(weight, (plain if is_worse else bold)[name])
    assert declined > 0


def test_every_refinement_can_be_declined(program, llama, tmp_path):
    data = write_rows(tmp_path / "ids.jsonl", [[1, 2] * 10, *random_rows([300])])
    job = {
        "calibration": {"held_out": 0.5},
        "smooth": {},
        "correct": {},
        "prune": {"method": "magnitude", "passes": 20, "damping": 1e-4},
        "quantize": {"scales": "importance"},
    }
    modules = modules_of(program.compress(llama, job, data)).values()
    declined = {key for module in modules for key in module["declined"]}
    assert declined == {"smooth", "correct", "prune.passes", "quantize.scales"}
    for module in modules:
        assert (module["correction"] == 0) == ("correct" in module["declined"])
        assert "smooth" not in module["declined"] or module["smoothing"] == 0


@pytest.mark.parametrize(
    ("quantize", "words"),
    [
        ({"scheme": "FP8_BLOCK", "scales": "importance"}, "shares them between rows"),
        ({"scheme": "FP8", "scales": "hessian"}, "shares them between rows"),
        ({"scheme": "W8A8", "scales": "hessian"}, "importance"),
    ],
)
def test_searches_that_a_scheme_cannot_have(program, llama, calibration, quantize, words):
    assert words in program.refusal(llama, {"quantize": quantize}, calibration)


def test_one_sample_cannot_be_held_out(program, llama, tmp_path):
    data = write_rows(tmp_path / "ids.jsonl", random_rows([500]))
    assert "calibration.held_out=0" in program.refusal(llama, "w4a16-best", data)
