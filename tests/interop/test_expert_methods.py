"""Every method works on experts, on both back ends."""

import h5py
import numpy as np
import pytest
import torch

import judge
import mixtures
from mixtures import EVERY_REFINEMENT, GPTQ, MIXTURES, QWEN3_MOE, STATIC, is_expert, linear_only
from program import assert_same_checkpoint, modules_of, report_of
from test_sparsegpt import joined
from textbook import (
    assert_lowest_scores_went,
    damped_hessian,
    output_error,
    pruning_mask,
    sparsegpt,
    wanda_scores,
)
from tiny_models import random_rows, read_rows, read_tensors, same_bytes, write_rows

DENSE = {"calibration": {"inputs": "dense"}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return mixtures.write_released(tmp_path_factory.mktemp("mixture") / "model", QWEN3_MOE)


@pytest.fixture(scope="module")
def dense(source):
    return linear_only(read_tensors(source))


@pytest.fixture(scope="module")
def seen(source, calibration):
    return mixtures.activations(source, {}, read_rows(calibration), "dense")


def pruned(program, source, prune, data=None, ranks=1):
    output = program.compress(source, DENSE | {"prune": prune}, data, ranks=ranks)
    return linear_only(read_tensors(output))


@pytest.mark.parametrize("shape", [{"sparsity": 0.5}, {"pattern": "2:4"}], ids=str)
def test_sparsegpt(program, source, calibration, dense, seen, shape):
    found = pruned(program, source, {"method": "sparsegpt"} | shape, calibration)
    for name, weight in dense.items():
        expected = sparsegpt(weight, seen[name], shape)
        assert (found[name] == 0).sum() == (expected == 0).sum()
        # A near tie changes the rest of its row.
        assert ((found[name] - expected).abs().amax(1) > 1e-4).sum() <= 2, name


def test_magnitude_in_a_calibrated_job(program, source, calibration, dense):
    prune = {"method": "magnitude", "sparsity": 0.4, "scope": "matrix"}
    job = {"prune": prune, "keep": ["statistics"]}
    found = linear_only(read_tensors(program.compress(source, job, calibration, ranks=2)))
    for name, weight in dense.items():
        assert torch.equal(found[name] == 0, pruning_mask(weight.abs(), prune)), name


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_one_threshold_for_the_model(program, source, calibration, dense, seen, method):
    prune = {"method": method, "scope": "model", "sparsity": 0.6}
    found = pruned(program, source, prune, calibration, ranks=2)
    scores = [
        w.abs() if method == "magnitude" else wanda_scores(w, seen[n]) for n, w in dense.items()
    ]
    assert_lowest_scores_went(joined(found[name] == 0 for name in dense), joined(scores), prune)


def test_owl(program, calibration, tmp_path):
    # With only two blocks, any ratios would give the two extremes.
    source = mixtures.write_released(tmp_path / "model", QWEN3_MOE | {"num_hidden_layers": 3})
    prune = {"sparsity": 0.6, "scope": "matrix", "owl": {"outlier": 4, "spread": 0.1}}
    report = modules_of(program.compress(source, {"prune": prune}, calibration, ranks=2))

    dense = linear_only(read_tensors(source))
    seen = mixtures.activations(source, {}, read_rows(calibration), "dense")
    blocks = [[name for name in dense if f".layers.{block}." in name] for block in range(3)]
    scores = [joined(wanda_scores(dense[name], seen[name]) for name in names) for names in blocks]
    ratios = torch.stack([(each > 4 * each.mean()).double().mean() for each in scores])
    density = (ratios - ratios.min()) / (ratios.max() - ratios.min()) * 2 * 0.1
    for names, expected in zip(blocks, 0.6 - density + density.mean(), strict=True):
        for name in names:
            assert report[name]["sparsity"] == pytest.approx(expected.item(), abs=2e-3)


@pytest.mark.parametrize(
    ("family", "method"),
    [("qwen3_moe", "awq"), ("mixtral", "smoothquant"), ("deepseek_v3", "smoothquant")],
)
def test_smoothing_stays_inside_each_expert(program, calibration, tmp_path, family, method):
    source = mixtures.write_released(tmp_path / "model", MIXTURES[family])
    output = program.compress(source, {"smooth": {"method": method}}, calibration, ranks=2)

    rows = random_rows([60, 9], seed=5)
    before, after = (judge.logits(judge.load(each), rows) for each in (source, output))
    assert judge.token_errors(torch.cat(after), before).max() < 1e-5
    was, written = read_tensors(source), read_tensors(output)
    last = [name for name in was if ".layers.1." in name and "self_attn" not in name]
    changed = {name for name in last if not same_bytes(was[name], written[name])}
    ups_and_downs = {n for n in last if n.split(".")[-2] in ("up_proj", "down_proj", "w3", "w2")}
    assert changed <= ups_and_downs | {"model.layers.1.input_layernorm.weight"}
    # AWQ may find nothing to gain.
    share = 1 if method == "smoothquant" else 0.5
    assert sum(map(is_expert, changed)) >= share * sum(map(is_expert, ups_and_downs))


def test_smoothquant_balances_an_experts_own_inputs(program, source, calibration, dense, seen):
    job = {"smooth": {"method": "smoothquant", "strength": 0.7}}
    written = linear_only(read_tensors(program.compress(source, job, calibration)))
    for name in (f"model.layers.1.mlp.experts.{expert}.down_proj" for expert in range(5)):
        expected = seen[name].abs().amax(0) ** 0.7 / dense[name].abs().amax(0) ** 0.3
        factors = written[name].norm(dim=0) / dense[name].norm(dim=0)
        expected = (expected / expected.log().mean().exp()).float()
        torch.testing.assert_close(factors, expected, rtol=1e-4, atol=0)


def test_each_refinement_lowers_the_experts_error(program, source, calibration, dense, seen):
    def error(**settings):
        job = DENSE | {"quantize": {"group_size": 16} | settings}
        found = mixtures.weights_of(program.compress(source, job, calibration))
        return sum(output_error(dense[n], found[n], seen[n]) for n in dense if is_expert(n))

    gptq, searched = error(method="gptq"), error(method="gptq", scales="hessian")
    assert error(method="gptq", scales="importance") < gptq < error()
    assert error(method="gptq", scales="hessian", passes=2) < searched < gptq


def test_passes_reach_the_best_weights_for_the_mask(program, source, calibration, dense, seen):
    prune = {"method": "wanda", "pattern": "2:4", "passes": 300}
    found = pruned(program, source, prune, calibration)
    for name in filter(is_expert, dense):
        hessian, kept = damped_hessian(seen[name]), found[name][-1] != 0
        best = torch.linalg.solve(
            hessian[kept][:, kept], (hessian @ dense[name][-1].double())[kept]
        )
        torch.testing.assert_close(found[name][-1][kept].double(), best, atol=2e-3, rtol=0)


def test_correcting_experts_makes_up_for_earlier_damage(program, source, calibration, dense):
    """Only the first block loses weights, so the second's change by correction alone."""
    job = {
        "prune": {"method": "magnitude", "sparsity": 0},
        "overrides": [{"match": r"re:model\.layers\.0\.", "prune": {"sparsity": 0.5}}],
        "ignore": [r"re:model\.layers\.1\.self_attn"],
    }
    plain = program.compress(source, job)
    corrected = program.compress(source, job | {"correct": {"strength": 0.5}}, calibration, ranks=2)

    written, report = linear_only(read_tensors(corrected)), modules_of(corrected)
    for name in (name for name in dense if "layers.1.mlp" in name):
        assert report[name]["correction"] == 0.5
        assert not torch.equal(written[name], dense[name])
    rows, reference = read_rows(calibration), judge.load(source)
    before, after = (judge.scores(judge.load(m), rows, reference)["kl"] for m in (plain, corrected))
    assert after < before


def test_held_out_samples_take_no_part_in_an_experts_fit(program, source, calibration, tmp_path):
    rows = read_rows(calibration)[:8]
    everything = write_rows(tmp_path / "all.jsonl", rows)
    held = program.compress(source, GPTQ | {"calibration": {"held_out": 0.25}}, everything)
    rest = program.compress(source, GPTQ, write_rows(tmp_path / "rest.jsonl", rows[:3] + rows[4:7]))
    expected = read_tensors(rest)
    assert all(same_bytes(tensor, expected[name]) for name, tensor in read_tensors(held).items())


def test_kept_statistics_and_masks(program, source, calibration, dense, seen):
    job = DENSE | GPTQ | {"prune": {"method": "wanda"}}
    first = program.compress(source, job | {"keep": ["hessians", "masks"]}, calibration, ranks=3)
    statistics = first / "shardpress" / "statistics.h5"

    with h5py.File(statistics) as file, h5py.File(statistics.with_name("masks.h5")) as masks:
        assert masks.keys() == dense.keys()
        for name in filter(is_expert, dense):
            kept = np.unpackbits(masks[name], axis=1, count=dense[name].shape[1])
            scores = wanda_scores(dense[name], seen[name])
            assert_lowest_scores_went(torch.from_numpy(kept) == 0, scores, {"sparsity": 0.5})
            group, inputs = file["inputs"][name.replace("up_proj", "gate_proj")], seen[name].numpy()
            np.testing.assert_allclose(group["squares"], np.square(inputs).sum(0), rtol=1e-4)
            hessian = inputs.T @ inputs
            np.testing.assert_allclose(group["hessian"], hessian, atol=1e-5 * hessian.max())
    again = program.compress(source, job, flags=["--set", f"calibration.statistics={statistics}"])
    assert_same_checkpoint(first, again)
    assert report_of(again)["calibration"]["from_statistics"]


ON_THE_DEVICE = {
    "gptq": GPTQ,
    "every-refinement": EVERY_REFINEMENT,
    "smoothquant-wanda-importance": {
        "smooth": {"method": "smoothquant"},
        "prune": {"method": "wanda", "scope": "model", "sparsity": 0.3},
        "quantize": {"scheme": "W8A16", "scales": "importance"},
    },
    "magnitude-static": STATIC | {"prune": {"method": "magnitude", "pattern": "2:4"}},
}


@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_emulated_experts_lose_as_little_as_the_cpus(program, emulated, tmp_path, name):
    # As small as will do, since the emulation is slow.
    sizes = {"hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 32, "num_experts": 3}
    source = mixtures.write_released(tmp_path / "model", QWEN3_MOE | sizes)
    job, rows = ON_THE_DEVICE[name], random_rows([40, 1, 64, 17, 30, 33, 20, 50])
    data = write_rows(tmp_path / "ids.jsonl", rows)
    racing = {"EMULATION_SCHEDULE": "random:1"}

    ours = emulated.compress(source, job, data, ranks=2, environment=racing)

    assert_same_checkpoint(ours, emulated.compress(source, job, data))
    outputs = [ours, program.compress(source, job, data)]
    found, expected = (
        sum(module["output_error"] for name, module in modules_of(each).items() if is_expert(name))
        for each in outputs
    )
    assert found == pytest.approx(expected, rel=0.1)
    # One token that takes another expert moves the mean, so this is looser than for dense models.
    found, expected = (
        program.evaluate(each, data, "--reference", source)["kl"] for each in outputs
    )
    assert found == pytest.approx(expected, rel=0.25)
