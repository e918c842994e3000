"""GGUF's families and container, in both directions, judged by llama.cpp and transformers."""

import json
import shutil

import pytest
import torch

import judge
from families import slow_but
from gguf_judge import (
    decoded,
    gguf,
    keys_of,
    needs_llama_cpp,
    quantized_by_llama_cpp,
    to_gguf,
    types_of,
)
from loaders import llama_cpp
from loaders.gguf_models import MODELS, PROMPT, logit_error
from loaders.sweep_gguf import FLOAT32_TOLERANCE, TOLERANCE
from program import report_of, succeeded, the_error
from test_released_sources import write_gpt_oss
from tiny_models import read_json, read_rows, read_tensors, write_checkpoint, write_json
from tools import convert, inspect

Q4_K_M = {"quantize": {"scheme": "Q4_K_M"}}
UNUSUAL = ("llama", "deepseek2", "gpt-oss", "qwen35moe")


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_logits_of_transformers(program, gguf_source, name):
    file = to_gguf(program, gguf_source(name))
    assert keys_of(file)["general.architecture"] == name.split("+")[0]
    assert logit_error(gguf_source(name), llama_cpp.last_logits(file, PROMPT)) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_a_file_is_read_back_as_its_model(program, gguf_source, calibration, name):
    source = gguf_source(name)
    restored = convert(program, to_gguf(program, source), "hf")
    rows = read_rows(calibration)[:1]
    expected, found = (judge.logits(judge.load(each), rows) for each in (source, restored))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@needs_llama_cpp
@pytest.mark.parametrize("name", slow_but(MODELS, UNUSUAL))
def test_llama_cpp_runs_the_weights_that_we_read(program, gguf_source, calibration, name):
    ours = program.compress(gguf_source(name), "gguf-q5_k_m", calibration)
    theirs = quantized_by_llama_cpp(to_gguf(program, gguf_source(name)), "Q5_K_M")

    assert report_of(ours)["engines"]["llama.cpp"] == "loads"
    succeeded(program.run("verify", ours))
    for file in (ours / "model.gguf", theirs):
        dense = convert(program, file, "hf")
        assert logit_error(dense, llama_cpp.last_logits(file, PROMPT)) < TOLERANCE
        assert program.evaluate(file, calibration, "--reference", gguf_source(name))["kl"] < 0.05


@needs_llama_cpp
def test_splits_load_as_one_model(program, gguf_source):
    whole = program.compress(gguf_source("qwen3moe"), Q4_K_M)
    split = program.compress(gguf_source("qwen3moe"), Q4_K_M | {"max_shard_size": "400KB"}, ranks=2)

    files = sorted(split.glob("*.gguf"))
    assert len(files) > 2 and files[1].name == f"model-00002-of-{len(files):05}.gguf"
    assert llama_cpp.last_logits(files[0], PROMPT) == llama_cpp.last_logits(
        whole / "model.gguf", PROMPT
    )
    succeeded(program.run("diff", whole, files[1]))
    files[1].unlink()
    assert files[1].name in the_error(program.run("inspect", files[0]))


@needs_llama_cpp
def test_llama_cpps_splits_are_read(program, gguf_source):
    file = to_gguf(program, gguf_source("llama"))
    folder = program.fresh_path("splits")
    folder.mkdir()
    llama_cpp.run("gguf-split", "--split-max-tensors", "7", file, folder / "part")
    assert len(list(folder.iterdir())) == 3
    succeeded(program.run("diff", gguf_source("llama"), folder))


@pytest.mark.parametrize(
    ("dtype", "name", "number"), [("float16", "F16", 1), ("bfloat16", "BF16", 32)]
)
def test_convert_casts_matrices_alone(program, gguf_source, dtype, name, number):
    file = to_gguf(program, gguf_source("qwen3moe"), "--dtype", dtype)
    assert keys_of(file)["general.file_type"] == number
    for tensor, found in types_of(file).items():
        assert found == ("F32" if "norm" in tensor or "gate_inp" in tensor else name), tensor


