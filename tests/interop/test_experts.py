"""Each expert is calibrated on the tokens routed to it, and borrows others if it has too few."""

import pytest
import torch

import judge
import mixtures
from mixtures import EXPERTS, GPTQ, MIXTURES, RARE, STATIC, UNUSED, expert_of, is_expert
from program import assert_same_checkpoint, modules_of, report_of
from test_gptq import NEAR_TIE
from textbook import (
    FP8_MAX,
    assert_lowest_scores_went,
    gptq_regret,
    minmax_grid,
    output_error,
    wanda_scores,
)
from tiny_models import read_rows, read_tensors, write_rows

CASES = [
    ("qwen3_moe", "compressed"),
    ("qwen3_moe", "block"),
    ("qwen3_moe", "dense"),
    ("mixtral", "compressed"),
    ("ernie4_5_moe", "block"),
    ("deepseek_v3", "compressed"),
]
# The larger of the starved model's hidden size and its experts' width.
WIDTH = 64


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    return {name: mixtures.write_released(folder / name, each) for name, each in MIXTURES.items()}


@pytest.fixture(scope="module")
def starved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starved")
    data = write_rows(folder / "ids.jsonl", mixtures.starving_rows())
    return mixtures.write_starved(folder / "model"), data


def experts_of(output):
    return {expert["name"]: expert for expert in report_of(output)["experts"]}


def compress_and_judge(program, source, job, data, inputs="compressed", ranks=1):
    """The output, the weights before and after, and what each module should have seen."""
    output = program.compress(source, job | {"calibration": {"inputs": inputs}}, data, ranks=ranks)
    dense = mixtures.linear_only(read_tensors(source))
    if job is STATIC:  # transformers reports the input scales of experts as unexpected.
        written = read_tensors(output)
        chosen = {n: written[f"{n}.weight"].float() * written[f"{n}.weight_scale"] for n in dense}
    else:
        chosen = mixtures.weights_of(output)
    return output, dense, chosen, mixtures.activations(source, chosen, read_rows(data), inputs)


def regret(dense, chosen, seen, name, scheme="W4A16"):
    grid = minmax_grid(dense, name, scheme, GPTQ["quantize"]["group_size"])
    return gptq_regret(dense[name], seen[name], grid, chosen[name]).max()


@pytest.mark.parametrize(("family", "inputs"), CASES)
def test_gptq_on_the_routed_tokens(program, sources, calibration, family, inputs):
    output, dense, chosen, seen = compress_and_judge(
        program, sources[family], GPTQ, calibration, inputs, 2 if inputs == "compressed" else 1
    )

    assert experts_of(output) == {
        name: {"name": name, "tokens": count, "borrowed": 0, "fallback": None}
        for name, count in mixtures.routed_counts(seen).items()
    }
    report = modules_of(output)
    assert report.keys() == dense.keys()
    for name in dense:
        assert regret(dense, chosen, seen, name) < NEAR_TIE, name
        error = output_error(dense[name], chosen[name], seen[name])
        assert report[name]["output_error"] == pytest.approx(error, rel=1e-3), name
        assert report[name]["fallback"] is None


@pytest.mark.parametrize(("family", "inputs"), CASES[1:4])
def test_wanda_on_the_routed_tokens(program, sources, calibration, family, inputs):
    prune = {"method": "wanda", "sparsity": 0.5}
    _, dense, chosen, seen = compress_and_judge(
        program, sources[family], {"prune": prune}, calibration, inputs
    )
    for name, weight in dense.items():
        assert_lowest_scores_went(chosen[name] == 0, wanda_scores(weight, seen[name]), prune)


@pytest.mark.parametrize(("family", "inputs"), CASES[2:])
def test_static_scales_of_the_routed_tokens(program, sources, calibration, family, inputs):
    output, _, _, seen = compress_and_judge(program, sources[family], STATIC, calibration, inputs)
    written = read_tensors(output)
    for name, values in seen.items():
        expected = values.abs().max().item() / FP8_MAX
        assert written[f"{name}.input_scale"].item() == pytest.approx(expected, rel=2e-5), name
        if name.endswith((".gate_proj", ".w1")):  # Engines fuse these with up.
            up = name.replace(".gate_proj", ".up_proj").replace(".w1", ".w3")
            assert written[f"{name}.weight_scale"] == written[f"{up}.weight_scale"]


def test_experts_can_have_a_scheme_of_their_own(program, sources, calibration):
    job = {
        "quantize": GPTQ["quantize"] | {"scheme": "W8A16"},
        "overrides": [{"match": EXPERTS, "quantize": GPTQ["quantize"]}],
    }
    source = sources["deepseek_v3"]
    output, dense, chosen, seen = compress_and_judge(program, source, job, calibration)
    for name, module in modules_of(output).items():
        assert module["scheme"] == ("W4A16" if is_expert(name) else "W8A16")
        assert regret(dense, chosen, seen, name, module["scheme"]) < NEAR_TIE, name


