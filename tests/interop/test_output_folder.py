"""The rules for replacing an output: no file is lost that the user did not give up."""

import fcntl
import shutil

import pytest

import judge
from interruptions import fault, paused
from program import assert_same_checkpoint, checkpoint_files, files_in, succeeded, the_error
from tiny_models import WIDE_LLAMA, read_tensors, write_checkpoint

W4A16 = {"scheme": "W4A16"}


def test_an_output_is_replaced_only_on_request(program, llama):
    output = program.compress(llama, "fp8", flags=["--set", "max_shard_size=150KB"])
    before, job = files_in(output), {"quantize": W4A16}

    assert "--overwrite" in the_error(program.try_compress(llama, output, job, ranks=2))
    assert files_in(output) == before

    the_error(program.try_compress(llama, output, "w4a16-gptq", flags=["--overwrite"]))
    assert files_in(output) == before, "a job that is refused must not cost the old output"

    succeeded(program.try_compress(llama, output, job, flags=["--overwrite"], ranks=2))
    assert_same_checkpoint(output, program.compress(llama, job))


def test_a_run_that_fails_midway_keeps_the_earlier_output(program, llama, tmp_path):
    output = program.compress(llama, "fp8")
    before, tensors = checkpoint_files(output), read_tensors(llama)
    tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = float("nan")
    source = write_checkpoint(tmp_path / "model", WIDE_LLAMA, tensors)
    the_error(program.try_compress(source, output, {"quantize": W4A16}, flags=["--overwrite"]))
    assert checkpoint_files(output) == before


def test_an_empty_folder_may_be_the_output(program, llama, tmp_path):
    succeeded(program.try_compress(llama, tmp_path, "fp8"))
    judge.load(tmp_path)


@pytest.mark.parametrize("name", ["thesis.txt", "shardpress/job.json"])
def test_a_folder_of_other_files_is_not_an_output(program, llama, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("Years of work.")
    the_error(program.try_compress(llama, tmp_path, "fp8", flags=["--overwrite"]))
    assert files_in(tmp_path) == {name: b"Years of work."}


@pytest.mark.parametrize("output", ["outer/model", "outer/model/small", "outer", "link"])
def test_overwrite_never_touches_the_source(program, llama, tmp_path, output):
    source = shutil.copytree(llama, tmp_path / "outer" / "model")
    (tmp_path / "link").symlink_to(source)
    the_error(program.try_compress(source, tmp_path / output, "fp8", flags=["--overwrite"]))
    assert files_in(source) == files_in(llama)


@pytest.mark.parametrize("name", ["README.md", "model.safetensors"])
def test_a_users_file_is_neither_replaced_nor_left_to_hide_weights(program, llama, tmp_path, name):
    output = program.compress(llama, "fp8")
    (output / name).write_text("Mine.")
    before = files_in(output)
    source = shutil.copytree(llama, tmp_path / "model")
    (source / "README.md").write_text("The source's.")
    assert name in the_error(program.try_compress(source, output, "fp8", flags=["--overwrite"]))
    assert files_in(output) == before


def test_overwrite_keeps_files_that_the_user_added(program, llama):
    output = program.compress(llama, "fp8")
    (output / "notes.txt").write_text("Mine.")
    succeeded(program.try_compress(llama, output, {"quantize": W4A16}, flags=["--overwrite"]))
    assert (output / "notes.txt").read_text() == "Mine."


@pytest.mark.parametrize("name", ["README.md", "config.json", "tokenizer/vocab.txt"])
def test_overwrite_never_loses_an_edit(program, llama, tmp_path, name):
    source = shutil.copytree(llama, tmp_path / "model")
    (source / "tokenizer").mkdir()
    for each in ("README.md", "tokenizer/vocab.txt"):
        (source / each).write_text("The source's.")
    output = program.compress(source, "fp8")
    (output / name).write_text((output / name).read_text() + "\n")
    before = files_in(output)
    for command, *flags in (["compress", "--job", "fp8"], ["convert", "--to", "hf"]):
        message = the_error(program.run(command, llama, output, *flags, "--overwrite"))
        assert f"{name}: was edited" in message
    assert files_in(output) == before

    (output / name).unlink()
    succeeded(program.try_compress(llama, output, "fp8", flags=["--overwrite"]))
    assert not (output / "tokenizer").exists()


@pytest.mark.parametrize("name", ["config.json", "README.md"], ids=["edited", "added"])
def test_nor_what_the_user_does_during_the_run(program, build, llama, tmp_path, name):
    output = program.compress(llama, "fp8")
    source = shutil.copytree(llama, tmp_path / "model")
    (source / "README.md").write_text("The source's.")
    command = program.compress_command(source, output, {"quantize": W4A16}, flags=["--overwrite"])
    stop = fault(build, "fsync", "stop", "model-00002-")
    assert name in the_error(paused(command, stop, lambda: (output / name).write_text("Mine.")))
    assert (output / name).read_text() == "Mine."

    (output / name).unlink()
    assert "resuming, with 3 of 3" in succeeded(program.start(command)).stderr


def test_only_an_interrupted_move_is_redone_without_overwrite(program, llama):
    output = program.compress(llama, "fp8")
    config = (output / "config.json").rename(output / "config.json.bak")
    assert "--overwrite" in the_error(program.try_compress(llama, output, "fp8"))

    (output / "shardpress" / "unfinished").mkdir()
    config.rename(output / "shardpress" / "unfinished" / "config.json")
    succeeded(program.try_compress(llama, output, "fp8"))
    assert_same_checkpoint(output, program.compress(llama, "fp8"))


def test_a_second_job_on_one_output_is_refused(program, llama):
    output = program.compress(llama, "fp8")
    with (output / "shardpress" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = program.try_compress(llama, output, "fp8", flags=["--overwrite"])
    assert "another job" in the_error(result)
