"""`plan` on families whose blocks are not all one kind of attention."""

import pytest
import torch

import judge
from budgets import ONE_THREAD, plan
from families import write_family
from generator.checkpoint import write_model
from generator.shapes import SHAPES
from generator.tokens import write_token_ids
from program import report_of
from tiny_models import read_tensors, write_json
from tools import inspect

SIX = (
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gemma4_text",
    "glm_moe_dsa",
    "nemotron_h",
    "deepseek_v4",
)
GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq", "group_size": 32}, "engine": "any"}
CHANNELS = {"quantize": {"scheme": "FP8_DYNAMIC"}, "engine": "any"}


@pytest.fixture(scope="module")
def stated(tmp_path_factory):
    rates = write_json(tmp_path_factory.mktemp("plans") / "rates.json", {"product_flops": 1e11})
    return ["--rates", rates, *ONE_THREAD]


@pytest.mark.parametrize("family", SIX)
def test_the_plan_comes_true(program, stated, tmp_path, family):
    model, ids = tmp_path / "model", tmp_path / "ids.jsonl"
    write_model(model, SHAPES[f"tiny-{family}"])
    write_token_ids(ids, vocabulary=256, samples=32, length=512)
    foretold = plan(program, model, GPTQ, ids, [*stated, "--ranks", 2])

    output = program.compress(model, GPTQ, ids, ONE_THREAD, ranks=2)

    assert foretold["output_bytes"] == sum(t.nbytes for t in read_tensors(output).values())
    peak = max(rank["peak_memory_bytes"] for rank in report_of(output)["ranks"])
    print(f"planned {foretold['peak_memory_bytes']}, took {peak}")
    assert peak <= foretold["peak_memory_bytes"] <= 1.5 * peak


def held_values(holder):
    if isinstance(holder, torch.Tensor):
        return holder.numel() if holder.is_floating_point() else 0
    if isinstance(holder, dict):
        return sum(map(held_values, holder.values()))
    return sum(map(held_values, holder)) if isinstance(holder, list | tuple) else 0


@torch.no_grad()
def cache_layers(model, length):
    cache = model(torch.arange(length)[None] % 200 + 3, use_cache=True).past_key_values
    return [vars(layer) for layer in cache.layers]


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "qwen3_5_text",
        "gemma4_text+moe",
        "gemma4_text+shared",
        "glm_moe_dsa+shared",
        "nemotron_h",
        "deepseek_v4",
    ],
)
def test_the_cache_grows_as_that_of_transformers(program, stated, tmp_path, name):
    source = write_family(tmp_path / "model", name)
    foretold = plan(program, source, CHANNELS, flags=stated)["serving_cache"]
    model = judge.load(source)
    short, long = (held_values(cache_layers(model, length)) for length in (64, 128))
    assert foretold["token_bytes"] == 2 * (long - short) / 64


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # 6 states of 24 x 48 floats; two earlier inputs of 2 * 48 + 288 convolved features.
        ("qwen3_5_text", 4 * 6 * 24 * 48 + 2 * 2 * 384),
        ("nemotron_h", 4 * 8 * 32 * 16 + 2 * 3 * (256 + 2 * 16)),
        # Of two sliding blocks one has keys and values of its own: 16 tokens of 2 heads of 32.
        ("gemma4_text+shared", 2 * 16 * 2 * 2 * 32),
        ("deepseek_v4", 2 * 2 * 16 * 64),
    ],
)
def test_what_a_sequence_holds_whatever_its_length(program, stated, tmp_path, name, expected):
    source = write_family(tmp_path / "model", name)
    assert (
        plan(program, source, CHANNELS, flags=stated)["serving_cache"]["sequence_bytes"] == expected
    )


@pytest.mark.parametrize(
    ("family", "settings", "degrees"),
    [
        ("qwen3_5_text", {}, [1, 2]),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, [1, 2, 4]),
        ("nemotron_h", {}, [1, 2]),
        ("nemotron_h", {"n_groups": 1}, [1, 2, 4]),
        ("deepseek_v4", {}, [1, 2]),
        ("deepseek_v4", {"o_groups": 4}, [1, 2, 4]),
        # Two devices can neither share nor copy the full blocks' three heads of keys.
        ("gemma4_text", {"num_attention_heads": 6, "num_global_key_value_heads": 3}, [1]),
        ("gemma4_text", {"num_attention_heads": 6}, [1, 2]),
    ],
    ids=str,
)
def test_serving_degrees_split_every_block(program, stated, tmp_path, family, settings, degrees):
    """Attention's heads alone would allow 4 devices, or 2 in Gemma."""
    write_model(tmp_path / "model", SHAPES[f"tiny-{family}"] | settings)
    assert plan(program, tmp_path / "model", CHANNELS, flags=stated)["serving_degrees"] == degrees
    assert inspect(program, tmp_path / "model")["serving_degrees"] == degrees