def test_inspect_and_verify_take_a_lone_file(program, gguf_source):
    file = program.fresh_path("alone.gguf")
    shutil.copy(program.compress(gguf_source("llama"), Q4_K_M) / "model.gguf", file)
    # Its neighbours are another model's.
    write_json(file.with_name("config.json"), {"model_type": "gpt2"})
    schemes = inspect(program, file)["schemes"]
    assert (schemes["Q4_K"]["bits_per_weight"], schemes["Q6_K"]["bits_per_weight"]) == (4.5, 6.5625)
    assert "is intact" in succeeded(program.run("verify", file)).stdout

    reader = gguf.GGUFReader(file, "r+")
    next(each for each in reader.tensors if each.name == "blk.0.attn_q.weight").data[0, :2] = 255
    reader.data.flush()
    result = program.run("verify", file)
    assert result.returncode == 1 and "q_proj.weight: decodes to NaN" in result.stdout
    file.write_bytes(file.read_bytes()[:-100])
    assert "truncated" in the_error(program.run("inspect", file))


def test_keys_that_call_for_huge_tensors_are_refused_in_little_memory(program, gguf_source):
    file = to_gguf(program, gguf_source("llama"))
    reader = gguf.GGUFReader(file, "r+")
    field = reader.fields["llama.feed_forward_length"]
    field.parts[field.data[0]][0] = 2**20
    reader.data.flush()
    assert "larger tensors than it holds" in the_error(program.run("inspect", file))


def with_tokenizer(source, gguf_source):
    """Gives a model of 211 tokens the first of the byte tokens."""
    tokenizer = read_json(gguf_source("llama") / "tokenizer.json")
    vocabulary = dict(list(tokenizer["model"]["vocab"].items())[:211])
    tokenizer["model"] |= {"vocab": vocabulary, "merges": []}
    write_json(source / "tokenizer.json", tokenizer | {"added_tokens": []})
    return source


def test_mxfp4_experts_keep_their_values_or_are_warned_of(program, gguf_source, tmp_path):
    source = with_tokenizer(write_gpt_oss(tmp_path / "model"), gguf_source)
    kept = program.compress(source, {"quantize": {"scheme": "MXFP4_MOE"}})
    assert not any("MXFP4" in each for each in report_of(kept)["warnings"])
    stored = decoded(kept / "model.gguf")["blk.1.ffn_down_exps.weight"]
    dense = read_tensors(convert(program, source, "hf"))["model.layers.1.mlp.experts.down_proj"]
    assert torch.equal(stored, dense.transpose(1, 2).float())

    again = report_of(program.compress(source, {"quantize": {"scheme": "Q4_0"}}))
    assert any("quantized again" in each for each in again["warnings"])
    result = program.run("convert", source, tmp_path / "floats.gguf", "--to", "gguf")
    assert "MXFP4_MOE keeps" in succeeded(result).stderr


def test_a_prediction_layer_cannot_be_included(program, gguf_source, calibration):
    source = gguf_source("glm4moe")
    tensors = read_tensors(source)
    tensors |= {
        k.replace(".1.", ".2.", 1): v.clone() for k, v in tensors.items() if "layers.1." in k
    }
    config = read_json(source / "config.json") | {"num_nextn_predict_layers": 1}
    longer = write_checkpoint(program.fresh_path("model"), config, tensors)
    shutil.copy(source / "tokenizer.json", longer)
    job = {"quantize": {"scheme": "Q8_0", "method": "gptq"}, "include": [r"re:.*\.2\.self_attn\."]}
    assert "which a GGUF file leaves out" in program.refusal(longer, job, calibration)


