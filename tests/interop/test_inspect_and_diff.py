"""inspect and diff, against figures that torch computes."""

import re

import pytest
import torch
from safetensors.torch import save_file

import judge
from program import succeeded, the_error
from tiny_models import decoder_config, read_tensors, write_checkpoint, write_model
from tools import convert, inspect


@pytest.fixture(scope="module")
def compressed(program, llama_bf16):
    job = {"prune": {"method": "magnitude", "pattern": "2:4"}, "quantize": {"scheme": "W4A16"}}
    return program.compress(llama_bf16, job)


@pytest.fixture(scope="module")
def large_pair(tmp_path_factory):
    """Two checkpoints whose one matrix is read in three pieces."""
    folder = tmp_path_factory.mktemp("large")
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(2500, 1000, generator=generator).relu()
    tensors = {"a": a, "b": a.bfloat16()}
    return {n: (write_checkpoint(folder / n, {}, {"w": w}), w.double()) for n, w in tensors.items()}


def test_inspect_accounts_for_every_tensor(program, llama_bf16, compressed):
    result = inspect(program, compressed)
    tensors = {tensor["name"]: tensor for tensor in result["tensors"]}
    dense, stored = read_tensors(llama_bf16), read_tensors(compressed)
    assert {n: t["shape"] for n, t in tensors.items()} == {n: [*t.shape] for n, t in dense.items()}
    assert sorted(name for tensor in tensors.values() for name in tensor["stored"]) == sorted(
        stored
    )
    assert result["bytes"] == sum(tensor.nbytes for tensor in stored.values())
    assert result["weights"] == sum(tensor.numel() for tensor in dense.values())

    for name, weight in judge.weights_of(compressed).items():
        found = tensors[f"{name}.weight"]
        assert found["sparsity"] == (weight == 0).double().mean().item()
        assert found["two_of_four"]
        # A BF16 scale for 128 codes, and two 64-bit extents.
        assert found["bits_per_weight"] == pytest.approx(4 + 16 / 128 + 128 / weight.numel())
    assert not tensors["lm_head.weight"]["two_of_four"]
    counts = {storage: scheme["tensors"] for storage, scheme in result["schemes"].items()}
    assert counts == {"int4, groups of 128": 14, "BF16": len(dense) - 14}


def test_inspect_prints_a_line_for_each_kind_of_tensor(program, compressed):
    result = succeeded(program.run("inspect", compressed))
    line = (
        r"model.layers.\*.mlp.down_proj.weight +\[128, 384\] +int4, groups of 128 +2 .* 4.13 .*2:4"
    )
    assert re.search(line, result.stdout)
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("quantize", "degrees"),
    [
        # 12 heads, of which 6 for keys; 4 neither divides 6 nor is a multiple of it.
        (None, [1, 2, 3, 6, 12]),
        # o_proj and down_proj both have 384 columns.
        ({"scheme": "W4A16", "group_size": 64}, [1, 2, 3, 6]),
        ({"scheme": "W4A16", "group_size": 128}, [1, 3]),
        # The 192 rows of k_proj are a block and a half.
        ({"scheme": "FP8_BLOCK"}, [1]),
    ],
    ids=str,
)
def test_serving_degrees(program, tmp_path, quantize, degrees):
    sizes = {"hidden_size": 384, "intermediate_size": 384, "num_hidden_layers": 1}
    config = decoder_config(num_attention_heads=12, num_key_value_heads=6, **sizes)
    model = write_model(tmp_path / "model", config, torch.bfloat16)
    if quantize:
        model = program.compress(model, {"quantize": quantize})
    assert inspect(program, model)["serving_degrees"] == degrees


def test_large_tensors_give_the_same_figures_on_any_ranks(program, large_pair):
    (a, a_values), (b, b_values) = large_pair.values()
    found = inspect(program, a)
    assert found["sparsity"] == (a_values == 0).double().mean().item()
    assert found["serving_degrees"] is None
    assert inspect(program, a, ranks=3) == found

    error = a_values - b_values
    expected = (
        f"w: {error.count_nonzero()} of 2500000 values differ, by at most {error.abs().max():.6g}; "
        f"relative error {error.norm() / a_values.norm():.6g}\n1 tensor: 1 different, 0 equal\n"
    )
    for ranks in (1, 2, 5):
        result = program.run("diff", a, b, ranks=ranks)
        assert (result.returncode, result.stdout) == (1, expected)


def test_diff_sees_through_formats(program, llama_bf16, compressed):
    widened = convert(program, compressed, "hf", "--dtype", "float32")
    same = succeeded(program.run("diff", compressed, widened))
    assert same.stdout == "29 tensors: 0 different, 29 equal (29 of those stored in another way)\n"
    other = program.run("diff", llama_bf16, compressed)
    assert other.returncode == 1
    assert other.stdout.endswith("29 tensors: 14 different, 15 equal\n")


def test_diff_names_each_kind_of_difference(program, tmp_path):
    nan, ids = torch.nan, torch.arange(4)
    a = {"same": torch.tensor([nan, 0.0, torch.inf]), "nan": torch.ones(2), "gone": torch.ones(1)}
    b = {
        "same": torch.tensor([nan, -0.0, torch.inf]),
        "nan": torch.tensor([1, nan]),
        "new": ids + 1,
    }
    a |= {"ids": ids, "shape": torch.ones(2, 3), "type": ids.int()}
    b |= {"ids": ids.clamp(max=1), "shape": torch.ones(3, 2), "type": ids.float()}
    folders = [write_checkpoint(tmp_path / n, {}, t) for n, t in (("a", a), ("b", b))]
    result = program.run("diff", *folders)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "gone: only in A",
        "ids: 2 of 4 values differ",
        "nan: 1 of 2 values differ; 1 not finite",
        "new: only in B",
        "shape: shape [2, 3] in A, [3, 2] in B",
        "type: type I32 in A, F32 in B",
        "7 tensors: 6 different, 1 equal",
    ]
    assert inspect(program, folders[1])["non_finite"] == 3
    assert "no such folder" in the_error(program.run("diff", folders[0], tmp_path / "c"))


def test_diff_compares_activation_scales_only_if_both_have_them(program, llama_bf16, calibration):
    job = {"quantize": {"scheme": "FP8"}}
    a = program.compress(llama_bf16, job, calibration)
    b = program.compress(llama_bf16, job | {"calibration": {"length": 13}}, calibration)
    lines = program.run("diff", a, b).stdout.splitlines()[:-1]
    assert lines
    assert all(".input_scale: 1 of 1 values differ" in line for line in lines)
    assert (
        "skipped 14 scales" in succeeded(program.run("diff", a, convert(program, a, "hf"))).stdout
    )


def test_a_file_needs_no_config(program, tmp_path):
    save_file({"w": torch.eye(4)}, tmp_path / "lone.safetensors")
    found = inspect(program, tmp_path / "lone.safetensors")
    assert (found["sparsity"], found["bits_per_weight"], found["two_of_four"]) == (0.75, 32, True)
