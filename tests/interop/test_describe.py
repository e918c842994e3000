"""`describe` lists, from a config alone, the tensors that transformers saves."""

import json

import pytest

from families import write_family
from program import succeeded, the_error
from tiny_models import read_tensors, write_json

# Saved with their experts as releases have them, and with no tower.
SAVED = [
    "qwen3_5_text",
    "qwen3_next",
    "gemma4_text",
    "gemma4_text+shared",
    "glm_moe_dsa+shared",
    "nemotron_h+latent",
    "deepseek_v4+released",
    "gpt_oss",
    "granitemoehybrid",
    "minimax_m2",
]


def described(program, config):
    found = json.loads(succeeded(program.run("describe", config)).stdout)
    return {tensor["name"]: tensor["shape"] for tensor in found["tensors"]}


def saved(folder):
    return {name: list(tensor.shape) for name, tensor in read_tensors(folder).items()}


@pytest.mark.parametrize("name", SAVED)
def test_it_lists_what_transformers_saves(program, tmp_path, name):
    model = write_family(tmp_path / "model", name)
    assert described(program, model) == saved(model)


def test_a_wrappers_language_model_has_its_names(program, tmp_path):
    model = write_family(tmp_path / "model", "qwen3_5_moe")
    language = {name: shape for name, shape in saved(model).items() if ".visual." not in name}
    assert described(program, model / "config.json") == language


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "bert"}, "'model_type' is 'bert'"),
        ({"model_type": "llama"}, "'hidden_size'"),
        ([], "config.json"),
    ],
)
def test_a_config_without_a_description_is_refused(program, tmp_path, config, said):
    assert said in the_error(program.run("describe", write_json(tmp_path / "config.json", config)))
