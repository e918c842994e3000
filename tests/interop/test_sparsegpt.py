"""SparseGPT, the refitting of kept weights, and sparsity that is shared out among layers."""

import pytest
import torch

import judge
from program import assert_same_checkpoint, modules_of, report_of
from textbook import (
    assert_lowest_scores_went,
    damped_hessian,
    output_error,
    pruning_mask,
    sparsegpt,
    wanda_scores,
)
from tiny_models import (
    decoder_config,
    linear_names,
    random_tensors,
    read_rows,
    read_tensors,
    tie_scores,
    write_checkpoint,
)

DENSE = {"calibration": {"inputs": "dense"}}
TWO_OF_FOUR = {"method": "sparsegpt", "pattern": "2:4"}


@pytest.mark.parametrize(
    "shape",
    [{"sparsity": 0.5}, {"sparsity": 0.75, "scope": "row"}, {"pattern": "2:4"}, {"pattern": "3:8"}],
    ids=str,
)
def test_sparsegpt_is_the_papers(program, llama, calibration, dense_inputs, shape):
    job = DENSE | {"prune": {"method": "sparsegpt"} | shape}
    output = program.compress(llama, job, calibration, ranks=2)
    dense, report = program.weights(llama), modules_of(output)
    for name, found in judge.weights_of(output).items():
        expected = sparsegpt(dense[name], dense_inputs[name], shape)
        assert (found == 0).sum() == (expected == 0).sum()
        # A near tie changes the rest of its row.
        assert ((found - expected).abs().amax(1) > 1e-4).sum() <= 2, name
        error = output_error(dense[name], found, dense_inputs[name])
        assert report[name]["output_error"] == pytest.approx(error, rel=1e-4)
        assert (report[name]["damping"], report[name]["fallback"]) == (0.01, None)


def test_the_count_is_exact_over_blocks_of_columns(program, llama, calibration):
    job = {"prune": {"method": "sparsegpt", "sparsity": 0.29, "order": "activation"}}
    for weight in program.weights(program.compress(llama, job, calibration)).values():
        assert (weight == 0).sum() == int(weight.numel() * 0.29)


def test_passes_reach_the_best_weights_for_the_mask(program, llama, calibration, dense_inputs):
    job = DENSE | {"prune": {"method": "wanda", "pattern": "2:4", "passes": 1000}}
    found = program.weights(program.compress(llama, job, calibration))
    for name, weight in program.weights(llama).items():
        hessian = damped_hessian(dense_inputs[name])
        for row in (0, -1):
            kept = found[name][row] != 0
            assert kept.view(-1, 4).sum(1).eq(2).all()
            best = torch.linalg.solve(
                hessian[kept][:, kept], (hessian @ weight[row].double())[kept]
            )
            torch.testing.assert_close(found[name][row][kept].double(), best, atol=2e-3, rtol=0)


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "NVFP4A16"])
def test_every_refinement_keeps_the_zeros(program, llama_bf16, calibration, scheme):
    job = DENSE | {"prune": TWO_OF_FOUR | {"order": "activation", "passes": 1}}
    pruned = program.weights(program.compress(llama_bf16, job, calibration))
    job["quantize"] = {"scheme": scheme, "method": "gptq", "scales": "hessian", "passes": 2}
    for name, weight in judge.weights_of(program.compress(llama_bf16, job, calibration)).items():
        assert (pruned[name] == 0).view(-1, 4).sum(1).eq(2).all()
        assert not weight[pruned[name] == 0].any()
        assert (weight != 0).double().mean() > 0.45


def test_a_hessian_of_zeros_falls_back_to_wanda(program, calibration, tmp_path):
    config = decoder_config()
    tensors = random_tensors(config)
    tensors["model.layers.1.mlp.up_proj.weight"].zero_()
    source, name = (
        write_checkpoint(tmp_path / "model", config, tensors),
        "model.layers.1.mlp.down_proj",
    )
    job = {"prune": TWO_OF_FOUR, "correct": {}}
    module = modules_of(program.compress(source, job, calibration))[name]
    assert (module["fallback"], module["sparsity"]) == ("pruned by Wanda", 0.5)
    assert name in program.refusal(source, job | {"strict": True}, calibration, exit_code=1)


def joined(matrices):
    return torch.cat([matrix.flatten() for matrix in matrices]).unsqueeze(0)


def test_one_threshold_of_magnitude_with_ties(program, tmp_path):
    config = decoder_config()
    tensors = tie_scores(random_tensors(config, torch.bfloat16))
    source = write_checkpoint(tmp_path / "model", config, tensors)
    prune = {"method": "magnitude", "scope": "model", "sparsity": 0.43}
    written = read_tensors(program.compress(source, {"prune": prune}, ranks=3))
    names = [f"{name}.weight" for name in linear_names(tensors)]
    expected = pruning_mask(joined(tensors[name].abs() for name in names), prune)
    assert torch.equal(joined(written[name] == 0 for name in names), expected)


