"""The output's README.md, as the hub's own library and a Markdown parser read it."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from program import report_of, succeeded

BODY = "# Tiny\n\nA model für tests.\n\n---\n\n## Licence\n\nDo as you like.\n"
METADATA = """---
license: apache-2.0  # of the weights too
language:
- en
- 'no'
tags: [chat, onnx]
base_model: org/ancestor
extra_gated_prompt: |
  Say who you are.
  ---x
model-index:
- name: tiny
  results: []
---
"""
JOB = {"calibration": {"held_out": 0.25}, "quantize": {"method": "gptq"}}


def source_with(card, llama, folder):
    shutil.copytree(llama, folder)
    (folder / "README.md").write_bytes(card)
    return folder


def card_of(output):
    return ModelCard.load(output / "README.md")


def blocks_of(card, language):
    return [each.content for each in MarkdownIt().parse(card.text) if each.info == language]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_sources_text_and_licence_stay(encoding, program, llama, tmp_path):
    text = (METADATA + BODY).replace("\n", "\n" if encoding == "utf-8" else "\r\n")
    source = source_with(text.encode(encoding), llama, tmp_path / "model")
    card = card_of(program.compress(source, {"quantize": {}, "base_model": "org/tiny"}))
    assert card.data.to_dict() == {
        "license": "apache-2.0",
        "language": ["en", "no"],
        "tags": ["chat", "shardpress", "quantized", "compressed-tensors"],
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
        "extra_gated_prompt": "Say who you are.\n---x\n",
    }
    assert card.text.replace("\r\n", "\n").endswith(BODY)


@pytest.mark.parametrize(
    ("metadata", "kept"),
    [
        ("language: [en, no]\nversion: 1.10\n", "language: [en, no]\nversion: 1.10\n"),
        ("{license: mit, version: 2}\n", '"license": "mit"\n"version": 2\n'),
        ("base_model: &a org/x\nteacher: *a\n", '"teacher": "org/x"\n'),
    ],
    ids=["as written", "in braces", "alias"],
)
def test_metadata_keeps_its_lines_where_they_can_stand(metadata, kept, program, llama, tmp_path):
    source = source_with(f"---\n{metadata}---\n".encode(), llama, tmp_path / "model")
    assert (
        (program.compress(source, "fp8") / "README.md").read_text().startswith(f"---\n{kept}tags")
    )


def test_a_conversion_says_that_the_card_is_of_the_model_before_it(program, llama, tmp_path):
    source = source_with((METADATA + BODY).encode(), llama, tmp_path / "model")
    succeeded(
        program.run("convert", program.compress(source, "fp8"), tmp_path / "dense", "--to", "hf")
    )
    card = card_of(tmp_path / "dense")
    assert (card.data.license, card.data.tags) == ("apache-2.0", ["chat", "shardpress"])
    assert card.text.strip().startswith("These files were converted from")
    assert card.text.endswith(BODY)


def test_keys_that_come_too_late_are_warned_of(program, llama):
    output = program.compress(llama, "fp8")
    result = succeeded(
        program.try_compress(llama, output, "fp8", flags=["--set", "base_model=a/b"])
    )
    assert "'base_model' has no effect on a finished output" in result.stderr


def test_a_model_in_the_hubs_cache_is_named_as_the_base(program, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "models--org--tiny-1.5/snapshots/0123abc")
    assert card_of(program.compress(source, "fp8")).data.base_model == "org/tiny-1.5"
    assert card_of(program.compress(llama, "fp8")).data.base_model is None


def test_it_has_no_path_and_is_the_same_on_any_ranks(program, llama, calibration, tmp_path):
    flags = ["--eval", calibration, "--set", "calibration.samples=8"]
    outputs = [tmp_path / "first", tmp_path / "second"]
    for output, ranks in zip(outputs, (1, 3), strict=True):
        succeeded(program.try_compress(llama, output, JOB, calibration, flags, ranks=ranks))
    first, second = ((each / "README.md").read_text() for each in outputs)
    assert first == second
    assert tmp_path.parent.name not in first
    assert calibration.name not in first


def test_its_job_runs_again_and_its_commands_are_of_engines_that_load(program, llama, calibration):
    output = program.compress(llama, JOB, calibration)
    card = card_of(output)
    again = program.compress(llama, json.loads(*blocks_of(card, "json")), calibration)
    assert report_of(again)["quality"]["kl"] == report_of(output)["quality"]["kl"]
    assert blocks_of(card, "sh") == [
        "vllm serve MODEL --tensor-parallel-size 1\ntransformers serve MODEL\n"
    ]
    assert "- vLLM loads it." in card.text


def test_markup_in_a_name_stays_text(program, llama, tmp_path):
    name = "<img src=x onerror=a()> *b* [c](d) `e` &amp; | \\_f_"
    source = shutil.copytree(llama, tmp_path / f"models--{name}/snapshots/0123abc")
    job = {"quantize": {}, "ignore": ["re:lm_head|```<b>"]}
    card = card_of(program.compress(source, job))
    assert card.data.base_model == name
    html = MarkdownIt("commonmark").render(card.text)
    escaped = "&lt;img src=x onerror=a()&gt; *b* [c](d) `e` &amp;amp; | \\_f_"
    assert f"<h1>{escaped}, compressed</h1>" in html
    assert "<img" not in html
    assert "<b>" not in html


def test_malformed_metadata_stays_as_text(program, llama, tmp_path):
    text = "---\nlicense: [mit\n---\n" + BODY
    output = program.compress(source_with(text.encode(), llama, tmp_path / "model"), "fp8")
    assert card_of(output).text.endswith(text)
    assert "is not valid YAML" in report_of(output)["warnings"][0]


def test_it_is_no_more_open_than_the_sources_and_a_rerun_knows_it(program, llama, tmp_path):
    source = source_with(BODY.encode(), llama, tmp_path / "model")
    (source / "README.md").chmod(0o600)
    output = program.compress(source, "fp8")
    assert (output / "README.md").stat().st_mode & 0o777 == 0o600
    succeeded(program.run("verify", output))
    for _ in ("as it was written", "after an edit"):
        assert "already finished" in succeeded(program.try_compress(source, output, "fp8")).stdout
        (output / "README.md").write_text("Mine.")
