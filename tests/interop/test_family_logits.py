"""Every family's forward pass gives transformers' logits, on both back ends."""

import math

import pytest
import torch

import judge
from families import write_family
from family_configs import CONFIGS
from tiny_models import random_rows, read_rows, write_rows

# Between them these have every op.
ON_GPU = [
    "qwen3_next+other",
    "qwen4_exp",
    "gemma2",
    "gemma4_text+shared",
    "gpt_oss",
    "llama4_text+other",
    "glm_moe_dsa+shared",
    "glm5_next",
    "deepseek_v4",
    "minimax_m3_vl",
    "nemotron_h+latent",
    "olmo3",
    "step3p7",
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The longest row outruns every window, chunk and budget, and the shortest reaches none."""
    return write_rows(tmp_path_factory.mktemp("rows") / "ids.jsonl", random_rows([77, 290, 3, 130]))


@pytest.mark.parametrize("name", CONFIGS)
def test_logits(program, family, data, name):
    judge.assert_logits_match(program, family(name), data, ranks=3)


@pytest.mark.parametrize("limits", [(0.0, math.inf), (0.2, 0.9)])
def test_nemotron_bounds_its_time_step_as_its_makers_do(program, data, tmp_path, limits):
    source = write_family(
        tmp_path / "model", "nemotron_h", time_step_min=0.3, time_step_limit=limits
    )
    model = judge.load(source)
    model.get_decoder().layers[0].mixer.time_step_limit = limits
    expected = judge.logits(model, read_rows(data))
    assert judge.token_errors(program.logits(source, data), expected).max() < judge.LOGIT_TOLERANCE


@pytest.mark.parametrize("name", ["glm_moe_dsa", "glm4_moe_lite"])
def test_the_latents_of_glm_have_the_epsilon_of_the_engines(program, data, tmp_path, name):
    source = write_family(tmp_path / "model", name, rms_norm_eps=0.1)
    model = judge.load(source)
    for layer in model.get_decoder().layers:
        for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
            norm.variance_epsilon = 0.1
    expected = judge.logits(model, read_rows(data))
    assert judge.token_errors(program.logits(source, data), expected).max() < judge.LOGIT_TOLERANCE


@pytest.mark.parametrize("name", ON_GPU)
def test_emulated_logits(emulated, family, tmp_path, name):
    data = write_rows(tmp_path / "ids.jsonl", random_rows([70, 3, 110]))
    judge.assert_logits_match(emulated, family(name), data, ranks=2)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("glm_moe_dsa", {"index_topk": 25}),
        ("deepseek_v4", {"index_topk": 25}),
        ("deepseek_v4", {"hc_sinkhorn_iters": 2}),
        ("gpt_oss", {"swiglu_limit": 1.6}),
        ("gemma2", {"attn_logit_softcapping": 1.1}),
        ("llama4_text+other", {"attention_chunk_size": 49}),
        ("granitemoehybrid+other", {"time_step_limit": [0.25, 0.9]}),
    ],
    ids=str,
)
def test_the_models_are_sensitive_to_their_settings(family, data, tmp_path, name, change):
    """Guards the tests above: a slightly wrong setting would exceed the tolerance."""
    models = (family(name), write_family(tmp_path / "model", name, **change))
    left, right = (judge.logits(judge.load(each), read_rows(data)) for each in models)
    assert judge.token_errors(torch.cat(left), right).max() > 10 * judge.LOGIT_TOLERANCE
