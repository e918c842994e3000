"""Every family's forward pass gives transformers' logits, on both back ends."""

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
        ("nemotron_h+latent", {"time_step_min": 0.25}),
    ],
    ids=str,
)
def test_the_models_are_sensitive_to_their_settings(family, data, tmp_path, name, change):
    """Guards the tests above: a slightly wrong setting would exceed the tolerance."""
    models = (family(name), write_family(tmp_path / "model", name, **change))
    left, right = (judge.logits(judge.load(each), read_rows(data)) for each in models)
    assert judge.token_errors(torch.cat(left), right).max() > 10 * judge.LOGIT_TOLERANCE
