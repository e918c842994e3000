"""Data that is scarce, padded, mistaken or unread never gives a worse model in silence."""

import json
import resource

import h5py
import pytest
import tokenizers
import torch

import judge
import mixtures
from budgets import plan
from program import assert_same_checkpoint, modules_of, report_of, succeeded, the_error
from textbook import FP8_MAX, output_error
from tiny_models import (
    VOCABULARY,
    decoder_config,
    random_rows,
    random_tensors,
    read_rows,
    read_tensors,
    write_checkpoint,
    write_json,
    write_model,
    write_rows,
)

GPTQ = {"quantize": {"method": "gptq"}}
DENSE = {"calibration": {"inputs": "dense"}}
START = 1


@pytest.fixture(scope="module")
def with_start_token(tmp_path_factory):
    """A model that reads letters, and whose start token has one large feature."""
    config = decoder_config()
    tensors = random_tensors(config)
    tensors["model.embed_tokens.weight"][START, 0] = 100
    tensors["model.layers.0.input_layernorm.weight"].fill_(1)
    folder = write_checkpoint(tmp_path_factory.mktemp("start") / "model", config, tensors)
    vocabulary = {"?": 0, "<s>": START} | {chr(ord("a") + i): i + 2 for i in range(26)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("job", ["w4a16-gptq", "fp8-static", "wanda", {"smooth": {}}], ids=str)
def test_an_error_line_is_refused(program, with_start_token, tmp_path, job):
    (data := tmp_path / "text.txt").write_text("404: Not Found\n")
    assert "text.txt: gives only 16 calibration tokens" in program.refusal(
        with_start_token, job, data
    )


@pytest.mark.parametrize(
    ("rows", "warns"),
    [(random_rows([130]), True), (random_rows([12]) * 80, False)],
    ids=["few", "repeated"],
)
def test_scarce_data_stays_near_plain_rounding(program, llama, dense_inputs, tmp_path, rows, warns):
    data = write_rows(tmp_path / "ids.jsonl", rows)
    output = program.compress(llama, GPTQ | DENSE | {"keep": ["hessians"]}, data, ranks=2)

    assert bool(report_of(output)["warnings"]) == warns
    dense, found = judge.weights_of(llama), judge.weights_of(output)
    plain = judge.weights_of(program.compress(llama, {"quantize": {}}))
    for name, module in modules_of(output).items():
        error, rounded = (
            output_error(dense[name], each[name], dense_inputs[name]) for each in (found, plain)
        )
        assert module["underdetermined"] == (not warns or module["columns"] > 130)
        assert error < 1.1 * rounded, name
        assert module["output_error"] > 0.8 * error, name
    statistics = ["--set", f"calibration.statistics={output / 'shardpress/statistics.h5'}"]
    assert_same_checkpoint(output, program.compress(llama, GPTQ | DENSE, flags=statistics))


def test_an_expert_with_few_tokens_is_damped_and_not_refused(program, tmp_path):
    config = mixtures.MIXTRAL | {"intermediate_size": 256}
    source = mixtures.write_released(tmp_path / "model", config)
    output = program.compress(source, GPTQ, write_rows(tmp_path / "ids.jsonl", random_rows([200])))
    modules = modules_of(output)
    for expert in report_of(output)["experts"]:
        tokens = expert["tokens"] + expert["borrowed"]
        expected = 256 / min(tokens, 200)
        for layer in ("w1", "w2"):
            assert modules[f"{expert['name']}.{layer}"]["damping"] == pytest.approx(expected)


def test_more_tokens_than_inputs_pass_a_strict_job(program, llama_bf16, tmp_path):
    # Those held out count too, though the others are then fewer than the widest layer's 384.
    data = write_rows(tmp_path / "ids.jsonl", random_rows([49] * 8))
    job = GPTQ | {"correct": {}, "calibration": {"held_out": 0.125}, "strict": True}
    assert report_of(program.compress(llama_bf16, job, data))["warnings"] == []


def test_the_best_recipe_passes_a_strict_job(program, llama_bf16, calibration):
    output = program.compress(llama_bf16, "w4a16-best", calibration, ["--set", "strict=true"])
    assert report_of(output)["warnings"] == []


def test_unread_data_is_refused_unless_a_recipe_is_named(program, llama, calibration, tmp_path):
    job = write_json(tmp_path / "mine.json", {"quantize": {"scheme": "W4A16"}})
    assert "ids.jsonl: would not be read" in program.refusal(llama, job, calibration)
    for key in ("data", "statistics"):
        named = {"quantize": {}, "calibration": {key: str(calibration)}}
        assert "would not be read" in program.refusal(llama, named)
    flags = ["--set", "quantize.scheme=W4A16", "--calibration", calibration]
    assert "would not be read" in the_error(program.run("plan", llama, *flags))

    result = succeeded(program.try_compress(llama, tmp_path / "out", "fp8", calibration))
    assert "ids.jsonl was not read" in result.stdout + result.stderr
    record = tmp_path / "out/shardpress/job.json"
    assert_same_checkpoint(tmp_path / "out", program.compress(llama, record, calibration))
    copy = tmp_path / "copy.json"
    copy.write_bytes(record.read_bytes())
    assert_same_checkpoint(tmp_path / "out", program.compress(llama, copy))


def padded(rows, token, left=False):
    fills = [[token] * (max(map(len, rows)) - len(row)) for row in rows]
    return [fill + row if left else row + fill for row, fill in zip(rows, fills, strict=True)]


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
def test_padding_without_a_mask_is_refused(program, llama, calibration, tmp_path, left):
    rows = padded(read_rows(calibration), VOCABULARY - 1, left)
    lines = write_rows(tmp_path / "ids.jsonl", rows)
    with h5py.File(tmp_path / "ids.h5", "w") as file:
        file["input_ids"] = rows
    for data in (lines, tmp_path / "ids.h5"):
        assert f"runs of the id {VOCABULARY - 1}" in program.refusal(llama, "wanda", data)
    assert "looks padded" in the_error(program.run("eval", llama, "--data", lines))

    real = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]
    lines.write_text(json.dumps(real))
    assert report_of(program.compress(llama, "wanda", lines))["calibration"]["tokens"] == 11 * 200


