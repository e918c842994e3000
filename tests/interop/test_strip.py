"""`strip` follows the rules of trtllm-prune."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from formats import assert_same_tensors, convert, refusal
from interruptions import fault
from program import assert_same_checkpoint, files_in, succeeded, the_error
from tiny_models import read_json
from trtllm import read_ranks

# Each name, and whether the script empties it.
LAYER = {
    "attention.qkv.weight": True,
    "attention.qkv.bias": False,
    "attention.qkv.weights_scaling_factor": True,
    "attention.qkv.activation_scaling_factor": False,
    "attention.dense.weight": False,
    "attention.proj.weight": True,
    "cross_attention.qkv.weight": True,
    "mlp.fc.weight": True,
    "mlp.fc.weights_scaling_factor_2": True,
    "mlp.fc.per_channel_scale": False,
    "mlp.fc.zero": False,
    "mlp.gate.weight": True,
    "mlp.proj.weight": True,
    "mlp.proj.prequant_scaling_factor": False,
    "mlp.router.weight": False,
    "mlp.shared_expert.fc.weight": False,
    "residual_mlp.fc.weight": True,
}
TYPES = [torch.float16, torch.int8, torch.float8_e4m3fn, torch.float32, torch.bfloat16]
CONFIG = {
    "dtype": "float16",
    "architecture": "DbrxForCausalLM",
    "mapping": {"world_size": 3, "tp_size": 3},
    "others": [1e-05, 10000.0, None, {}, [], "é"],
}


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "model.v1"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=4))
    (folder / "README.md").write_text("Not copied.")
    for rank in range(3):
        tensors = {
            f"transformer.layers.0.{name}": (9 * torch.rand(3, 5)).to(TYPES[i % len(TYPES)])
            for i, name in enumerate(LAYER)
        }
        save_file(tensors, folder / f"rank{rank}.safetensors", {"lost": "yes"})
    return folder


@pytest.mark.parametrize("flags", [[], ["--prune_all"]], ids=["default", "all"])
def test_the_scripts_rules(program, checkpoint, flags):
    result = succeeded(program.run("strip", "--checkpoint_dir", f"{checkpoint}/", *flags))
    assert "warning" not in result.stderr
    output = checkpoint.with_name("model.v1.pruned")
    assert (output / "config.json").read_text() == json.dumps(CONFIG | {"is_pruned": True})
    assert not (output / "README.md").exists()
    assert safe_open(output / "rank0.safetensors", "pt").metadata() is None
    for found, source in zip(read_ranks(output), read_ranks(checkpoint), strict=True):
        for name, tensor in source.items():
            if flags or LAYER[name.removeprefix("transformer.layers.0.")]:
                source[name] = torch.empty(0, dtype=tensor.dtype)
        assert_same_tensors(found, source)

    other = checkpoint.with_name("other")
    succeeded(
        program.run("strip", "--checkpoint_dir", checkpoint, "--out_dir", other, *flags, ranks=2)
    )
    assert_same_checkpoint(other, output)
    succeeded(program.run("verify", other))
    assert "stripped" in refusal(program, other, "hf")


def test_stripped_bytes_are_never_read(program, build, llama, tmp_path):
    source, log = convert(program, llama, "trtllm"), tmp_path / "reads"
    environment = fault(build, "none", "none", "none") | {"IO_LOG": str(log)}
    succeeded(program.run("strip", "--checkpoint_dir", source, environment=environment))
    read = sum(int(line.split()[-1]) for line in log.read_text().splitlines())
    kept = source.with_name("output.pruned") / "rank0.safetensors"
    assert read < kept.stat().st_size + 1000 < (source / "rank0.safetensors").stat().st_size / 2


def test_an_output_is_replaced_only_on_request(program, checkpoint):
    command = ["strip", "--checkpoint_dir", checkpoint]
    succeeded(program.run(*command))
    output = checkpoint.with_name("model.v1.pruned")
    before = files_in(output)
    assert "--overwrite" in the_error(program.run(*command, "--prune_all"))
    assert files_in(output) == before
    succeeded(program.run(*command, "--prune_all", "--overwrite"))
    assert all(tensor.shape == (0,) for tensor in read_ranks(output)[0].values())
    assert "overlaps" in the_error(program.run(*command, "--out_dir", checkpoint, "--overwrite"))


def test_an_unfamiliar_architecture_warns_and_bad_input_is_refused(program, checkpoint, llama):
    command = ["strip", "--checkpoint_dir", checkpoint, "--out_dir"]
    config = read_json(checkpoint / "config.json") | {"architecture": "NewForCausalLM"}
    (checkpoint / "config.json").write_text(json.dumps(config))
    assert "NewForCausalLM" in succeeded(program.run(*command, program.fresh_path("out"))).stderr

    output = program.fresh_path("out")
    (checkpoint / "rank2.safetensors").unlink()
    assert "rank2.safetensors: is missing" in the_error(program.run(*command, output))
    assert "architecture" in the_error(
        program.run("strip", "--checkpoint_dir", llama, "--out_dir", output)
    )
    assert "--checkpoint_dir" in the_error(program.run("strip"))
    assert not output.exists()
