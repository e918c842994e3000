"""Layers that predict a further token are calibrated if a job includes them.

The formulas are those of DeepSeek-V3's report and of vLLM's draft models.
"""

import re

import h5py
import numpy as np
import pytest
import torch

import judge
from families import slow_but
from interruptions import Job
from prediction_layers import HIDDEN, LAYERS
from program import assert_same_checkpoint, modules_of
from tiny_models import read_rows, read_tensors, same_bytes
from tools import assert_same_tensors

GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32}, "engine": "any"}


MODELS = [name for name in LAYERS if name not in ("qwen3_5", "qwen3_5_moe")]


def including(layer):
    linear = r"([qkvo]|q_[ab]|index_q?k?|gate|up|down|eh|e|h)_proj"
    linear += "|kv_a_proj_with_mqa|w[123]|wq_a|wkv|wo_[ab]"
    return GPTQ | {"include": [rf"re:{re.escape(layer.prefix)}(.*\.)?({linear})$"]}


def split(folder, layer):
    """The tensors of the copy, and the others."""
    tensors = read_tensors(folder)
    return {key: tensors.pop(key) for key in list(tensors) if key.startswith(layer.prefix)}, tensors


@torch.no_grad()
def seen_by_last_layer(model, tensors, layer, row):
    """Runs the model, and then runs it again with the prediction layer's input in its block."""
    decoder = model.get_decoder()
    block, ids, seen = decoder.layers[layer.block], torch.tensor([row]), []
    with decoder.layers[-1].register_forward_hook(lambda _, __, output: seen.append(output)):
        hidden = decoder(ids, use_cache=False).last_hidden_state
    if layer.streams or not layer.follows_final_norm:
        hidden = seen[0][0] if isinstance(seen[0], tuple) else seen[0]

    epsilon = getattr(decoder.config, "rms_norm_eps", 1e-5)

    def normalized(values, number, size):
        gain = tensors[layer.weight(number)] + layer.gain_offset
        return torch.rms_norm(values.reshape(1, len(row), -1, size), [size], gain, epsilon)

    embedded = normalized(model.get_input_embeddings()(torch.tensor(row[1:] + row[-1:])), 0, HIDDEN)
    states = normalized(hidden, 1, layer.normed).view(1, len(row), -1, HIDDEN)
    if layer.streams:
        start = embedded @ tensors[layer.weight(2)].T + states @ tensors[layer.weight(3)].T
    else:
        start = torch.cat([embedded, states], -1) @ tensors[layer.weight(2)].T
    last = block.get_submodule(layer.last.replace("attn.wo_b", "self_attn.o_b_proj"))
    with (
        block.register_forward_pre_hook(lambda _, args: (start.view(args[0].shape), *args[1:])),
        last.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])),
    ):
        decoder(ids, use_cache=False)
    return seen[-1]


# transformers has no block of glm5_next with one stream.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "glm5_next"])
def test_it_sees_what_it_is_served(program, family, calibration, name):
    layer = LAYERS[name]
    source = family(f"{name}+mtp")
    job = including(layer) | {"calibration": {"inputs": "dense"}}
    output = program.compress(source, job | {"keep": ["hessians"]}, calibration, ranks=2)

    model, tensors = judge.load(family(name)), read_tensors(source)
    rows = read_rows(calibration)
    seen = torch.cat([seen_by_last_layer(model, tensors, layer, row) for row in rows]).double()
    hessian = (seen.T @ seen).numpy()
    statistics = output / "shardpress" / "statistics.h5"
    with h5py.File(statistics) as file:
        ours = file["inputs"][layer.prefix + layer.last]["hessian"][:]
    np.testing.assert_allclose(ours, hessian, atol=1e-4 * hessian.max())

    job["calibration"]["statistics"] = str(statistics)
    assert_same_checkpoint(output, program.compress(source, job))


@pytest.mark.parametrize("name", slow_but(MODELS, ["qwen3_next", "deepseek_v4+released+window"]))
def test_it_is_solved_and_changes_no_other_layer(program, build, family, calibration, name):
    layer = LAYERS[name]
    source = family(f"{name}+mtp")
    job = Job(program, build, source, including(layer) | {"correct": {}}, calibration)
    output = job.unbroken()
    solved, others = split(output, layer)
    carried, expected = split(program.compress(source, GPTQ | {"correct": {}}, calibration), layer)
    assert_same_tensors(others, expected)
    assert_same_tensors(carried, split(source, layer)[0])

    nearest = program.compress(source, including(layer), flags=["--set", "quantize.method=rtn"])
    rounded, _ = split(nearest, layer)
    codes = [key for key in solved if key.endswith("_packed")]
    assert len(codes) >= 4 and not any(same_bytes(solved[key], rounded[key]) for key in codes)
    assert not any(module["fallback"] for module in modules_of(output).values())

    job.kill_at_shard(3)
    job.finish(output, ranks=3)
