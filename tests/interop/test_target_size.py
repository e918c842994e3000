"""A job with a size finds the layers that need its bits, and fills that size."""

import re

import pytest
import torch

import judge
import mixtures
import tables
from budgets import ONE_THREAD, plan, remedy_bytes
from families import slow_but
from family_configs import FAMILIES
from interruptions import Job
from program import assert_same_checkpoint, report_of, succeeded
from tiny_models import (
    decoder_config,
    random_rows,
    random_tensors,
    read_json,
    read_tensors,
    write_checkpoint,
    write_model,
    write_rows,
)

CONFIG = decoder_config(hidden_size=128, intermediate_size=256, num_hidden_layers=4)
# A block has 147,456 weights, and each table 27,008.
BODY_WEIGHTS = 4 * (2 * 128 * 128 + 2 * 64 * 128 + 3 * 128 * 256)
GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq"}, "engine": "any"}
ENDS = ["lm_head", "embed_tokens"]
UNSEEN = random_rows([128] * 8, seed=9)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """The last two blocks add little to the residual stream, so their errors matter little."""
    tensors = random_tensors(CONFIG, torch.bfloat16)
    for name, tensor in tensors.items():
        if re.search(r"\.[23]\..*(o|down)_proj", name):
            tensor.mul_(0.1)
    return write_checkpoint(tmp_path_factory.mktemp("uneven") / "model", CONFIG, tensors)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "ids.jsonl", random_rows([128] * 24))


def sized(size, **keys):
    return GPTQ | {"target_size": size} | keys


@pytest.fixture(scope="module")
def surveyed(program, uneven, data):
    return program.compress(uneven, sized("420KB", keep=["statistics"]), data)


def file_bytes(output):
    return sum(file.stat().st_size for file in output.glob("*.safetensors"))


def bits_of(output):
    return {each["name"]: each["bits"] for each in report_of(output)["target_size"]["sets"]}


def divergence(output, source):
    return judge.scores(tables.load(output), UNSEEN, judge.load(source))["kl"]


@pytest.mark.parametrize(("size", "target"), [("300KB", 300e3), ("0.5 MB", 5e5), (700_000, 7e5)])
def test_it_lands_just_below_its_target(program, uneven, data, size, target):
    output = program.compress(uneven, sized(size), data)
    assert 0.98 * target <= file_bytes(output) <= target
    assert report_of(output)["target_size"]["bytes"] == file_bytes(output)


def test_it_beats_one_scheme_of_the_same_size(program, uneven, data):
    plain = program.compress(uneven, GPTQ, data)
    output = program.compress(uneven, sized(file_bytes(plain), ignore=ENDS), data)
    bits = bits_of(output)
    assert not bits.keys() & {"lm_head", "model.embed_tokens"}
    for layer in ("mlp.down_proj", "self_attn.o_proj"):
        assert bits[f"model.layers.0.{layer}"] > bits[f"model.layers.3.{layer}"] + 1
    assert divergence(output, uneven) < 0.5 * divergence(plain, uneven)


def test_the_estimate_is_near_the_real_kl(uneven, surveyed):
    estimate = report_of(surveyed)["target_size"]["estimated_kl"]
    assert 0.5 < estimate / divergence(surveyed, uneven) < 2


@pytest.mark.parametrize("size", [4.5, "4.5 bits", "4.5bpw"])
def test_bits_count_codes_and_scales(program, uneven, data, size):
    output = program.compress(uneven, sized(size, ignore=ENDS), data)
    stored = sum(each.nbytes for name, each in read_tensors(output).items() if "_proj." in name)
    assert 0.98 * 4.5 <= 8 * stored / BODY_WEIGHTS <= 4.5


@pytest.mark.parametrize("is_tied", [False, True])
def test_bits_leave_out_an_embedding_that_must_stay_dense(program, data, tmp_path, is_tied):
    config = CONFIG | {"vocab_size": 1024, "tie_word_embeddings": is_tied}
    source = write_model(tmp_path / "model", config, torch.bfloat16)
    tensors = read_tensors(program.compress(source, sized(4.5, engine="auto"), data))
    stored = sum(each.nbytes for name, each in tensors.items() if re.search("_proj|head", name))
    assert 0.98 * 4.5 <= 8 * stored / (BODY_WEIGHTS + (0 if is_tied else 1024 * 128)) <= 4.5


