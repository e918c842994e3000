"""A run never changes its source, and never publishes a mix of two."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from interruptions import fault, paused
from paddle_layout import declare_ernie
from program import assert_nothing_loadable, assert_same_checkpoint, files_in, succeeded, the_error


@pytest.fixture
def source(llama_bf16, tmp_path):
    source = shutil.copytree(llama_bf16, tmp_path / "model")
    for name in ("tokenizer.json", "notes.txt"):
        (source / name).write_text("{}")
    return source


@pytest.mark.parametrize(
    "name",
    [
        "model/tokenizer.json",
        "model/notes.txt",
        "model/model.safetensors",
        "link/notes.txt",
        "blob",
    ],
)
def test_one_file_never_replaces_a_file_of_the_source(program, source, tmp_path, name):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "blob").write_text("A licence.")
    (source / "LICENSE").symlink_to(tmp_path / "blob")
    before = files_in(source)
    result = program.run("convert", source, tmp_path / name, "--to", "torch", "--overwrite")
    assert "part of the source" in the_error(result)
    assert files_in(source) == before


@pytest.mark.parametrize("linked", ["*.safetensors", "config.json", "tokenizer.json"])
def test_a_source_of_links_into_the_output_is_refused(program, source, tmp_path, linked):
    output = program.compress(source, {"prune": {"method": "magnitude"}})
    links = shutil.copytree(output, tmp_path / "links", ignore=lambda *_: ["shardpress"])
    for path in links.glob(linked):
        path.unlink()
        path.symlink_to(output / path.name)
    before = files_in(output)
    for command, *flags in (
        ["compress", "--job", "fp8"],
        ["plan", "--job", "fp8"],
        ["convert", "--to", "hf"],
    ):
        assert "links to" in the_error(program.run(command, links, output, *flags, "--overwrite"))
    assert files_in(output) == before


def test_strip_spares_a_source_of_links_too(program, source, tmp_path):
    output = program.compress(source, "trtllm-w8a16")
    links = tmp_path / "links"
    links.mkdir()
    for name in ("config.json", "rank0.safetensors"):
        (links / name).symlink_to(output / name)
    result = program.run("strip", "--checkpoint_dir", links, "--out_dir", output, "--overwrite")
    assert "links to" in the_error(result)


def replace_weights(source, put, count=None):
    for path in sorted(source.glob("*.safetensors"))[:count]:
        other = source.with_name("other.safetensors")
        save_file({name: -each for name, each in load_file(path).items()}, other, {"format": "pt"})
        put(other, path)


RUNS = {
    "streamed": (["compress", "--job", "fp8"], "model-00002-"),
    "paddle": (["compress", "--job", "paddle-int8"], "safetensors.incomplete"),
    "convert": (["convert", "--to", "hf"], "safetensors.incomplete"),
    "one file": (["convert", "--to", "torch"], "output.incomplete"),
}


@pytest.mark.parametrize("put", [shutil.copy2, os.replace], ids=["in place", "renamed"])
@pytest.mark.parametrize(("command", "moment"), RUNS.values(), ids=RUNS)
def test_weights_that_change_in_mid_run_are_not_published(
    program, build, source, tmp_path, command, moment, put
):
    if "paddle-int8" in command:
        declare_ernie(source)
    output = tmp_path / "output"
    words = [program.executable, command[0], source, output, *command[1:]]
    result = paused(
        words, fault(build, "pwrite", "stop", moment), lambda: replace_weights(source, put, 1)
    )
    assert "changed during the run" in the_error(result, exit_code=1)
    assert not output.is_file()
    assert_nothing_loadable(output)


def test_a_rerun_tells_other_weights_from_touched_ones(program, build, source, calibration):
    expected = program.compress(source, "w4a16-gptq", calibration)
    stop = fault(build, "fsync", "stop", "model-00002-")

    def disturbed(change):
        output = program.fresh_path("output")
        command = program.compress_command(source, output, "w4a16-gptq", calibration)
        the_error(paused(command, stop, change), exit_code=1)
        return output, program.start(command)

    output, rerun = disturbed(next(source.glob("*.safetensors")).touch)
    assert "resuming, with 3 of 3" in succeeded(rerun).stderr
    assert_same_checkpoint(output, expected)

    output, rerun = disturbed(lambda: replace_weights(source, shutil.copy))
    assert "the source has changed in" in the_error(rerun)
    assert_nothing_loadable(output)
