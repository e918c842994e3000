"""A job is held to its engine, and says truly what each engine does with its output."""

import html
import json
import re
import shutil

import pytest

from judge import quantization_config
from program import report_of, succeeded
from swept import assert_loads_right, judged, scheme, tiny
from tiny_models import read_json, read_tensors, write_json

W4A16 = scheme("W4A16")
ANY = ["--engine", "any"]
FIRST_EXPERTS = r"re:.*\.0\.mlp\.experts\."

MISREAD = {
    "NVFP4 experts": ("qwen3_moe", scheme("NVFP4A16")),
    "one block's experts ignored": ("qwen3_moe", W4A16 | {"ignore": [FIRST_EXPERTS]}),
    "ungated experts in W8A8": ("nemotron_h", scheme("W8A8")),
    "experts that it holds fused": ("granitemoe", W4A16),
}


@pytest.mark.parametrize(("name", "job"), MISREAD.values(), ids=MISREAD)
def test_what_transformers_misreads_is_refused(program, name, job):
    source = tiny(program, name)
    output = program.compress(source, job, flags=ANY)
    assert judged(program, name, output).outcome == "misreads"
    assert report_of(output)["engines"]["transformers"] == "misreads"
    assert report_of(output)["warnings"] == []

    assert "transformers silently misreads" in program.refusal(source, job)
    program.refusal(source, job | {"engine": "transformers"})


@pytest.mark.parametrize(("name", "job"), MISREAD.values(), ids=MISREAD)
def test_every_remedy_works(program, name, job):
    source = tiny(program, name)
    remedies = re.findall(r"use (--\S+) ([\w.=]+)", program.refusal(source, job))
    assert ("--engine", "vllm") in remedies
    for flags in remedies:
        output = program.compress(source, job, flags=flags)
        if flags[0] == "--set":
            assert judged(program, name, output).outcome == "loads"


@pytest.mark.parametrize("name", ["mamba2", "rwkv", "mt5", "modernbert", "falcon"])
def test_a_failure_to_load_is_announced(program, name):
    source, output = tiny(program, name), program.fresh_path("output")
    result = succeeded(program.try_compress(source, output, W4A16))
    assert judged(program, name, output).outcome == "fails"
    assert report_of(output)["engines"]["transformers"] == "fails"
    assert "transformers fails on W4A16" in result.stdout

    message = program.refusal(source, W4A16 | {"engine": "transformers"})
    assert "use --set quantize.scheme=FP8_DYNAMIC" in message
    assert_loads_right(program, name, scheme("FP8_DYNAMIC", engine="transformers"))


def test_a_type_that_was_never_run_is_untested(program):
    source = shutil.copytree(tiny(program, "phi3"), program.fresh_path("model"))
    write_json(source / "config.json", read_json(source / "config.json") | {"model_type": "new"})
    output = program.fresh_path("output")
    result = succeeded(program.try_compress(source, output, "fp8"))
    engines = report_of(output)["engines"]
    assert engines.pop("llama.cpp") == "fails"
    assert set(engines.values()) == {"untested"}
    assert "vLLM is untested on the model type 'new'" in result.stdout


def test_a_new_wrapper_answers_for_its_language_model(program):
    source = shutil.copytree(tiny(program, "mistral3+mistral4"), program.fresh_path("model"))
    write_json(source / "config.json", read_json(source / "config.json") | {"model_type": "new"})
    assert "transformers silently misreads" in program.refusal(source, W4A16)


def test_a_layer_that_vllm_needs_dense_is_refused_in_any_scheme(program):
    job = W4A16 | {"include": ["re:vision_tower"]}
    message = program.refusal(tiny(program, "kimi_k25"), job, flags=["--engine", "vllm"])
    assert "cannot take quantized" in message and "quantize.scheme" not in message


def test_a_quantized_tower_is_untested(program):
    output = program.compress(tiny(program, "llava"), W4A16 | {"include": ["re:vision_tower"]})
    assert report_of(output)["engines"]["transformers"] == "untested"


def test_plan_summary_report_and_page_agree(program, llama_bf16):
    expected = {"transformers": "loads", "vllm": "loads", "sglang": "untested", "trtllm": "fails"}
    expected |= {"llama.cpp": "fails"}
    line = "transformers loads, vllm loads, sglang untested, trtllm fails"
    output = program.fresh_path("output")
    assert line in succeeded(program.try_compress(llama_bf16, output, W4A16)).stdout
    assert report_of(output)["engines"] == expected

    plan = ["plan", llama_bf16, "--set", "quantize.scheme=W4A16"]
    assert line in succeeded(program.run(*plan)).stdout
    assert json.loads(succeeded(program.run(*plan, "--json")).stdout)["engines"] == expected
    page = (output / "shardpress" / "report.html").read_text()
    text = re.sub(r"(<[^>]*>|\s)+", " ", page)
    assert all(f"{engine} {verdict}" in text for engine, verdict in expected.items())


def test_the_page_offers_no_engine_that_fails(program):
    def page(name, job):
        output = program.compress(tiny(program, name), job)
        return html.unescape((output / "shardpress" / "report.html").read_text())

    assert "vllm serve" in page("llama", W4A16)
    assert "vllm serve" not in page("llama", scheme("W4A8", engine="any"))
    for_transformers = page("llama", scheme("MXFP4A16", engine="transformers"))
    assert "vllm serve" not in for_transformers
    assert "transformers serve" in for_transformers


@pytest.mark.parametrize(
    ("engine", "name", "verdict"),
    [
        ("trtllm", "W4A16", "fails on"),
        ("trtllm", "W8A8", "silently misreads"),
        ("sglang", "W3A16", "fails on"),
    ],
)
def test_engines_that_were_only_read_hold_a_job_too(program, llama_bf16, engine, name, verdict):
    job = scheme(name, engine=engine, format="compressed-tensors")
    assert f"{verdict} {name}" in program.refusal(llama_bf16, job)
    assert report_of(program.compress(llama_bf16, scheme(name)))["warnings"] == []


def test_another_frameworks_format_answers_to_its_own_loader(program, llama_bf16):
    message = program.refusal(llama_bf16, "trtllm-w4a16", flags=["--engine", "vllm"])
    assert "vLLM does not read the format trtllm" in message
    output = program.compress(llama_bf16, "trtllm-w4a16", flags=["--engine", "trtllm"])
    assert report_of(output)["engines"]["trtllm"] == "untested"


def test_transformers_gets_blocks_of_experts_in_native_fp8(program):
    job = scheme("FP8_BLOCK", engine="transformers")
    output = assert_loads_right(program, "qwen3_moe", job)
    assert quantization_config(output)["quant_method"] == "fp8"


def test_a_partial_block_may_end_a_fused_layer(program):
    source = tiny(program, "deepseek_v3")
    rows = read_tensors(source)["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"].shape[0]
    assert rows % 128
    job = scheme("FP8_BLOCK", format="fp8", engine="vllm", ignore=["re:(?!.*_a_proj)"])
    assert report_of(program.compress(source, job))["engines"]["vllm"] == "loads"


def test_the_flag_beats_the_key(program):
    source = tiny(program, "granitemoe")
    program.refusal(source, W4A16 | {"engine": "any"}, flags=["--engine", "auto"])
    output = program.compress(source, W4A16 | {"engine": "auto"}, flags=["--engine", "vllm"])
    assert report_of(output)["engines"]["vllm"] == "loads"
