"""Fixtures shared by the end-to-end tests."""

import functools
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("budgets", "chatglm", "formats", "judge", "program", "textbook")
pytest.register_assert_rewrite("makers")

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build() -> Path:
    """The build folder under test: $SHARDPRESS_BUILD, else build/ in the checkout."""
    return Path(os.environ.get("SHARDPRESS_BUILD", CHECKOUT / "build")).resolve()


# The imports below are local so that tests which need no model do not wait for torch.


@pytest.fixture(scope="session")
def program(build, tmp_path_factory):
    from program import Program

    return Program(build, tmp_path_factory)


@pytest.fixture(scope="session")
def emulated(build, tmp_path_factory):
    """The program with the CUDA back end, on emulated GPUs, or on those of SHARDPRESS_TEST_GPUS."""
    from program import Program

    if gpus := os.environ.get("SHARDPRESS_TEST_GPUS"):
        return Program(build, tmp_path_factory, "cuda", {"CUDA_VISIBLE_DEVICES": gpus})
    module = build / "test-bin" / "libshardpress_cuda_emulated.so"
    if not module.exists():
        pytest.skip("this build has no CUDA back end; it needs the CUDA Toolkit and NCCL")
    environment = {
        "SHARDPRESS_CUDA_MODULE": str(module),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
        "EMULATION_CAPABILITY": "80",  # Its smaller workspaces are sooner filled with poison.
    }
    return Program(build, tmp_path_factory, "cuda", environment)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A float32 Llama whose widest matrix spans several of GPTQ's column blocks."""
    from tiny_models import WIDE_LLAMA, write_model

    return write_model(tmp_path_factory.mktemp("llama") / "model", WIDE_LLAMA)


@pytest.fixture(scope="session")
def llama_bf16(tmp_path_factory):
    """The same model in bfloat16, in two shards."""
    import torch

    from tiny_models import WIDE_LLAMA, write_model

    folder = tmp_path_factory.mktemp("llama_bf16") / "model"
    return write_model(folder, WIDE_LLAMA, torch.bfloat16, shards=2)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the float32 model of an entry in family_configs.py, which is written once."""
    from families import write_family

    return functools.cache(
        lambda name: write_family(tmp_path_factory.mktemp("family") / "model", name)
    )


@pytest.fixture(scope="session")
def gguf_source(tmp_path_factory):
    """Gives a model of loaders/gguf_models.py, with any changes to its config."""
    from loaders.gguf_models import build

    return functools.cache(
        lambda name, **changes: build(name, tmp_path_factory.mktemp("gguf") / "model", **changes)
    )


@pytest.fixture(scope="session")
def dense_inputs(llama, calibration):
    """What each linear module of `llama` reads, by transformers."""
    import judge
    from tiny_models import read_rows

    return judge.activations(llama, {}, read_rows(calibration), "dense")


@pytest.fixture(scope="session")
def calibration(tmp_path_factory):
    """Ragged rows of token ids, with more tokens than any test matrix has columns."""
    from tiny_models import random_rows, write_rows

    rows = random_rows([96, 150, 33, 128, 64, 7, 200, 81, 120, 101, 45])
    return write_rows(tmp_path_factory.mktemp("calibration") / "ids.jsonl", rows)
