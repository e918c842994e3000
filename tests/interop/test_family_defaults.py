"""What each family leaves dense, the recipes for mixtures, and the default choice of engine."""

import re

import pytest
import torch
from jsonschema import validate

import judge
from family_configs import FAMILIES
from loaders.program import CHECKOUT, Output
from program import assert_same_checkpoint, report_of, succeeded
from swept import judged, scheme, tiny
from tiny_models import read_json, read_rows, read_tensors

ANY = ["--engine", "any"]
RECIPES = {"experts-w4a16": "w4a16-best", "experts-nvfp4": "nvfp4-best"}
WITHOUT_EXPERTS = """llama qwen3 qwen3_5 qwen3_5_text qwen3_vl qwen2_5_vl gemma2 gemma3 gemma3_text
    gemma4 gemma4_text gemma4_unified_text mistral3 ministral3 muse_glimmer granite phi3 olmo2 olmo3
    smollm3 smolvlm"""
MIXTURES = [name for name in FAMILIES if name not in WITHOUT_EXPERTS.split()]
MIXTURES += ["gemma4_text+moe", "qwen3_5_moe+fused", "nemotron_h+latent"]

# Parts of the names that llm-compressor and Model Optimizer keep out of 4 bits.
LEFT_DENSE = {
    "qwen3_5": ["in_proj_a", "in_proj_b", "visual"],
    "qwen3_5_moe+mtp": ["in_proj_a", "in_proj_b", "shared_expert_gate", "mlp.gate.", "mtp."],
    "qwen3_next": ["in_proj_ba", "shared_expert_gate"],
    "qwen4_exp": ["in_proj_a", "index_qk_proj", "ple.key_proj", "ple.value_proj", "hyper_conn"],
    "gemma4": ["embed_tokens_per_layer", "vision_tower"],
    "gemma4+moe": ["router.proj"],
    "glm_moe_dsa": ["indexer.wq_b", "indexer.wk", "indexer.weights_proj"],
    "deepseek_v32": ["indexer.wq_b", "indexer.wk", "indexer.weights_proj"],
    "glm5_next": ["self_attn.q_proj", "self_attn.kv_b_proj", "self_attn.", "shared_experts"],
    "nemotron_h+latent": ["fc1_latent_proj", "fc2_latent_proj", "conv1d"],
    "deepseek_v4": ["compressor", "hc_attn_fn", "indexer.wq_b", "wo_a"],
    "kimi_k25+kimi_k2": ["q_a_proj", "kv_a_proj_with_mqa"],
    "llama4": ["self_attn.", "router"],
}


@pytest.mark.parametrize("name", LEFT_DENSE)
def test_what_the_peers_leave_dense_stays_dense(program, name):
    source = tiny(program, name)
    output = program.compress(source, scheme("W4A16"), flags=ANY)
    before, after = read_tensors(source), read_tensors(output)
    assert Output(output).quantized_modules()
    for part in LEFT_DENSE[name]:
        keys = [key for key in before if part in key]
        assert keys, part
        assert all(key in after and torch.equal(before[key], after[key]) for key in keys), part


def test_include_compresses_what_a_family_leaves_dense(program):
    job = scheme("W4A16", include=[r"re:.*\.self_attn\."])
    output = program.compress(tiny(program, "llama4_text"), job)
    assert "model.layers.0.self_attn.q_proj.weight_packed" in read_tensors(output)
    assert judged(program, "llama4_text", output).outcome == "loads"


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_experts_get_the_best_method(recipe):
    job, best = (read_json(CHECKOUT / "jobs" / f"{x}.json") for x in (recipe, RECIPES[recipe]))
    validate(job, read_json(CHECKOUT / "jobs" / "job.schema.json"))
    assert [each["quantize"] for each in job["overrides"]] == [best["quantize"]]
    assert all(job[key] == best[key] for key in best.keys() - {"quantize"})


@pytest.mark.parametrize("name", MIXTURES)
def test_routed_experts_get_4_bits_and_other_layers_8(program, family, calibration, name):
    output = program.compress(family(name), "experts-w4a16", calibration, ANY)
    tensors, modules = read_tensors(output), Output(output).quantized_modules()
    routed = {each for each in modules if re.search(r"\.\d+\.\w+$", each) and "expert" in each}
    # Each of these models has eight experts in a mixture.
    assert {each.split(".")[-2] for each in routed} == set("01234567")
    assert {each for each in modules if f"{each}.weight_packed" in tensors} == routed
    others = {tensors[f"{each}.weight"].dtype for each in set(modules) - routed}
    assert others == {torch.float8_e4m3fn}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_resolved_job_gives_the_same_bytes(program, family, calibration, recipe):
    output = program.compress(family("qwen2_moe"), recipe, calibration)
    resolved = output / "shardpress" / "job.json"
    assert_same_checkpoint(output, program.compress(family("qwen2_moe"), resolved, calibration))


def test_sparing_the_other_layers_loses_less(program, family, calibration):
    source, rows = family("qwen2_moe"), read_rows(calibration)
    whole, mixed, alone = outputs = [
        program.compress(source, "w4a16-best", calibration),
        program.compress(source, "experts-w4a16", calibration),
        program.compress(source, "experts-w4a16", calibration, ["--set", "quantize=null"]),
    ]
    assert all(".experts." in each for each in Output(alone).quantized_modules())
    kl = {each: judge.scores(judge.load(each), rows, judge.load(source))["kl"] for each in outputs}
    assert kl[alone] < kl[mixed] < kl[whole]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_without_experts_is_sent_to_another_recipe(program, llama, calibration, recipe):
    message = program.refusal(llama, recipe, calibration)
    assert str(llama) in message and "has no routed experts" in message
    assert f"use --job {RECIPES[recipe]}" in message


@pytest.mark.parametrize(
    "name", ["qwen3_5", "qwen3_5_moe+fused", "gemma4", "glm_moe_dsa", "nemotron_h", "deepseek_v4"]
)
def test_the_best_recipe_loads_by_default(program, calibration, name):
    output = program.compress(tiny(program, name), "w4a16-best", calibration)
    engines = report_of(output)["engines"]
    assert engines["transformers"] == engines["vllm"] == "loads"
    decoded = program.fresh_path("decoded")
    succeeded(program.run("convert", output, decoded, "--to", "hf"))
    rows = read_rows(calibration)[:2]
    assert judge.scores(judge.load(output), rows, judge.load(decoded))["kl"] < 1e-4


def test_gemma_4s_mixture_is_sent_to_the_engine_that_loads_it(program, calibration):
    message = program.refusal(tiny(program, "gemma4+moe"), "w4a16-best", calibration)
    assert "transformers silently misreads" in message
    assert "use --engine vllm, which loads it" in message
