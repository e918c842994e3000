"""The output head and the embedding are quantized if a job names them."""

import pytest
import torch

import judge
import tables
import textbook
from families import slow_but
from family_configs import FAMILIES
from interruptions import Job
from program import assert_same_checkpoint, modules_of, succeeded
from tiny_models import decoder_config, read_json, read_rows, read_tensors, write_model

BOTH = {"include": ["lm_head", "embed_tokens"], "engine": "any"}
RTN = BOTH | {"quantize": {"scheme": "W4A16", "group_size": 32}}
GPTQ = BOTH | {"quantize": RTN["quantize"] | {"method": "gptq"}}
BEST = BOTH | {
    "calibration": {"held_out": 0.25},
    "correct": {},
    "quantize": GPTQ["quantize"] | {"scales": "hessian", "negative_scales": True, "passes": 1},
}
HEAD, EMBEDDING = "lm_head", "model.embed_tokens"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    config = decoder_config(tie_word_embeddings=True)
    return write_model(tmp_path_factory.mktemp("tied") / "model", config)


def packed_ends(output):
    return {name for name in (HEAD, EMBEDDING) if f"{name}.weight_packed" in read_tensors(output)}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, set()),
        ({"ignore": []}, set()),
        ({"overrides": [{"match": "re:(?!.*down_proj)", "quantize": {"scheme": "W8A16"}}]}, set()),
        ({"include": ["lm_head"]}, {HEAD}),
        ({"include": [EMBEDDING]}, {EMBEDDING}),
        ({"overrides": [{"match": "lm_head", "quantize": {"scheme": "W8A16"}}]}, {HEAD}),
        ({"overrides": [{"match": "embed_tokens", "quantize": {"scheme": "W8A16"}}]}, {EMBEDDING}),
    ],
)
def test_they_are_quantized_only_by_name(program, tied, keys, expected):
    output = program.compress(tied, {"quantize": RTN["quantize"], "engine": "any"} | keys)
    assert packed_ends(output) == expected
    assert read_json(output / "config.json")["tie_word_embeddings"] == (not expected)
    model, table = tables.load(output), read_tensors(tied)[f"{EMBEDDING}.weight"]
    for name in (HEAD, EMBEDDING):
        error = (model.get_submodule(name).weight - table).norm() / table.norm()
        assert 0 < error < 0.12 if name in expected else error == 0


def test_rounding_is_the_textbooks(program, llama):
    model, source = tables.load(program.compress(llama, RTN)), read_tensors(llama)
    for name in (HEAD, EMBEDDING):
        weights = {name: source[f"{name}.weight"]}
        expected = textbook.minmax_grid(weights, name, "W4A16", 32).nearest(weights[name])
        torch.testing.assert_close(model.get_submodule(name).weight.data, expected.float())


def test_the_head_is_fitted_to_what_the_compressed_model_gives_it(program, llama, calibration):
    model = tables.load(program.compress(llama, GPTQ, calibration, ranks=2))
    seen = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    judge.logits(model, read_rows(calibration))
    weights = {HEAD: read_tensors(llama)["lm_head.weight"]}
    grid = textbook.minmax_grid(weights, HEAD, "W4A16", 32)
    chosen = model.lm_head.weight.data
    assert textbook.gptq_regret(weights[HEAD], torch.cat(seen).double(), grid, chosen).max() < 1e-3


@pytest.mark.parametrize("name", slow_but(FAMILIES, ("qwen3_5", "gemma3_text", "granitemoe")))
def test_we_read_them_as_transformers_does(program, family, calibration, name):
    # transformers loads few mixtures' packed experts, which are beside the point here.
    overrides = [{"match": each, "quantize": GPTQ["quantize"]} for each in BOTH["include"]]
    job = {"overrides": overrides, "engine": "any"}
    output = program.compress(family(name), job, calibration)
    assert sum(key.endswith("weight_packed") for key in read_tensors(output)) == 2
    decoded = program.fresh_path("decoded")
    succeeded(program.run("convert", output, decoded, "--to", "hf"))
    judge.assert_logits_match(program, output, calibration, 2, judge.load(decoded))
    rows = read_rows(calibration)[:2]
    assert judge.scores(judge.load(decoded), rows, judge.load(family(name)))["kl"] < 0.2


def test_such_a_checkpoint_is_a_source(program, tied, calibration):
    source = program.compress(tied, RTN)
    judge.assert_logits_match(program, source, calibration, model=tables.load(source))
    succeeded(program.run("verify", source))
    again = program.compress(source, {"quantize": {"scheme": "FP8_DYNAMIC"}})
    for name in (HEAD, EMBEDDING):
        expected = tables.load(source).get_submodule(name).weight
        assert torch.equal(read_tensors(again)[f"{name}.weight"], expected)


def test_the_same_bytes_on_any_ranks_and_after_a_kill(program, build, tied, calibration):
    job = Job(program, build, tied, BEST, calibration)
    expected = job.unbroken()
    assert {HEAD, EMBEDDING} <= modules_of(expected).keys()
    assert_same_checkpoint(expected, program.compress(tied, BEST, calibration, ranks=3))
    job.kill_at_shard(len(list(expected.glob("*.safetensors"))))
    job.finish(expected, "--groups", 2, ranks=2)


@pytest.mark.parametrize(
    "keys",
    [
        {"calibration": {"inputs": "block"}},
        {"calibration": {"inputs": "dense"}, "keep": ["hessians"]},
        {"smooth": {}, "kv_cache": {}},
        {"prune": {"method": "sparsegpt", "owl": {}}, "keep": ["masks"]},
        {"rotate": {}, "correct": {}, "format": "hf"},
        {"prune_experts": {}, "correct": {}},
    ],
    ids=lambda keys: " ".join(keys),
)
def test_they_go_with_every_stage(program, family, calibration, keys):
    source = family("glm4_moe+mtp")
    job = GPTQ | keys | {"include": [*BOTH["include"], "re:model.layers.2.self_attn"]}
    output = program.compress(source, job, calibration)
    assert_same_checkpoint(output, program.compress(source, job, calibration, ranks=2))
    head = modules_of(output)[HEAD]
    assert 0 < head["output_error"] < 0.1 and head["sparsity"] < 0.25


def test_dense_inputs_start_from_the_dense_embedding(program, llama, calibration):
    dense = {"calibration": {"inputs": "dense"}, "keep": ["hessians"]}
    kept = program.compress(llama, GPTQ | dense, calibration) / "shardpress" / "statistics.h5"
    plain = {"quantize": GPTQ["quantize"], "calibration": dense["calibration"]}
    reused = plain | {"calibration": dense["calibration"] | {"statistics": str(kept)}}
    assert_same_checkpoint(
        program.compress(llama, reused), program.compress(llama, plain, calibration)
    )


def test_on_gpus(program, emulated, tied, calibration):
    ours = emulated.compress(tied, BEST, calibration)
    assert_same_checkpoint(ours, emulated.compress(tied, BEST, calibration, ranks=2))
    expected = modules_of(program.compress(tied, BEST, calibration))[HEAD]["output_error"]
    assert modules_of(ours)[HEAD]["output_error"] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"ignore": ["lm_head"]}, "'ignore' names it"),
        ({"quantize": {"scheme": "FP8_DYNAMIC"}}, "an embedding cannot be stored in FP8_DYNAMIC"),
        ({"quantize": {"scheme": "FP8_BLOCK"}, "format": "fp8"}, "has no quantized"),
    ],
)
def test_refusals(program, llama, keys, words):
    assert words in program.refusal(llama, RTN | keys)