def test_a_little_padding_is_known_by_the_config(program, tmp_path):
    rows = random_rows([400, 400, 400, 396])
    data = write_rows(tmp_path / "ids.jsonl", padded(rows, 7))
    program.compress(write_model(tmp_path / "other", decoder_config()), "wanda", data)
    source = write_model(tmp_path / "model", decoder_config(eos_token_id=[3, 7]))
    assert "looks padded" in program.refusal(source, "wanda", data)
    # It does no harm where it is cut off.
    program.compress(source, "wanda", data, ["--set", "calibration.length=390"])


@pytest.mark.parametrize(
    "spell",
    [
        lambda row: " ".join(map(str, row)),
        lambda row: ",".join(map(str, row)),
        lambda row: "\n".join(f"{id:.18e}" for id in row),
        lambda row: f"tensor({row})",
    ],
    ids=["spaces", "commas", "savetxt", "printed"],
)
def test_token_ids_are_not_read_as_text(program, with_start_token, tmp_path, spell):
    (data := tmp_path / "ids.txt").write_text("\n".join(map(spell, random_rows([90, 80]))))
    assert "looks like token ids" in program.refusal(with_start_token, "wanda", data)


def test_text_with_many_numbers_is_text(program, with_start_token, tmp_path):
    (data := tmp_path / "sums.txt").write_text("".join(f"{i} + 2 = {i + 2}\n" for i in range(50)))
    assert report_of(program.compress(with_start_token, "wanda", data))["calibration"]["tokens"]


def test_static_scales_see_the_start_token(program, with_start_token, tmp_path):
    letters = "".join(chr(ord("a") + id % 26) for id in random_rows([64 * 200])[0])
    (data := tmp_path / "text.txt").write_text(letters)
    few = ["--set", "calibration.samples=4", "--set", "calibration.length=64"]
    few += ["--set", "calibration.inputs=dense"]
    keeping = program.compress(
        with_start_token, "wanda", data, [*few, "--set", 'keep=["statistics"]']
    )
    saved = ["--set", f"calibration.statistics={keeping / 'shardpress/statistics.h5'}"]

    output = program.compress(with_start_token, "fp8-static", data, few, ranks=2)

    assert "putting the start token" in (output / "shardpress/log.txt").read_text()
    assert report_of(output)["warnings"] == []
    written = read_tensors(output)
    for name, values in judge.activations(with_start_token, {}, [[START]], "dense").items():
        scale = written[f"{name}_scale" if name.endswith((".k", ".v")) else f"{name}.input_scale"]
        assert scale * FP8_MAX > values.abs().max() * (1 - 1e-4), name
    # After an RMS norm, only that token comes near the root of the hidden size.
    first = written["model.layers.0.self_attn.q_proj.input_scale"]
    assert torch.isclose(first * FP8_MAX, torch.tensor(8.0), rtol=0.01)
    assert_same_checkpoint(
        output, program.compress(with_start_token, "fp8-static", data, [*few, *saved])
    )


def test_pretended_samples_take_no_memory(program, llama):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (500_000_000,) * 2)

    job = GPTQ | {"calibration": {"samples": 16384, "length": 32768, "held_out": 0.125}}
    foretold = plan(program, llama, job, flags=["--threads", 1], preexec_fn=cap)
    assert foretold["peak_memory_bytes"] > 16384 * 32768 * 128 * 4


@pytest.mark.parametrize(("to", "warns"), [("hf", True), ("trtllm", False), ("torch", False)])
def test_only_shards_can_be_too_small(program, llama, tmp_path, to, warns):
    arguments = [llama, tmp_path / "out.bin", "--to", to, "--max-shard-size", "5"]
    assert ("a shard may hold" in succeeded(program.run("convert", *arguments)).stderr) == warns