def test_settings_change_the_method_that_a_size_brings(program, uneven, data):
    flags = ["--set", "quantize.passes=0", "--set", "correct=null"]
    output = program.compress(uneven, {"target_size": 5}, data, flags)
    saved = read_json(output / "shardpress" / "job.json")
    method = saved["overrides"][0]["quantize"]
    assert (method["method"], method["scales"], method["passes"]) == ("gptq", "hessian", 0)
    assert "correct" not in saved


def test_it_replaces_the_schemes_of_a_recipe_for_mixtures(program, family, calibration):
    output = program.compress(
        family("qwen3_moe"), "experts-nvfp4", calibration, ["--set", "target_size=3.5"]
    )
    assert bits_of(output)["model.layers.1.mlp.experts"] < 4.5
    saved = read_json(output / "shardpress" / "job.json")
    assert {each["quantize"]["method"] for each in saved["overrides"]} == {"gptq"}
    assert any("has replaced NVFP4" in note for note in report_of(output)["notes"])


def test_the_job_that_it_saves_gives_the_same_bytes(program, uneven, data, surveyed):
    saved = surveyed / "shardpress" / "job.json"
    assert "target_size" not in read_json(saved) and len(read_json(saved)["overrides"]) > 2
    assert_same_checkpoint(surveyed, program.compress(uneven, saved, data))


def test_kept_statistics_give_another_size(program, uneven, data, surveyed, tmp_path):
    kept = {"statistics": str(surveyed / "shardpress" / "statistics.h5")}
    job = sized("350KB", calibration=kept)
    result = succeeded(program.try_compress(uneven, tmp_path / "output", job, data))
    assert "surveyed block" not in result.stderr
    # The two surveys hold the model at different sizes, so near ties may fall otherwise.
    fresh = program.compress(uneven, sized("350KB"), data)
    assert 0.98 * 350e3 <= file_bytes(tmp_path / "output") <= 350e3
    assert divergence(tmp_path / "output", uneven) < 1.25 * divergence(fresh, uneven)
    tensors = read_tensors(uneven)
    tensors["lm_head.weight"] *= 2
    other = write_checkpoint(tmp_path / "other", CONFIG, tensors)
    assert "another model" in program.refusal(other, job, data)


def test_the_page_draws_kl_against_size(surveyed):
    curve = report_of(surveyed)["target_size"]["curve"]
    sizes, divergences = ([point[key] for point in curve] for key in ("bytes", "kl"))
    assert len(curve) > 10
    assert sizes == sorted(sizes) and divergences == sorted(divergences, reverse=True)
    assert "<polyline" in (surveyed / "shardpress" / "report.html").read_text()


def test_a_size_that_cannot_be_met_is_refused_with_the_least(program, uneven, data):
    message = program.refusal(uneven, sized("50KB"), data)
    least = int(re.search(r"target_size=(\d+)", message)[1])
    assert file_bytes(program.compress(uneven, sized(least), data)) <= least
    assert "cannot be met" in program.refusal(uneven, sized(least - 200), data)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"target_size": "1GB"}, "with no layer quantized"),
        ({"target_size": "40 bits"}, "not a size"),
        ({"target_size": "small"}, "target_size"),
        ({"target_size": 40}, "'target_size' of 40 B"),
        ({"engine": "trtllm", "format": "compressed-tensors"}, "builds on W4A16"),
        ({"engine": "trtllm"}, "choose another engine"),
        (
            {"quantize": None, "overrides": [{"match": "re:.*proj", "quantize": {}}]},
            "overrides=null",
        ),
        ({"format": "hf"}, "cannot hold"),
    ],
)
def test_refusals(program, uneven, data, keys, words):
    assert words in program.refusal(uneven, sized("400KB") | keys, data)


def test_it_is_a_job_by_itself_and_loads_by_default(program, uneven, data):
    output = program.compress(uneven, {"target_size": "400KB"}, data)
    assert 0.98 * 400e3 <= file_bytes(output) <= 400e3
    assert "correct" in read_json(output / "shardpress" / "job.json")
    assert [report_of(output)["engines"][each] for each in ("transformers", "vllm")] == [
        "loads"
    ] * 2
    assert {"lm_head.weight_packed", "model.embed_tokens.weight"} <= read_tensors(output).keys()
    assert divergence(output, uneven) < 0.1


def test_the_embedding_is_quantized_for_an_engine_that_loads_it(program, uneven, data):
    output = program.compress(uneven, sized("400KB", engine="vllm"), data)
    assert "model.embed_tokens.weight_packed" in read_tensors(output)
    assert report_of(output)["engines"]["vllm"] == "loads"


