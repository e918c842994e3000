"""Unusual but valid model folders: tied heads, old configs, side files and hub names."""

import shutil

import pytest
import torch

import judge
from program import assert_same_checkpoint, files_in, report_of, the_error
from tiny_models import (
    INDEX,
    decoder_config,
    random_tensors,
    read_json,
    read_rows,
    read_tensors,
    same_bytes,
    write_checkpoint,
    write_model,
)

W8A16 = {"quantize": {"scheme": "W8A16"}}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("stored_head", [False, True], ids=["no-head", "stored-copy"])
@pytest.mark.parametrize("job", ["w4a16-gptq", "wanda-2of4"])
def test_tied_embeddings(program, calibration, tmp_path, job, stored_head):
    config = decoder_config(tie_word_embeddings=True)
    tensors = random_tensors(config, torch.bfloat16)
    if stored_head:
        tensors[HEAD] = tensors[EMBEDDING].clone()
    source = write_checkpoint(tmp_path / "model", config, tensors)

    output = program.compress(source, job, calibration, ranks=2)

    written = read_tensors(output)
    assert read_json(output / "config.json")["tie_word_embeddings"] is True
    heads = [name for name in written if name.startswith("lm_head")]
    assert heads in ([], [HEAD] if stored_head else [])
    for name in (EMBEDDING, *heads):
        assert same_bytes(written[name], tensors[EMBEDDING])
    assert torch.equal(judge.load(output).lm_head.weight, tensors[EMBEDDING].float())
    judge.assert_logits_match(program, output, calibration)


def test_a_stored_head_that_contradicts_the_tie_flag_wins(program, calibration, tmp_path):
    """As it does in transformers."""
    tensors = random_tensors(decoder_config())
    source = write_checkpoint(tmp_path / "model", decoder_config(tie_word_embeddings=True), tensors)
    output = program.compress(source, W8A16)
    assert torch.equal(judge.load(output).lm_head.weight, tensors[HEAD])
    judge.assert_logits_match(program, output, calibration)


def test_an_old_config_is_honoured_and_otherwise_unchanged(program, calibration, tmp_path):
    config = decoder_config(
        rope_theta=500.0,
        rope_scaling={"type": "linear", "factor": 3.0},
        house_notes={"owner": "Zoë", "ratios": [1, 2.5, 1e-07, None], "big": 2**53 + 1},
    )
    source = write_model(tmp_path / "model", config, dtype_key="torch_dtype")

    output = program.compress(source, "fp8-static", calibration)

    judge.assert_static_scales(source, output, read_rows(calibration))
    written = read_json(output / "config.json")
    del written["quantization_config"]
    assert written == read_json(source / "config.json")


def test_side_files_arrive_unchanged(program, llama_bf16, tmp_path):
    source = shutil.copytree(llama_bf16, tmp_path / "model")
    side_files = {
        "chat_template.jinja": b"{{ messages }}\r\n",
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
        "generation_config.json": b'{ "temperature" : 0.70, "do_sample":true }',
        "preprocessor_config.json": b"{}",
        "modeling_custom.py": b"# Custom model code.\n",
        "LICENSE": "Lizenz für alle\n".encode(),
        "spiece.model": bytes(range(256)),
        "NOTICE": b"",
    }
    for name, content in side_files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)
    before = files_in(source)

    output = program.compress(source, W8A16, ranks=2)

    written = files_in(output)
    assert {name: written.get(name) for name in side_files} == side_files
    assert read_json(output / INDEX)["weight_map"].keys() == read_tensors(output).keys()
    assert files_in(source) == before
    judge.load(output)


def test_a_safetensors_file_names_the_model(program, llama):
    by_file = program.compress(llama / "model.safetensors", W8A16)
    assert_same_checkpoint(by_file, program.compress(llama, W8A16))


def cache_model(hub, name, folder):
    """Lays a model out as the Hugging Face client does: links to blobs, chosen by refs/main."""
    repository = hub / f"models--{name.replace('/', '--')}"
    stale, current = "0" * 40, "5" * 40
    for part in ("blobs", "refs", f"snapshots/{stale}", f"snapshots/{current}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text(current)
    for number, file in enumerate(folder.iterdir()):
        shutil.copy(file, repository / "blobs" / str(number))
        (repository / "snapshots" / current / file.name).symlink_to(f"../../blobs/{number}")


@pytest.mark.parametrize(
    ("variable", "hub"),
    [("HF_HUB_CACHE", "."), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_a_hub_name_is_found_in_the_local_cache(
    program, llama_bf16, tmp_path, monkeypatch, variable, hub
):
    source = shutil.copytree(llama_bf16, tmp_path / "model")
    (source / "LICENSE").write_text("Free.\n")
    cache_model(tmp_path / "cache" / hub, "someone/tiny", source)
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HF_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "cache"))

    output = program.compress("someone/tiny", W8A16)

    assert_same_checkpoint(output, program.compress(source, W8A16))
    assert not any(path.is_symlink() for path in output.iterdir())


def test_a_hub_name_that_is_not_cached_gives_the_download_command(program, tmp_path):
    environment = {"HF_HUB_CACHE": str(tmp_path)}
    result = program.try_compress(
        "someone/absent", tmp_path / "out", W8A16, environment=environment
    )
    assert "hf download someone/absent" in the_error(result)


def test_a_needed_file_that_was_never_downloaded_is_refused(program, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "model")
    shutil.copy(source / "model.safetensors", source / "model_mtp.safetensors")
    (source / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "tokenizer.json: is a large-file placeholder" in program.refusal(source, "fp8")

    (source / "tokenizer.json").rename(source / "demo.mp4")
    report = report_of(program.compress(source, "fp8"))
    assert report["files_left_behind"] == ["demo.mp4", "model_mtp.safetensors"]
