"""Turns Python's models, jobs and data into what the program's command line takes."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardpress._program import InputError

Name = str | os.PathLike[str]
#: A recipe's name, a job file, llm-compressor's recipe.yaml, or a job's keys.
Job = Name | Mapping[str, Any]
#: A file or folder; or texts, chats, lists of token ids or rows, as in a `datasets.Dataset`.
Data = Name | Iterable[Any]

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Other frameworks' copies of the weights, and the traces of training.
UNREAD_FILES = ["*.onnx*", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.pth"]
UNREAD_FOLDERS = ["onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*", "runs/*"]


def is_hub_name(model: str) -> bool:
    """A mistyped out/w4 is not asked of the hub, where it could name a stranger's model."""
    return bool(HUB_NAME.fullmatch(model)) and not Path(model.partition("/")[0]).exists()


def local_model(model: Name) -> str:
    """Downloads a model that is given by its name on the hub, unless the cache has it."""
    if not isinstance(model, str) or not is_hub_name(model):
        return str(Path(model).expanduser().absolute())
    from huggingface_hub import snapshot_download

    def download(*skipped: str) -> Path:
        patterns = [*UNREAD_FILES, *UNREAD_FOLDERS, *skipped]
        return Path(snapshot_download(model, ignore_patterns=patterns))

    try:
        folder = download("*.bin", "consolidated*")
        if not any(folder.glob("*.safetensors")):
            download()
    except Exception as error:  # The hub's client has many kinds, and so has its HTTP library.
        cause = f"{model}: is no folder, and cannot be downloaded ({type(error).__name__})"
        remedy = "check the name and the network; for a gated model, run `hf auth login`"
        raise InputError(cause, remedy) from error
    return model


def setting(key: str, value: object) -> list[str]:
    return ["--set", f"{key}={json.dumps(value, default=os.fspath)}"]


def job_arguments(job: Job | None, settings: Mapping[str, Any] | None) -> list[str]:
    words = ["--job", os.fspath(job)] if isinstance(job, str | os.PathLike) else []
    for keys in (job, settings):
        for key, value in keys.items() if isinstance(keys, Mapping) else ():
            words += setting(key, value)
    return words


def as_plain(value: Any) -> Any:
    """Arrays and tensors become lists. A column of pictures or dates is never read."""
    return value.tolist() if hasattr(value, "tolist") else None


def as_row(item: Any, place: str) -> Mapping[str, Any]:
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, Mapping):
        return dict(item)
    items = as_plain(item) or item
    if not isinstance(items, list | tuple):
        remedy = "give a text, a list of messages, a list of token ids, or a row with such a column"
        raise InputError(f"{place} is of type {type(item).__name__}", remedy)
    return {"messages" if items and isinstance(items[0], Mapping) else "input_ids": items}


def names_file(item: object) -> bool:
    # pathlib would raise an error for a text that is too long to be a name.
    return isinstance(item, str) and os.path.isfile(item)  # noqa: PTH113


def rows_of(data: Iterable[Any], name: str) -> Iterator[Mapping[str, Any]]:
    # Iterating over a mapping or a data frame would give names, which would pass for texts.
    if isinstance(data, Mapping):
        cause = f"{name}: is a mapping with the keys {', '.join(map(str, data))}"
        raise InputError(cause, 'give one of its values, such as data["train"]')
    if isinstance(data, io.IOBase):
        raise InputError(f"{name}: is an open file", "give its path")
    if isinstance(data, list | tuple) and data and all(map(names_file, data)):
        remedy = "give one file, or the folder that holds them"
        raise InputError(f"{name}: is a list of files, whose names would pass for texts", remedy)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        data = data.to_dict("records")  # type: ignore[attr-defined]
    return (as_row(item, f"{name}: item {number}") for number, item in enumerate(data, start=1))


def data_file(data: Data, name: str, folder: str) -> str:
    """Writes data from memory to a file in the folder, with a line for each item."""
    if isinstance(data, str | os.PathLike):
        return str(Path(data).expanduser())
    path = Path(folder, f"{name}.jsonl")
    with path.open("w", encoding="ascii") as file:
        file.writelines(json.dumps(row, default=as_plain) + "\n" for row in rows_of(data, name))
    return str(path)