def test_the_judge_tells_experts_tokens_apart(sources, calibration):
    """Guards the tests above: all tokens, or those of a sibling, would give other masks."""
    source, prune = sources["qwen3_moe"], {"sparsity": 0.5}
    seen = mixtures.activations(source, {}, read_rows(calibration), "dense")
    name = "model.layers.0.mlp.experts.0.up_proj"
    weight = read_tensors(source)[f"{name}.weight"]
    scores = wanda_scores(weight, seen[name])
    everything = torch.cat([seen[name.replace("experts.0", f"experts.{e}")] for e in range(5)])
    for other in (everything, seen[name.replace("experts.0", "experts.1")]):
        wrong = wanda_scores(weight, other)
        with pytest.raises(AssertionError):
            assert_lowest_scores_went(wrong <= wrong.median(1, True).values, scores, prune)


def test_experts_without_tokens_borrow_some(program, starved):
    source, data = starved
    output, dense, chosen, seen = compress_and_judge(program, source, GPTQ, data, ranks=3)

    counts, experts = mixtures.routed_counts(seen), experts_of(output)
    assert [counts[name] for name in UNUSED + RARE] == [0, 0, 0, 0, 1, 1]
    assert {name: expert["tokens"] for name, expert in experts.items()} == counts
    for name, expert in experts.items():
        if name in UNUSED + RARE:
            assert expert["fallback"] == "borrowed tokens"
            assert 0.5 * WIDTH <= expert["borrowed"] <= 1.5 * WIDTH
        else:
            assert (expert["fallback"], expert["borrowed"]) == (None, 0)
    for name, weight in dense.items():
        if expert_of(name) in UNUSED + RARE:
            assert 0 < (chosen[name] - weight).norm() < 0.3 * weight.norm(), name
        else:  # Borrowed tokens reach neither the other experts nor the next block.
            assert regret(dense, chosen, seen, name) < NEAR_TIE, name
    assert any("expert" in warning for warning in report_of(output)["warnings"])
    assert_same_checkpoint(output, program.compress(source, GPTQ, data))


def test_experts_without_tokens_are_stored_like_their_siblings(program, starved):
    source, data = starved
    output, _, _, seen = compress_and_judge(program, source, STATIC, data, ranks=3)
    written = read_tensors(output)
    for expert in UNUSED + RARE:
        sibling = f"{expert_of(expert)}.1"
        names = [name for name in written if name.startswith(f"{sibling}.")]
        assert len(names) == 3 * 3
        for name in names:
            ours, theirs = written[name.replace(sibling, expert)], written[name]
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if name.endswith("_scale"):
                assert theirs / 8 < ours < theirs * 8, expert
    for name, values in seen.items():
        if expert_of(name) in RARE:
            assert written[f"{name}.input_scale"] * FP8_MAX > values.abs().max() * (1 - 2e-5)


def test_a_strict_job_does_not_borrow(program, starved):
    source, data = starved
    # Not groups of 16, which a strict job refuses for another reason.
    job = {"quantize": {"scheme": "FP8_DYNAMIC", "method": "gptq"}, "strict": True}
    message = program.refusal(source, job, data, exit_code=1, ranks=3)
    assert "model.layers.0.mlp.experts." in message


@pytest.mark.parametrize("tokens", [WIDTH // 4 - 1, WIDTH // 4])
def test_a_quarter_of_the_width_is_enough(program, starved, tmp_path, tokens):
    data = write_rows(tmp_path / "ids.jsonl", mixtures.starving_rows(tokens))
    experts = experts_of(program.compress(starved[0], STATIC, data))
    for name in RARE:
        assert experts[name]["tokens"] == tokens
        assert (experts[name]["borrowed"] > 0) == (tokens < WIDTH / 4)


def test_emulated_experts_without_tokens(emulated, starved):
    source, data = starved
    output = emulated.compress(source, GPTQ, data, ranks=3)
    assert_same_checkpoint(output, emulated.compress(source, GPTQ, data))
    borrowers = [name for name, expert in experts_of(output).items() if expert["borrowed"]]
    assert sorted(borrowers) == sorted(UNUSED + RARE)
    judge.load(output)


def test_experts_without_tokens_are_checked_on_borrowed_ones(program, starved):
    source, data = starved
    job = GPTQ | {"correct": {}, "calibration": {"held_out": 0.25}}
    modules = modules_of(program.compress(source, job, data))
    shares = [each["correction"] for name, each in modules.items() if expert_of(name) in UNUSED]
    # Unchecked, each would take the whole step.
    assert len(shares) == 3 * len(UNUSED)
    assert min(shares) < 1
