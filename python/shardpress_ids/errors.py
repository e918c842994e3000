"""The helper's errors, each with a remedy."""

import importlib
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

INSTALL = "pip install transformers jinja2 datasets sentencepiece protobuf"
ROW_FORM = (
    'a row must hold "text": "...", "input_ids": [...] or "messages": [{"role": "user", '
    '"content": "..."}, ...]; --column names another key'
)


class InputError(Exception):
    def __init__(self, where: object, cause: str, remedy: str) -> None:
        super().__init__(f"{where}: {cause}\n  remedy: {remedy}")


class RowError(Exception):
    """Holds the rest of a sentence that begins with the row's place."""


def need(module: str, install: str = INSTALL) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # A distribution's own Python lets pip install nothing.
        is_managed = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
        if is_managed and sys.prefix == sys.base_prefix:
            folder = "~/.venvs/shardpress"
            install = f"python3 -m venv {folder} && . {folder}/bin/activate && {install}"
        raise InputError(
            sys.executable, f"lacks {module.split('.')[0]}", f"run `{install}`"
        ) from error