def test_a_wrapper_gives_its_language_model(program, family, gguf_source):
    source = shutil.copytree(family("smolvlm"), program.fresh_path("model"))
    tokenizer = read_json(gguf_source("llama") / "tokenizer.json")
    del tokenizer["model"]["vocab"]["th"], tokenizer["model"]["merges"][0]
    write_json(source / "tokenizer.json", tokenizer)
    output = program.fresh_path("output")
    assert "leaving out" in succeeded(program.try_compress(source, output, Q4_K_M)).stderr
    assert len(types_of(output / "model.gguf")) == 3 + 2 * 9


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3moe", {"norm_topk_prob": False}, "the routing of block 0"),
        ("qwen3", {"attention_bias": True}, "the biases or layers of block 0"),
        ("gemma3", {"query_pre_attn_scalar": 50}, "the scale of attention"),
        ("llama", {"hidden_act": "gelu"}, "the activation function"),
        ("deepseek2", {"rope_interleave": False}, "the RoPE"),
        ("gpt-oss", {"swiglu_limit": 3.0}, "the activation function"),
    ],
)
def test_what_llama_cpp_cannot_follow_is_refused(program, gguf_source, name, changes, cause):
    assert cause in program.refusal(gguf_source(name, **changes), Q4_K_M)


def test_other_families_are_refused_by_name(program, family):
    assert "'olmo2', which cannot be written as GGUF" in program.refusal(family("olmo2"), Q4_K_M)


def test_a_window_that_llama_cpp_lacks_limits_the_context(program, gguf_source):
    file = to_gguf(program, gguf_source("llama+mistral", sliding_window=64))
    assert keys_of(file)["llama.context_length"] == 64


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"quantize": {"scheme": "W4A16"}, "format": "gguf"}, "GGUF cannot hold"),
        (Q4_K_M | {"format": "hf"}, "only GGUF holds"),
        (Q4_K_M | {"engine": "vllm"}, "vLLM does not read"),
        ({"quantize": {}, "format": "hf", "engine": "llama.cpp"}, "reads only the format gguf"),
        (Q4_K_M | {"prune": {"method": "magnitude"}}, "no code for zero"),
        ({"quantize": {"scheme": "Q4_0", "group_size": 64}}, "fix their groups"),
        (Q4_K_M | {"rotate": {}, "keep": ["imatrix"]}, "would not fit the source"),
        (
            {"quantize": {"scheme": "Q4_0"}, "overrides": [{"match": "lm_head", "quantize": {}}]},
            "both a mix and a type",
        ),
        (Q4_K_M | {"ignore": ["model.layers.0.mlp.experts.1.up_proj"]}, "in one tensor"),
        (
            Q4_K_M | {"overrides": [{"match": "re:.*o_proj", "quantize": {"scheme": "Q6_K"}}]},
            "do not divide the 128 columns",
        ),
    ],
)
def test_jobs_that_gguf_cannot_hold(program, gguf_source, job, cause):
    assert cause in program.refusal(gguf_source("qwen3moe"), job)


def test_the_engine_implies_the_format(program, gguf_source):
    output = program.compress(
        gguf_source("llama"), {"quantize": {}}, flags=["--engine", "llama.cpp"]
    )
    assert keys_of(output / "model.gguf")["general.file_type"] == 15
    plan = program.run("plan", gguf_source("llama"), "--job", "gguf-q4_k_m", "--json")
    assert json.loads(succeeded(plan).stdout)["engines"]["llama.cpp"] == "loads"


def test_a_gguf_source_gives_a_folder_that_names_its_class(program, gguf_source):
    source = gguf_source("qwen3moe")
    output = program.compress(to_gguf(program, source), "fp8")
    ours, theirs = (read_json(each / "config.json")["architectures"] for each in (output, source))
    assert ours == theirs
    assert "no tokenizer files" in json.dumps(report_of(output))


def test_an_output_made_from_gguf_has_its_tokenizer(program, gguf_source, tmp_path):
    output = program.compress(to_gguf(program, gguf_source("llama")), Q4_K_M)
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"text": PROMPT}) + "\n")
    assert program.evaluate(output, text) == program.evaluate(output / "model.gguf", text)


def test_a_stray_file_does_not_hide_rank_files(program, gguf_source, tmp_path):
    source = gguf_source("llama")
    folder = tmp_path / "ranks"
    succeeded(program.run("convert", source, folder, "--to", "trtllm"))
    before = inspect(program, folder)
    shutil.copy(program.compress(source, Q4_K_M) / "model.gguf", folder)
    assert inspect(program, folder) == before
