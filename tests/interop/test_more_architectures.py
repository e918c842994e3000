"""Mixtures of experts, ERNIE and GLM give transformers' logits, and their outputs load there."""

import pytest
import torch

import chatglm
import judge
import mixtures
from mixtures import DEEPSEEK, ERNIE, ERNIE_MOE, GLM, GLM4, GPTQ, MIXTRAL, MIXTURES, QWEN3_MOE
from program import report_of
from test_forward import YARN, without
from tiny_models import random_rows, read_rows, write_checkpoint, write_rows

DEEPSEEK_YARN = without(YARN, "rope_type") | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7}
FAMILIES = MIXTURES | {"ernie4_5": ERNIE, "glm": GLM, "glm4": GLM4}
CONFIGS = FAMILIES | {
    "mixtral-window": MIXTRAL | {"sliding_window": 24, "num_experts_per_tok": 3},
    "qwen3_moe-unnormalized": QWEN3_MOE | {"norm_topk_prob": False},
    "qwen3_moe-some-dense": without(QWEN3_MOE, "num_experts")
    | {"num_local_experts": 3, "num_hidden_layers": 4}
    | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "ernie4_5-bias": ERNIE | {"use_bias": True, "tie_word_embeddings": True},
    "ernie4_5_moe-unshared": ERNIE_MOE | {"moe_num_shared_experts": 0, "moe_layer_start_index": 0},
    "deepseek_v3-full-queries": DEEPSEEK | {"q_lora_rank": None, "v_head_dim": 40},
    "deepseek_v3-halves": DEEPSEEK | {"rope_interleave": False},
    "deepseek_v3-yarn": DEEPSEEK | {"rope_scaling": DEEPSEEK_YARN},
    "deepseek_v3-one-group": DEEPSEEK
    | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}
    | {"first_k_dense_replace": 0, "n_shared_experts": 1},
}
JOBS = {"W4A16": GPTQ, "FP8_DYNAMIC": {"quantize": {"scheme": "FP8_DYNAMIC"}}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The long row outruns the window and the original context."""
    return write_rows(tmp_path_factory.mktemp("rows") / "ids.jsonl", random_rows([37, 200, 2, 65]))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {
        name: mixtures.write_released(folder / name, config, shards=2)
        for name, config in CONFIGS.items()
    }


def assert_logits(found, model, data):
    error = judge.token_errors(found, judge.logits(model, read_rows(data))).max().item()
    print(f"logit error {error:.2e}")
    assert error < judge.LOGIT_TOLERANCE


def assert_same_weights(ours, theirs):
    assert theirs
    for name, weight in theirs.items():
        assert torch.equal(ours[name], weight), name


@pytest.mark.parametrize("name", CONFIGS)
def test_logits(program, sources, data, name):
    judge.assert_logits_match(program, sources[name], data)


@pytest.mark.parametrize("name", MIXTURES)
def test_fused_experts_on_three_ranks_give_the_same_logits(program, sources, data, tmp_path, name):
    fused = mixtures.write_fused(tmp_path / "model", CONFIGS[name])
    found = program.logits(fused, data, ranks=3)
    assert_logits(found, judge.load(fused), data)
    assert torch.equal(found, program.logits(sources[name], data))


@pytest.mark.parametrize("name", [*FAMILIES, "deepseek_v3-full-queries"])
def test_emulated_logits(emulated, sources, data, name):
    judge.assert_logits_match(emulated, sources[name], data, ranks=2 if name in MIXTURES else 1)


@pytest.mark.parametrize("scheme", JOBS)
@pytest.mark.parametrize("name", FAMILIES)
def test_outputs_load_with_the_programs_weights(program, sources, calibration, data, name, scheme):
    output = program.compress(sources[name], JOBS[scheme], calibration)

    loaded = mixtures.weights_of(output)
    assert_same_weights(program.weights(output), loaded)
    schemes = {module["name"]: module["scheme"] for module in report_of(output)["modules"]}
    assert schemes == dict.fromkeys(loaded, scheme)
    # transformers does not quantize the inputs of experts, so FP8's logits would differ.
    if scheme == "W4A16":
        judge.assert_logits_match(program, output, data)


@pytest.mark.parametrize(
    ("settings", "ranks"), [({}, 1), ({"rope_ratio": 50, "multi_query_group_num": 1}, 3)], ids=str
)
def test_chatglm_logits(program, data, tmp_path, settings, ranks):
    source = chatglm.write_chatglm(tmp_path / "model", **settings)
    assert_logits(program.logits(source, data, ranks), judge.load(chatglm.glm_twin(source)), data)


def test_emulated_chatglm_logits(emulated, data, tmp_path):
    source = chatglm.write_chatglm(tmp_path / "model", rope_ratio=50)
    assert_logits(emulated.logits(source, data), judge.load(chatglm.glm_twin(source)), data)


@pytest.mark.parametrize("scheme", JOBS)
def test_chatglm_outputs_load_as_glm(program, calibration, tmp_path, scheme):
    output = program.compress(chatglm.write_chatglm(tmp_path / "model"), JOBS[scheme], calibration)
    assert len(report_of(output)["modules"]) == 2 * 4
    loaded = mixtures.weights_of(chatglm.glm_twin(output))
    assert_same_weights(chatglm.as_glm(program.weights(output)), loaded)


def test_chatglm_with_rows_by_head_is_refused_for_calibration_only(program, calibration, tmp_path):
    settings = {"multi_query_attention": False, "multi_query_group_num": 4}
    source = chatglm.write_chatglm(tmp_path / "model", **settings)
    assert "multi_query_attention" in program.refusal(source, GPTQ, calibration)
    assert len(report_of(program.compress(source, "fp8"))["modules"]) == 2 * 4


def test_a_latent_cache_is_not_quantized(program, sources, calibration):
    job = GPTQ | {"kv_cache": {}}
    assert "kv_cache" in program.refusal(sources["deepseek_v3"], job, calibration)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"topk_group": 3}),
        ("deepseek_v3-yarn", {"rope_scaling": DEEPSEEK_YARN | {"mscale_all_dim": 1.0}}),
        ("deepseek_v3", "e_score_correction_bias"),
        ("ernie4_5_moe", "e_score_correction_bias"),
        ("glm", {"rope_theta": 50 * 10000.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_the_models_are_sensitive_to_their_settings(sources, data, tmp_path, name, change):
    """Guards the tests above: overlooking a setting or a tensor would exceed the tolerance."""
    config, tensors = CONFIGS[name], mixtures.released_tensors(CONFIGS[name])
    if isinstance(change, dict):
        config = config | change
    else:
        tensors |= {key: 0 * value for key, value in tensors.items() if key.endswith(change)}
    other = write_checkpoint(tmp_path / "model", config, tensors)
    left, right = (judge.logits(judge.load(m), read_rows(data)) for m in (sources[name], other))
    assert judge.token_errors(torch.cat(left), right).max() > 10 * judge.LOGIT_TOLERANCE
