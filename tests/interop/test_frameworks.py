"""Paddle and MindSpore as judges, and very large files. scripts/outside-checks.sh runs these."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import chatglm
from formats import as_plain, assert_same_tensors, convert
from mixtures import released_tensors
from paddle_layout import CONFIG, as_paddle, from_numpy, read_shards, to_numpy
from program import run, succeeded
from tiny_models import read_tensors, write_checkpoint

FRAMEWORKS = Path(sys.prefix) / "frameworks"
pytestmark = pytest.mark.skipif(
    not (FRAMEWORKS.exists() and os.environ.get("SHARDPRESS_SLOW_TESTS")),
    reason="it needs Paddle and MindSpore, and minutes; run scripts/outside-checks.sh",
)


def outside(folder, code, *arguments, tensors=None):
    """Runs code with the frameworks, in which `given` holds the tensors. Returns its `result`."""
    np.savez(folder / "given.npz", **to_numpy(tensors or {}))
    script = f"import sys, numpy as np\ngiven = dict(np.load('given.npz'))\nresult = {{}}\n{code}\n"
    command = [sys.executable, "-c", script + "np.savez('result.npz', **result)", *arguments]
    succeeded(run(command, environment={"PYTHONPATH": str(FRAMEWORKS)}, cwd=folder))
    return from_numpy(dict(np.load(folder / "result.npz")))


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [8, 4])
def test_integers_equal_paddles_own(program, tmp_path, dtype, bits):
    config = CONFIG | {"hidden_size": 512, "intermediate_size": 2560}
    tensors = released_tensors(config, dtype)
    output = program.compress(
        write_checkpoint(tmp_path / "model", config, tensors),
        f"paddle-int{bits}",
        flags=["--set", "format_options.names=early"],
    )
    code = """
import paddle
for name, array in given.items():
    parts = paddle.nn.quant.weight_quantize(paddle.to_tensor(array), algo=sys.argv[1], arch=80)
    result[name + ".quant_weight"], result[name + ".quant_scale"] = (p.numpy() for p in parts)"""
    weights = {name: each for name, each in as_paddle(tensors).items() if "_proj" in name}
    expected = outside(tmp_path, code, f"weight_only_int{bits}", tensors=weights)
    assert_same_tensors({n: t for n, t in read_shards(output).items() if "_proj" in n}, expected)


def test_paddle_reads_ours_and_we_read_paddles(program, tmp_path):
    tensors = released_tensors(CONFIG, torch.bfloat16)
    source = write_checkpoint(tmp_path / "model", CONFIG, tensors)
    ours = program.compress(source, "paddle-int8-fp8", flags=["--set", "format=pdparams"])
    code = """
import paddle
result = {name: tensor.numpy() for name, tensor in paddle.load(sys.argv[1]).items()}
for protocol in (2, 4):
    state = {name: paddle.to_tensor(array) for name, array in given.items()}
    paddle.save(state, f"model/{protocol}.pdparams", protocol=protocol)"""
    found = outside(tmp_path, code, ours / "model_state.pdparams", tensors=as_paddle(tensors))
    assert_same_tensors(found, read_shards(program.compress(source, "paddle-int8-fp8")))
    for protocol in (2, 4):
        assert_same_tensors(as_plain(program, source / f"{protocol}.pdparams"), tensors)


THROUGH_MINDSPORE = """
import mindspore as ms
loaded = ms.load_checkpoint(sys.argv[1], crc_check=True)
result = {name: value.asnumpy() for name, value in loaded.items() if value.dtype != ms.bfloat16}
listed = [{"name": name, "data": value} for name, value in loaded.items()]
ms.save_checkpoint(listed, "theirs.ckpt", crc_check=True, append_dict={"note": "text"})"""


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mindspore_reads_ours_and_we_read_mindspores(program, tmp_path, dtype):
    source = chatglm.write_chatglm(tmp_path / "model")
    ours = convert(
        program, source, "mindspore", "--option", "crc=true", "--dtype", dtype, name="a.ckpt"
    )
    expected = {
        name.replace("word_embeddings.weight", "embedding_table"): tensor.to(getattr(torch, dtype))
        for name, tensor in read_tensors(source).items()
    }
    assert_same_tensors(
        outside(tmp_path, THROUGH_MINDSPORE, ours), expected if dtype == "float16" else {}
    )
    assert_same_tensors(as_plain(program, tmp_path / "theirs.ckpt"), expected)


def test_a_tensor_over_512_mib_goes_through_mindspore_and_back(program, scratch):
    tensors = {"large": torch.rand(16385, 8192), "small": torch.rand(3)}
    source = write_checkpoint(scratch / "model", {}, tensors)
    succeeded(
        program.run(
            "convert", source, scratch / "a.ckpt", "--to", "mindspore", "--option", "crc=true"
        )
    )
    assert_same_tensors(outside(scratch, THROUGH_MINDSPORE, "a.ckpt"), tensors)
    succeeded(program.run("diff", source, scratch / "theirs.ckpt"))


def test_a_file_over_4_gib_goes_through_pytorch_and_back(program, scratch):
    # One entry is over 4 GiB, and the next starts beyond that.
    tensors = {"large": torch.arange(2**30 + 8, dtype=torch.int32), "small": torch.rand(3)}
    theirs, ours = scratch / "theirs.pth", scratch / "ours.pth"
    torch.save(tensors, theirs)
    succeeded(program.run("convert", theirs, ours, "--to", "torch"))
    assert zipfile.ZipFile(ours).testzip() is None
    found = torch.load(ours, weights_only=True, mmap=True)
    assert all(torch.equal(found[name], tensor) for name, tensor in tensors.items())
    succeeded(program.run("diff", theirs, ours))
