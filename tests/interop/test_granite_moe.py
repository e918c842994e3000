"""Granite's mixtures give transformers' logits, and are calibrated on what transformers sees."""

from collections import defaultdict

import pytest
import torch

import judge
import mixtures
from interruptions import Job
from mixtures import EVERY_REFINEMENT, GPTQ
from program import assert_same_checkpoint, report_of
from test_gptq import NEAR_TIE
from textbook import assert_lowest_scores_went, gptq_regret, minmax_grid, wanda_scores
from tiny_models import decoder_config, random_rows, read_rows, write_checkpoint, write_rows
from tools import convert

PLAIN = decoder_config("GraniteMoe", num_local_experts=5, num_experts_per_tok=2)
GRANITE = PLAIN | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
RELEASED_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
WANDA = {"prune": {"method": "wanda"}}
# transformers cannot load this family's experts quantized.
VLLM = ["--engine", "vllm"]


def write_released(folder, config):
    tensors = mixtures.fused_tensors(config)
    for held, stored in RELEASED_NAMES.items():
        tensors = {name.replace(held, stored): tensor for name, tensor in tensors.items()}
    return write_checkpoint(folder, config, tensors)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_released(tmp_path_factory.mktemp("granite") / "model", GRANITE)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "ids.jsonl", random_rows([37, 200, 2]))


@pytest.mark.parametrize("write", [write_released, mixtures.write_fused])
@pytest.mark.parametrize("config", [GRANITE, PLAIN | {"attention_bias": True}], ids=["all", "none"])
def test_logits_with_multipliers(program, data, tmp_path, write, config):
    judge.assert_logits_match(program, write(tmp_path / "model", config), data, ranks=3)


def test_emulated_logits(emulated, source, data):
    judge.assert_logits_match(emulated, source, data, ranks=2)


def linear_weights(model):
    held = {name: parameter.data for name, parameter in model.named_parameters()}
    return mixtures.linear_only(mixtures._as_released("granitemoe", held))


@torch.no_grad()
def inputs_of(model, rows):
    """What each linear module reads. An expert reads the tokens that are routed to it."""
    seen, weights = defaultdict(list), linear_weights(model)

    def note(name, inputs):
        if name in weights:
            seen[name].append(inputs[0][0])
        for number in range(GRANITE["num_local_experts"] if name.endswith(".experts") else 0):
            gate, up, down = (f"{name}.{number}.{leaf}_proj" for leaf in ("gate", "up", "down"))
            tokens = inputs[0][(inputs[1] == number).any(-1)]
            gated = torch.nn.functional.silu(tokens @ weights[gate].T) * (tokens @ weights[up].T)
            for module, values in ((gate, tokens), (up, tokens), (down, gated)):
                seen[module].append(values)

    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, inputs, name=name: note(name, inputs))
    judge.logits(model, rows)
    return {name: torch.cat(parts).double() for name, parts in seen.items()}


def test_gptq_makes_the_textbooks_choices(program, source, calibration, data):
    output = program.compress(source, GPTQ, calibration, VLLM, ranks=2)
    model = judge.load(convert(program, output, "hf"))
    dense, chosen = linear_weights(judge.load(source)), linear_weights(model)
    assert {module["name"] for module in report_of(output)["modules"]} == dense.keys()

    expected = judge.logits(model, read_rows(data))
    assert judge.token_errors(program.logits(output, data), expected).max() < judge.LOGIT_TOLERANCE
    seen = inputs_of(model, read_rows(calibration))
    for name, weight in dense.items():
        grid = minmax_grid(dense, name, "W4A16", GPTQ["quantize"]["group_size"])
        assert gptq_regret(weight, seen[name], grid, chosen[name]).max() < NEAR_TIE, name


def test_smoothed_experts_are_fused_again(emulated, source, calibration, data):
    output = emulated.compress(source, {"smooth": {"method": "smoothquant"}}, calibration, ranks=2)
    before, after = (judge.logits(judge.load(each), read_rows(data)) for each in (source, output))
    assert judge.token_errors(torch.cat(after), before).max() < 1e-5


def test_pruned_experts_are_fused_again_beside_ignored_ones(program, source, calibration):
    output = program.compress(source, WANDA | {"ignore": [r"re:.*\.3\."]}, calibration, ranks=3)
    dense, model = linear_weights(judge.load(source)), judge.load(output)
    seen = inputs_of(model, read_rows(calibration))
    for name, weight in linear_weights(model).items():
        assert torch.equal(weight, dense[name] * (weight != 0)), name
        if ".experts.3." in name:
            assert weight.all(), name
        else:
            scores = wanda_scores(dense[name], seen[name])
            assert_lowest_scores_went(weight == 0, scores, {"sparsity": 0.5, "scope": "row"})


def test_a_block_is_replayed_from_its_fused_experts(program, build, source, calibration):
    job = Job(program, build, source, WANDA, calibration)
    job.kill_at_shard(3)
    job.finish(job.unbroken(), ranks=2)
    assert report_of(job.output)["resumed"]["replayed_blocks"] == 1


def test_every_step_gives_the_same_bytes_on_three_ranks(program, source, calibration):
    flags = ["--set", "quantize.group_size=32", "--engine", "any"]
    assert_same_checkpoint(
        *(program.compress(source, EVERY_REFINEMENT, calibration, flags, ranks=n) for n in (1, 3))
    )
