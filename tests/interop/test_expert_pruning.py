"""Experts are scored as in REAP (Lasby et al., 2025), and the others work as before."""

import re

import pytest
import torch

import judge
from families import slow_but, write_family
from interruptions import Job
from program import assert_same_checkpoint, report_of
from tiny_models import read_rows, read_tensors

PRUNE = {"prune_experts": {"fraction": 0.25}, "engine": "any"}
GPTQ = PRUNE | {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32}}
MIXTURES = [
    *("qwen3_moe", "deepseek_v3", "ernie4_5_moe", "qwen3_5_moe+fused", "qwen3_next+other"),
    *("qwen2_moe", "gemma4_text+moe", "gpt_oss", "llama4_text", "glm4_moe", "glm5_next"),
    *("kimi_linear", "minimax_m2", "minimax_m3_vl", "mistral3+mistral4", "nemotron_h", "step3p7"),
    *("granitemoe", "granitemoehybrid", "qwen4_exp", "kimi_k25", "deepseek_v4+released+window"),
]


def block_of(name):
    return re.search(r"\.(\d+)(\.|$)", name)[1]


def pruned(output):
    return list(report_of(output)["pruned_experts"].values())


@torch.no_grad()
def contributions(model, rows):
    """For each mixture and expert, the norms of what it adds for its tokens."""
    found = {}

    def note(experts, inputs):
        tokens, choices, weights = inputs
        count = len(experts.down_proj)
        for number, norms in enumerate(found.setdefault(experts, [[] for _ in range(count)])):
            routed, slot = (choices == number).nonzero(as_tuple=True)
            alone = choices[routed, slot, None], weights[routed, slot, None]
            norms += experts.forward(tokens[routed], *alone).norm(dim=-1).tolist()

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(note)
    judge.logits(model, rows)
    return list(found.values())


@pytest.mark.parametrize("score", ["mean", "sum"])
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_the_least_useful_experts_go(program, family, calibration, name, score):
    job = PRUNE | {"prune_experts": {"score": score}}
    blocks = pruned(program.compress(family(name), job, calibration, ranks=2))
    expected = contributions(judge.load(family(name)), read_rows(calibration))
    for block, experts in zip(blocks, expected, strict=True):
        scores = [sum(each) / (max(len(each), 1) if score == "mean" else 1) for each in experts]
        assert block["scores"] == pytest.approx(scores, rel=1e-3)
        assert block["kept"] == sorted(torch.tensor(scores).topk(6).indices.tolist())


@pytest.mark.parametrize("name", slow_but(MIXTURES, MIXTURES[:4]))
def test_the_others_are_whole(program, family, calibration, name):
    output = program.compress(family(name), PRUNE, calibration)
    before, after = (judge.load(each).state_dict() for each in (family(name), output))
    kept = {
        block_of(block): each["kept"] for block, each in report_of(output)["pruned_experts"].items()
    }
    changed = [key for key in before if before[key].shape != after[key].shape]
    assert changed and all(len(each) == 6 for each in kept.values())
    for key, tensor in before.items():
        if key in changed:
            own = torch.tensor(kept[block_of(key)])
            tensor = tensor.index_select(tensor.shape.index(8), own)
        assert torch.equal(after[key], tensor), key
    judge.assert_logits_match(program, output, calibration)


def test_each_group_loses_as_many(program, calibration, tmp_path):
    source = write_family(tmp_path / "model", "glm4_moe", n_group=2, topk_group=1)
    output = program.compress(source, PRUNE, calibration)
    for block in pruned(output):
        worst = torch.tensor(block["scores"]).view(2, 4).argmin(1) + torch.tensor([0, 4])
        assert block["kept"] == [expert for expert in range(8) if expert not in worst]
    judge.assert_logits_match(program, output, calibration)


def test_a_prediction_layer_loses_as_many(program, family, calibration):
    output = program.compress(family("glm4_moe+mtp"), PRUNE, calibration)
    names = read_tensors(output).keys()
    assert "model.layers.2.mlp.experts.5.up_proj.weight" in names
    assert not any(".experts.6." in name for name in names)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe+fused"])
def test_one_job_gives_what_two_do_on_any_ranks(program, family, calibration, name):
    together = program.compress(family(name), GPTQ, calibration)
    for flags, ranks in (([], 3), (["--groups", 2], 2)):
        other = program.compress(family(name), GPTQ, calibration, flags, ranks=ranks)
        assert_same_checkpoint(together, other)
        assert pruned(other) == pruned(together)
    smaller = program.compress(family(name), PRUNE, calibration)
    plain = {key: value for key, value in GPTQ.items() if key != "prune_experts"}
    assert_same_checkpoint(together, program.compress(smaller, plain, calibration))


def test_a_quantized_source_keeps_its_codes(program, family, calibration):
    four_bits = {"quantize": {"scheme": "W4A16"}, "engine": "any"}
    source = program.compress(family("qwen3_moe"), four_bits)
    output = program.compress(source, PRUNE | four_bits, calibration)
    before, after = program.weights(source), program.weights(output)
    for number, expert in enumerate(pruned(output)[0]["kept"]):
        name = "model.layers.0.mlp.experts.{}.down_proj"
        assert torch.equal(after[name.format(number)], before[name.format(expert)])


@pytest.mark.parametrize(
    ("name", "fraction", "words"),
    [
        ("llama", 0.25, "has no routed ones"),
        ("glm4_moe+other", 0.25, "its router needs them all"),
        ("deepseek_v4", 0.25, "binds each token"),
        ("qwen3_moe", 0.05, "from 0.125 to 0.75"),
        ("qwen3_moe", 0.9, "the router needs 2"),
    ],
)
def test_refusals(program, family, calibration, name, fraction, words):
    job = {"prune_experts": {"fraction": fraction}}
    assert words in program.refusal(family(name), job, calibration)


def test_it_needs_data(program, family):
    assert "needs calibration data" in program.refusal(family("qwen3_moe"), PRUNE)


def test_a_resumed_job_keeps_its_scores(program, build, family, calibration):
    job = Job(program, build, family("qwen3_moe"), GPTQ, calibration)
    job.kill_at_shard(3)
    expected = job.unbroken()
    assert "scored the experts" not in job.finish(expected, ranks=2).stderr
    assert pruned(job.output) == pruned(expected)


def test_a_gpu_gives_the_same_scores(program, emulated, family, calibration):
    outputs = [
        each.compress(family("qwen3_moe"), PRUNE, calibration) for each in (program, emulated)
    ]
    for expected, found in zip(*map(pruned, outputs), strict=True):
        assert found["scores"] == pytest.approx(expected["scores"], rel=0.05)
    again = emulated.compress(family("qwen3_moe"), PRUNE, calibration, ranks=2)
    assert pruned(again) == pruned(outputs[1])
