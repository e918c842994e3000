"""PyTorch reads our files, and we read PyTorch's."""

import argparse
import fcntl
import os
import zipfile

import numpy as np
import pytest
import torch

from formats import as_plain, assert_same_tensors, convert, refusal
from interruptions import Job, fault
from mixtures import GPTQ, MIXTRAL, write_fused
from program import assert_same_checkpoint, report_of, succeeded, the_error
from tiny_models import read_json, read_tensors, write_json

LEGACY = {"_use_new_zipfile_serialization": False}
CONTAINERS = pytest.mark.parametrize(
    "options", [{}, LEGACY, {"pickle_protocol": 4}], ids=["zip", "legacy", "protocol 4"]
)


def of_every_type(*more):
    types = [
        torch.float64,
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.complex64,
        torch.bool,
    ]
    types += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, *more]
    return {str(dtype): (torch.arange(12).reshape(3, 4) % 5).to(dtype) for dtype in types}


def saved(folder, content, name="weights.pth", **options):
    torch.save(content, folder / name, **options)
    return folder / name


@CONTAINERS
def test_types_views_and_tied_storage(program, tmp_path, options):
    x, large = torch.rand(6, 8), torch.rand(1500, 6000)
    marked = torch.nn.Parameter(x + 1)
    marked.note = "An attribute of its own."
    tensors = of_every_type(*[] if options is LEGACY else [torch.float8_e4m3fn, torch.uint16]) | {
        "x": x,
        "tied": x,
        "transposed": x.T,
        "window": x[1:3, 2:5],
        "repeated": x[2].expand(4, 8),
        "permuted": x.reshape(2, 3, 8).permute(2, 0, 1),
        "scalar": x[3, 3],
        "empty": x[:0],
        "parameter": torch.nn.Parameter(x),
        "marked é": marked,
        "two bands": large.T,
        "far apart": large[:, ::1000],
    }
    found = as_plain(program, saved(tmp_path, tensors, **options), ranks=2)
    assert_same_tensors(found, {name: tensor.detach() for name, tensor in tensors.items()})


