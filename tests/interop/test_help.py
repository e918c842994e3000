"""The examples of --help run as written, and a slip gets a suggestion."""

import os
import re
import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import save_file

from program import succeeded, the_error
from tiny_models import decoder_config, write_model
from tokenizer_texts import PROSE

COMMANDS = [
    "compress",
    "plan",
    "eval",
    "convert",
    "strip",
    "inspect",
    "describe",
    "verify",
    "diff",
    "selftest",
]


def test_every_command_has_an_example_that_works(program, tmp_path):
    config = decoder_config(vocab_size=320, hidden_size=128, intermediate_size=256)
    model = write_model(tmp_path / "models/llama", config)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE], vocab_size=300, show_progress=False)
    tokenizer.save(str(model / "tokenizer.json"))
    for name in ("text.txt", "test.txt"):
        (tmp_path / name).write_text(" ".join([PROSE] * 4))
    environment = {
        "PATH": f"{program.executable.parent}:{os.environ['PATH']}",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }

    listed = succeeded(program.run("--help")).stdout.split("Subcommands:")[1]
    assert re.findall(r"^  (\w+)", listed, re.MULTILINE) == COMMANDS
    for command in COMMANDS:
        text = succeeded(program.run(command, "--help")).stdout
        examples = text.split("Examples:")[1].strip().splitlines()
        for example in examples:
            assert f"shardpress {command} " in example
            succeeded(program.start(["sh", "-c", example], environment, cwd=tmp_path))


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("compres a b", "did you mean compress?"),
        ("compress a b --calibraton c", "did you mean --calibration?"),
        ("eval a --data b --refrence=c", "did you mean --reference?"),
        ("eval a --dta b", "did you mean --data?"),
        ("strip --checkpoint-dir a", "did you mean --checkpoint_dir?"),
        ("verify a --job fp8", "it goes after compress, plan"),
        ("--overwrite compress a b", "put it after compress"),
        ("--verison", "did you mean --version?"),
        ("compress my model out", "compress has no use for 'out'"),
        ("compress a b --job", "--job has no value after it"),
        ("compress a b --job c --job d", "--job is given more than once"),
        ("compress a b --overwrite=please", "--overwrite takes no value"),
        ("compress a b --groups two", "--groups: 'two' is not a whole number from 1 to 8"),
        ("plan a --ranks 1.5", "--ranks: '1.5' is not a whole number from 1 to 4096"),
        ("plan a --device gpu", "--device: 'gpu' is none of auto, cpu, cuda"),
        ("plan a --ranks 05000", "'5000' is not"),  # In octal it would be 2560.
        ("quantize a b", "did you mean compress?"),
        ("help compress", "did you mean --help?"),
        ("plan a --recipe fp8", "did you mean --job?"),
        ("compress a b --calib c", "did you mean --calibration?"),
        ("compress a b --job w4a16_gptq", "did you mean w4a16-gptq?"),
        ("compress a b --set scheme=FP8", "'quantize.scheme'"),
        ("compress a b --set ignore=lm_head", 'as in ["lm_head"]'),
        ("compress a b --set quantize.bits=4", "remedy: the keys there are"),
        ("compress a b --xylophone", "remedy: see `shardpress compress --help`"),
        ("", "use compress, plan"),
    ],
)
def test_a_slip_gets_a_suggestion(program, words, advice):
    assert advice in the_error(program.run(*words.split()))


def test_the_version_names_the_libraries(program, emulated):
    lines = succeeded(emulated.run("--version")).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["shardpress", "MPI:", "BLAS:", "CUDA:", "NCCL:"]
    assert all(re.search(r"\d+\.\d+", line) for line in lines)
    without = program.run("--version", environment={"SHARDPRESS_CUDA_MODULE": "absent.so"})
    assert "CUDA: none" in succeeded(without).stdout


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"a": 1e999}', b'{"a": "\xff"}', None])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_no_library_speaks_in_an_error(program, llama_bf16, tmp_path, name, content):
    source = shutil.copytree(llama_bf16, tmp_path / "model")
    (source / name).unlink()
    if content is None:
        (source / name).mkdir()
    else:
        (source / name).write_bytes(content)
    message = program.refusal(source, "fp8")
    assert name in message
    assert not re.search(r"exception|std::|filesystem error|parse_error", message)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("adapter_config.json", lambda file: file.write_text("{}"), "holds an adapter"),
        ("config.json", lambda file: file.symlink_to("../blobs/1"), "is a link to ../blobs/1"),
        ("a.gguf", lambda file: file.write_bytes(b"GGUF\3" + bytes(30)), "general.architecture"),
    ],
)
def test_what_is_no_checkpoint_is_named(program, tmp_path, name, make, cause):
    make(tmp_path / name)
    source = tmp_path / name if name.endswith(".gguf") else tmp_path
    assert cause in the_error(program.run("inspect", source))


def test_a_terminal_gets_no_control_characters(program, tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        save_file({"\x1b[2Jweight": torch.full((2, 2), value)}, tmp_path / name)
    for words in (["inspect", tmp_path / "a"], ["diff", tmp_path / "a", tmp_path / "b"]):
        assert "?[2Jweight" in program.run(*words).stdout