def test_a_tied_table_stays_one_where_that_is_smaller(program, data, tmp_path):
    source = write_model(tmp_path / "model", CONFIG | {"tie_word_embeddings": True}, torch.bfloat16)
    for size, is_tied in ((300_000, False), (900_000, True)):
        output = program.compress(source, sized(size), data)
        assert 0.98 * size <= file_bytes(output) <= size
        assert read_json(output / "config.json")["tie_word_embeddings"] == is_tied
        assert tables.load(output)


@pytest.mark.parametrize("name", slow_but(FAMILIES, ("qwen3_moe", "nemotron_h")))
def test_the_same_bytes_on_any_ranks(program, family, calibration, name):
    job = sized(5)
    alone = program.compress(family(name), job, calibration)
    for flags, ranks in (([], 3), (["--groups", 2], 2)):
        other = program.compress(family(name), job, calibration, flags, ranks=ranks)
        assert_same_checkpoint(alone, other)
        assert report_of(other)["target_size"] == report_of(alone)["target_size"]


def test_a_resumed_job_keeps_its_survey(program, build, uneven, data):
    job = Job(program, build, uneven, sized("420KB", rotate={}), data)
    job.kill_at_shard(4)
    assert "surveyed block" not in job.finish(job.unbroken(), ranks=2).stderr


def test_the_least_budget_holds(program, uneven, data, surveyed):
    job = sized("420KB")
    budget = remedy_bytes(program.refusal(uneven, job, data, [*ONE_THREAD, "--memory", "20MB"]))
    tight = program.compress(uneven, job, data, [*ONE_THREAD, "--memory", budget])
    assert report_of(tight)["ranks"][0]["peak_memory_bytes"] <= budget
    assert_same_checkpoint(tight, surveyed)


def test_the_budget_has_room_for_a_head_that_the_survey_may_quantize(program, data, tmp_path):
    config = CONFIG | {"vocab_size": 20_000, "num_hidden_layers": 1}
    source = write_model(tmp_path / "model", config, torch.bfloat16)
    # Two dense tables fit in the first size alone.
    either, quantized = (
        remedy_bytes(program.refusal(source, {"target_size": size}, data, ["--memory", "20MB"]))
        for size in ("10.5MB", "10MB")
    )
    assert either >= 0.99 * quantized


@pytest.mark.slow
def test_the_budget_counts_the_headers_of_every_view(program, calibration, tmp_path):
    sizes = {"num_experts": 256, "moe_intermediate_size": 32, "num_hidden_layers": 16}
    deep = tmp_path.joinpath(*["a-folder-of-a-shared-project"] * 8, "model")
    source = mixtures.write_released(deep, mixtures.QWEN3_MOE | sizes)
    job, flags = sized(5, rotate={}, prune_experts={}, quantize={}), [*ONE_THREAD, "--memory"]
    budget = remedy_bytes(program.refusal(source, job, calibration, [*flags, "20MB"]))
    output = program.compress(source, job, calibration, [*flags, budget])
    assert report_of(output)["ranks"][0]["peak_memory_bytes"] <= budget


@pytest.mark.slow
def test_on_gpus(emulated, uneven, data, surveyed):
    ours = emulated.compress(uneven, sized("420KB"), data)
    assert_same_checkpoint(ours, emulated.compress(uneven, sized("420KB"), data, ranks=2))
    assert divergence(ours, uneven) < 1.2 * divergence(surveyed, uneven)


def test_plan_shows_the_survey_and_the_size(program, uneven, data):
    planned = plan(program, uneven, sized("420KB"), data)
    assert planned["phases"]["survey"] > 0
    assert 0.9 * 420e3 < planned["output_bytes"] == planned["serving_card_bytes"] <= 420e3
    # Keys and values, for 2 heads of 32 features in 4 blocks, in bfloat16.
    assert planned["serving_cache"]["token_bytes"] == 2 * 2 * 32 * 4 * 2


def test_the_summary_gives_the_bytes_on_each_card(program, uneven, tmp_path):
    job = {"quantize": {"scheme": "FP8_DYNAMIC"}, "format": "hf", "serve_tp": 2}
    # Each card has half of every matrix, and all 9 norms.
    expected = 2 * ((BODY_WEIGHTS + 2 * 211 * 128) // 2 + 9 * 128)
    assert plan(program, uneven, job)["serving_card_bytes"] == expected
    summary = succeeded(program.try_compress(uneven, tmp_path / "output", job)).stdout
    assert f"{expected / 1e3:.1f} kB of weights on each of 2 cards" in summary
    assert "KV cache of 1.0 kB a token" in summary