def as_bins(source, folder, shards, turn=False, **options):
    folder.mkdir()
    write_json(folder / "config.json", read_json(source / "config.json"))
    tensors = read_tensors(source)
    if turn:
        tensors = {n: t.mT.contiguous().mT if t.ndim > 1 else t for n, t in tensors.items()}
    if shards == 1:
        return saved(folder, tensors, "pytorch_model.bin", **options).parent
    places = {name: f"pytorch_model-{i % shards}.bin" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        saved(folder, {n: t for n, t in tensors.items() if places[n] == file}, file, **options)
    return write_json(folder / "pytorch_model.bin.index.json", {"weight_map": places}).parent


@pytest.mark.parametrize(("shards", "options"), [(1, {"turn": True}), (3, LEGACY)])
def test_every_command_takes_them(program, llama, calibration, tmp_path, shards, options):
    source = as_bins(llama, tmp_path / "model", shards, **options)
    for job, data in [("fp8", None), (GPTQ, calibration)]:
        found = program.compress(source, job, data, ranks=2)
        assert_same_checkpoint(found, program.compress(llama, job, data))
    assert program.evaluate(source, calibration) == program.evaluate(llama, calibration)
    succeeded(program.run("diff", source, llama))
    assert program.run("inspect", source).stdout == succeeded(program.run("inspect", llama)).stdout
    succeeded(program.run("plan", source, "--job", "fp8"))


def test_fused_experts_resume_and_a_change_is_noticed(program, build, calibration, tmp_path):
    fused = write_fused(tmp_path / "fused", MIXTRAL)
    job = Job(program, build, as_bins(fused, tmp_path / "model", 1), GPTQ, calibration)
    job.kill_at_shard(3)
    tensors = read_tensors(fused)
    changed = tensors | {
        "model.layers.0.mlp.experts.down_proj": tensors["model.layers.1.mlp.experts.down_proj"]
    }
    saved(job.source, changed, "pytorch_model.bin")
    assert "has changed in model.layers.0" in the_error(job.run())
    saved(job.source, tensors, "pytorch_model.bin", **LEGACY)
    assert "resuming" in job.finish(program.compress(fused, GPTQ, calibration)).stderr


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@CONTAINERS
def test_a_training_checkpoint_gives_its_model_and_runs_nothing(program, tmp_path, options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(5, 3)).sum().backward()
    optimizer.step()
    others = [
        argparse.Namespace(a=1.5),
        np.arange(3),
        {1, 2},
        b"x",
        2**70,
        -5,
        MakesAFolder(tmp_path / "made"),
    ]
    content = {
        "others": others,
        "optimizer": optimizer.state_dict(),
        "state_dict": model.state_dict(),
    }
    output = convert(program, saved(tmp_path, content, "last.ckpt", **options), "hf")
    assert_same_tensors(read_tensors(output), model.state_dict())
    assert any('and not "others", "optimizer"' in each for each in report_of(output)["warnings"])
    assert not (tmp_path / "made").exists()


def test_nested_names_are_joined(program, tmp_path):
    x = torch.rand(2)
    found = as_plain(program, saved(tmp_path, {"a": {"b": x, 3: [x, x]}, "step": 7}))
    assert sorted(found) == ["a.3.0", "a.3.1", "a.b"]


@pytest.mark.parametrize("mmap", [False, True])
def test_pytorch_reads_ours(program, tmp_path, mmap):
    tensors = of_every_type(torch.float8_e4m3fn, torch.uint32)
    tensors |= {"scalar é": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    output = convert(program, saved(tmp_path, tensors), "torch", name="merged.pth")
    assert zipfile.ZipFile(output).testzip() is None
    assert_same_tensors(torch.load(output, weights_only=True, mmap=mmap), tensors)
    assert [path.name for path in output.parent.iterdir()] == ["merged.pth"]


def test_shards_are_merged_into_the_same_file_on_any_ranks(program, llama_bf16):
    flags = ["--dtype", "float32", "--rename", "model.="]
    one, three = (
        convert(program, llama_bf16, "torch", *flags, name="a.pt", ranks=n) for n in (1, 3)
    )
    assert one.read_bytes() == three.read_bytes()
    expected = {
        name.removeprefix("model."): t.float() for name, t in read_tensors(llama_bf16).items()
    }
    assert_same_tensors(torch.load(one, weights_only=True), expected)


def test_the_file_is_whole_or_absent_and_replaced_only_on_request(program, build, llama, tmp_path):
    output = tmp_path / "merged.pth"
    output.write_text("Old.")
    command = ["convert", llama, output, "--to", "torch"]
    assert "--overwrite" in the_error(program.run(*command))
    full = fault(build, "pwrite", 28, output, first=5)
    assert "No space" in the_error(
        program.run(*command, "--overwrite", environment=full), exit_code=1
    )
    assert output.read_text() == "Old." and list(tmp_path.iterdir()) == [output]
    with (tmp_path / "merged.pth.incomplete").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another job" in the_error(program.run(*command, "--overwrite"))
    succeeded(program.run(*command, "--overwrite"))
    assert "part of the source" in the_error(
        program.run("convert", output, *command[2:], "--overwrite")
    )
    assert_same_tensors(torch.load(output, weights_only=True), read_tensors(llama))


def repacked(path, method=zipfile.ZIP_STORED, change=lambda name, data: data):
    with zipfile.ZipFile(path) as old:
        entries = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", method) as new:
        for name, data in entries.items():
            new.writestr(name, change(name, data))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-30])


def encrypted(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + 8] |= 1
    path.write_bytes(data)


def script(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("weights/constants.pkl", b"\x80\x02).")


def containing_itself(path):
    content = {}
    content[""] = content
    torch.save(content, path)


DAMAGE = {
    "no directory": cut_short,
    "is truncated": lambda path: (
        torch.save({"w": torch.ones(99)}, path, **LEGACY),
        cut_short(path),
    ),
    "is encrypted": encrypted,
    "encrypted, damaged, or not": lambda path: path.write_bytes(
        np.random.default_rng(0).bytes(500)
    ),
    "TorchScript": script,
    "compressed entries": lambda path: repacked(path, zipfile.ZIP_DEFLATED),
    "past its storage": lambda path: repacked(
        path, change=lambda n, d: d[:-4] if "data/" in n else d
    ),
    "big-endian": lambda path: repacked(
        path, change=lambda n, d: b"big" if "byteorder" in n else d
    ),
    "no tensors in a dict": lambda path: torch.save(torch.nn.Linear(2, 2), path),
    "no plain tensor": lambda path: torch.save({"w": torch.eye(3).to_sparse()}, path),
    "resolve_neg": lambda path: torch.save({"w": torch._neg_view(torch.ones(2))}, path),
    "ComplexDoubleStorage": lambda path: torch.save(
        {"w": torch.ones(2, dtype=torch.complex128)}, path
    ),
    "128 levels": containing_itself,
    "placeholder": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
}


@pytest.mark.parametrize(("message", "damage"), DAMAGE.items(), ids=DAMAGE)
def test_what_cannot_be_read_is_named(program, tmp_path, message, damage):
    path = saved(tmp_path, {"w": torch.ones(99)})
    damage(path)
    found = refusal(program, path, "hf")
    assert found.startswith(str(path)) and message in found
