"""The libraries in which models are released, and what every released layout must do."""

import importlib
import sys
import types
from pathlib import Path

import pytest

from program import assert_same_checkpoint, succeeded
from tiny_models import read_json, read_tensors
from tools import assert_same_tensors, convert

RELEASE_PEER = Path(sys.prefix) / "release-peer"
ANY_ENGINE = ("--engine", "any")


def import_peer(name):
    """Imports a module without running its packages, which need older releases of transformers."""
    if not RELEASE_PEER.is_dir():
        pytest.skip(f"the makers' libraries are not installed in {RELEASE_PEER}")
    parts = name.split(".")
    for count in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:count]))
        package.__path__ = [str(RELEASE_PEER.joinpath(*parts[:count]))]
        sys.modules.setdefault(package.__name__, package)
    # Only for the moment, so that no other test finds them.
    sys.path.append(str(RELEASE_PEER))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(RELEASE_PEER))


def assert_decodes_to(program, source, twin, ranks=1):
    """`convert` writes the dense twin, with its config, and `diff` finds them equal."""
    output = convert(program, source, "hf", ranks=ranks)
    assert_same_tensors(read_tensors(output), read_tensors(twin))
    assert read_json(output / "config.json") == read_json(twin / "config.json")
    succeeded(program.run("diff", source, twin))
    return output


def assert_compresses_as(program, source, twin, job, data=None, ranks=2):
    """Several ranks make of the source what one makes of its dense twin."""
    output = program.compress(source, job, data, ANY_ENGINE, ranks=ranks)
    assert_same_checkpoint(output, program.compress(twin, job, data, ANY_ENGINE))
    return output
