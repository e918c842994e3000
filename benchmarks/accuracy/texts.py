"""The token ids that all entries are calibrated and scored on."""

import os
import sys
import sysconfig
from argparse import Namespace
from pathlib import Path

from accuracy.records import digest
from children import find_model, output_of, say, write_token_ids
from programs import HERE, cpu_environment

CODE_MODULES = (
    "argparse", "ast", "configparser", "dataclasses", "difflib", "fractions", "ftplib", "heapq",
    "ipaddress", "pickle", "random", "shutil", "statistics", "subprocess", "tarfile", "threading",
)  # fmt: skip
CHAT_TOKENS = 6144


def write_source_code(output: Path) -> None:
    """Writes text of another kind than prose, which is the same for one release of Python."""
    library = Path(sysconfig.get_path("stdlib"))
    output.write_bytes(b"".join((library / f"{name}.py").read_bytes() for name in CODE_MODULES))


def write_chats(model: Path, options: Namespace, folder: Path) -> Path:
    """Returns a text of another model's answers, which takes minutes to write and so is kept."""
    answering = find_model(options.chat_model)
    name = digest([answering / "config.json", model / "tokenizer.json", HERE / "answers.py"])
    text = folder / f"chat-{name}.txt"
    if not text.exists():
        say(f"letting {options.chat_model} answer")
        command: list[str | Path] = [sys.executable, HERE / "answers.py", answering, model, text]
        output_of(command, cpu_environment(len(options.cores)))
    return text


def token_ids(model: Path, text: Path, windows: int, length: int, folder: Path) -> Path:
    """Returns a file of windows spread over `text`, whose name changes with them or the model."""
    unnamed = folder / f"{os.getpid()}.unfinished"
    write_token_ids(model, text, unnamed, f"--windows={windows}", f"--length={length}", "--spread")
    name = digest([unnamed, model / "config.json", *sorted(model.glob("*.safetensors"))])
    return unnamed.replace(folder / f"{name}.jsonl")


def prepare_texts(model: Path, options: Namespace) -> tuple[Path, dict[str, Path]]:
    """Returns the calibration ids, and the test ids by title, those of the main text first."""
    folder = options.output / "ids"
    folder.mkdir(parents=True, exist_ok=True)
    code = folder / "source-code.txt"
    write_source_code(code)
    texts = [("test text", options.test_text, options.windows)]
    texts += [("source code", code, options.other_windows)]
    if options.chat_model:
        windows = min(options.other_windows, max(1, CHAT_TOKENS // options.test_length))
        texts += [("chat", write_chats(model, options, folder), windows)]
    texts += [(str(path), path, options.other_windows) for path in options.other_text]
    tests = {
        title: token_ids(model, text, windows, options.test_length, folder)
        for title, text, windows in texts
    }
    return token_ids(
        model, options.calibration_text, options.samples, options.length, folder
    ), tests