def test_one_threshold_of_wanda(program, llama, calibration, dense_inputs):
    prune = {"method": "wanda", "scope": "model", "sparsity": 0.6}
    job = DENSE | {"prune": prune, "ignore": ["re:.*k_proj"]}
    pruned = program.weights(program.compress(llama, job, calibration, ranks=2))
    dense = {name: w for name, w in program.weights(llama).items() if "k_proj" not in name}
    assert pruned["model.layers.0.self_attn.k_proj"].all()
    scores = joined(wanda_scores(weight, dense_inputs[name]) for name, weight in dense.items())
    assert_lowest_scores_went(joined(pruned[name] == 0 for name in dense), scores, prune)


def test_owl(program, calibration, tmp_path):
    config = decoder_config(num_hidden_layers=4)
    source = write_checkpoint(tmp_path / "model", config, random_tensors(config))
    prune = {"sparsity": 0.6, "scope": "matrix", "owl": {"outlier": 4, "spread": 0.1}}
    report = modules_of(program.compress(source, {"prune": prune}, calibration, ranks=3))

    dense = program.weights(source)
    seen = judge.activations(source, {}, read_rows(calibration), "dense")
    blocks = [[name for name in dense if f".{block}." in name] for block in range(4)]
    scores = [joined(wanda_scores(dense[name], seen[name]) for name in names) for names in blocks]
    ratios = torch.stack([(each > 4 * each.mean()).double().mean() for each in scores])
    density = (ratios - ratios.min()) / (ratios.max() - ratios.min()) * 2 * 0.1
    for names, expected in zip(blocks, 0.6 - density + density.mean(), strict=True):
        for name in names:
            assert report[name]["sparsity"] == pytest.approx(expected.item(), abs=2e-3)


def test_idle_inputs_are_pruned_first(program, calibration, tmp_path):
    config = decoder_config()
    tensors = random_tensors(config)
    tensors["model.layers.0.mlp.up_proj.weight"][4:6] = 0
    source = write_checkpoint(tmp_path / "model", config, tensors)
    output = program.compress(source, DENSE | {"prune": TWO_OF_FOUR}, calibration)
    gone = program.weights(output)["model.layers.0.mlp.down_proj"][:, 4:6] == 0
    assert gone.double().mean() > 0.85


def test_an_overrides_sparsity_is_its_own(program, llama, calibration):
    overrides = [
        {"match": "re:.*down_proj", "prune": {"sparsity": 0}},
        {"match": "re:.*o_proj", "prune": {"pattern": "1:4"}, "quantize": {"scheme": "W8A8"}},
    ]
    job = {"prune": {"sparsity": 0.6, "owl": {}}, "overrides": overrides}
    output = program.compress(llama, job, calibration)
    sparsity = {name[13:]: module["sparsity"] for name, module in modules_of(output).items()}
    assert sparsity["0.mlp.down_proj"] == sparsity["1.mlp.down_proj"] == 0
    assert sparsity["0.self_attn.o_proj"] == pytest.approx(0.75, abs=0.01)
    assert abs(sparsity["0.mlp.up_proj"] - 0.6) == pytest.approx(0.08, abs=0.01)
    again = program.compress(llama, output / "shardpress" / "job.json", calibration)
    assert_same_checkpoint(output, again)


def test_a_layer_left_with_nothing_is_named(program, llama, calibration):
    job = {"prune": {"sparsity": 0.8, "owl": {"spread": 0.3}}}
    (warning,) = report_of(program.compress(llama, job, calibration))["warnings"]
    assert "99% or more of the weights of 7 layers, such as model.layers." in warning
    assert "99%" in program.refusal(llama, job | {"strict": True}, calibration, exit_code=1)


@pytest.mark.parametrize("recipe", ["w4a16-gptq", "w4a16-best"])
def test_a_pruned_source_keeps_its_zeros(program, llama, calibration, recipe):
    # The first of the layers that are fused stays dense.
    spared = {"match": "re:.*q_proj", "prune": {"sparsity": 0.01}}
    source = program.compress(llama, {"prune": {"method": "magnitude"}, "overrides": [spared]})
    pruned, found = judge.weights_of(source), program.compress(source, recipe, calibration)
    for name, weight in judge.weights_of(found).items():
        assert name.endswith("q_proj") or not weight[pruned[name] == 0].any(), name
        assert (weight - pruned[name]).norm() < 0.3 * pruned[name].norm(), name


def test_correction_and_smoothing_keep_the_pattern(program, llama_bf16, calibration):
    flags = ["--set", "smooth={}", "--set", "prune.pattern=2:4", "--set", "prune.method=sparsegpt"]
    output = program.compress(llama_bf16, "w4a16-best", calibration, flags)
    for weight in judge.weights_of(output).values():
        assert (weight != 0).view(-1, 4).sum(1).max() == 2
