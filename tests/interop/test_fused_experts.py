"""Experts that are stored together are compressed one by one, and fused again for transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from loaders import tiny_models as families
from program import Program, assert_same_checkpoint, report_of, succeeded
from tiny_models import read_json, read_tensors, write_checkpoint, write_json
from tools import assert_same_tensors, convert, inspect

Tensors = dict[str, torch.Tensor]
Source = Callable[[str], Path]

ANY = ["--engine", "any"]
W4A16 = {"quantize": {"scheme": "W4A16"}}
FP8 = {"quantize": {"scheme": "FP8_DYNAMIC"}}
PRUNE = {"prune": {"method": "magnitude", "pattern": "2:4"}}

# One for each way of storing, and then other types that share one.
LAYOUTS = ["granitemoe", "gpt_oss", "llama4_text", "step3p7", "gemma4_text+moe"]
OTHERS = ["aria", "dbrx", "granitemoehybrid", "inkling_text", "jetmoe", "llama4", "zaya"]
OTHERS += ["mistral3+mistral4", "qwen3_5_moe+fused", "qwen3_5_moe+fused+mtp", "qwen3_vl_moe"]
FUSED = [*LAYOUTS, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]


@pytest.fixture(scope="module")
def source(tmp_path_factory: pytest.TempPathFactory) -> Source:
    root = tmp_path_factory.mktemp("fused")

    def built(name: str) -> Path:
        if not (root / name).exists():
            families.build(name, root / name)
        return root / name

    return built


def loaded(name: str, folder: Path) -> Tensors:
    """The weights as transformers holds them, which must all come from the files."""
    model, info = families.auto_class(name).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    assert not [key for key in info["unexpected_keys"] if not key.startswith("mtp.")], info
    return dict(model.state_dict())


def error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def is_expert_weight(key: str, tensor: torch.Tensor) -> bool:
    in_mixture = ".experts." in key or "put_linear" in key
    return in_mixture and "bias" not in key and tensor.ndim > 1 and "router" not in key


def decoded_fp8(tensors: Tensors, module: str) -> torch.Tensor:
    return tensors[f"{module}.weight"].float() * tensors[f"{module}.weight_scale"].float()


@pytest.mark.parametrize("name", FUSED)
def test_experts_are_quantized_and_decode_to_the_source(
    program: Program, source: Source, name: str
) -> None:
    output = program.compress(source(name), W4A16, flags=ANY)

    stored = read_tensors(output)
    assert any(".experts.1.down_proj.weight_packed" in key for key in stored)
    left = [key for key, each in stored.items() if each.ndim == 3 and is_expert_weight(key, each)]
    assert all(key.startswith("mtp.") for key in left), left
    succeeded(program.run("verify", output))
    before, after = loaded(name, source(name)), loaded(name, convert(program, output, "hf"))
    for key, expected in before.items():
        if is_expert_weight(key, expected):
            assert 0.05 < error(after[key], expected) < 0.15, key
        elif "bias" in key:
            assert torch.equal(after[key], expected), key


@pytest.mark.parametrize(
    ("name", "module", "up_of", "down_of"),
    [
        # Each as the family's forward pass in transformers takes it from an expert's tensors.
        ("granitemoe", "block_sparse_moe", lambda w: w.chunk(2)[1], lambda w: w),
        ("gpt_oss", "mlp", lambda w: w[:, 1::2].T, lambda w: w.T),
        ("llama4_text", "feed_forward", lambda w: w.chunk(2, dim=1)[1].T, lambda w: w.T),
    ],
)
def test_each_matrix_is_the_projection_that_it_is_named_for(
    program: Program, source: Source, name: str, module: str, up_of: Any, down_of: Any
) -> None:
    stored = read_tensors(program.compress(source(name), FP8, flags=ANY))

    held, experts = loaded(name, source(name)), f"model.layers.1.{module}.experts"
    up, down = up_of(held[f"{experts}.gate_up_proj"][2]), down_of(held[f"{experts}.down_proj"][2])
    assert error(decoded_fp8(stored, f"{experts}.2.up_proj"), up) < 0.04
    assert error(decoded_fp8(stored, f"{experts}.2.down_proj"), down) < 0.04
    if name == "gpt_oss":
        biases = held[f"{experts}.gate_up_proj_bias"][2]
        assert torch.equal(stored[f"{experts}.2.gate_proj.bias"], biases[::2])
        assert torch.equal(stored[f"{experts}.2.up_proj.bias"], biases[1::2])


@pytest.mark.parametrize("name", FUSED)
def test_pruned_experts_keep_their_layout(program: Program, source: Source, name: str) -> None:
    output = program.compress(source(name), PRUNE, flags=ANY)

    assert read_tensors(output).keys() == read_tensors(source(name)).keys()
    before, after = loaded(name, source(name)), loaded(name, output)
    for key, expected in before.items():
        kept = after[key] != 0
        assert torch.equal(after[key][kept], expected[kept]), key
        if is_expert_weight(key, expected):
            assert float(kept.float().mean()) == pytest.approx(0.5, abs=0.001), key


def test_a_pattern_runs_along_the_inputs_of_transposed_experts(
    program: Program, source: Source
) -> None:
    job = PRUNE | {"ignore": [r"re:.*experts\.1\."], "dtype": "float32"}
    output = program.compress(source("gpt_oss"), job, flags=ANY)

    key = "model.layers.0.mlp.experts.gate_up_proj"
    before, after = read_tensors(source("gpt_oss"))[key], read_tensors(output)[key]
    assert torch.equal(after[1], before[1].float())
    assert ((after[0].T.reshape(-1, 4) != 0).sum(1) == 2).all()


def test_a_dense_output_of_split_experts_is_fused_again(program: Program, source: Source) -> None:
    split = program.compress(source("gpt_oss"), W4A16, flags=ANY)
    decoded = convert(program, split, "hf")

    rounded = program.compress(source("gpt_oss"), W4A16 | {"format": "hf"}, flags=ANY)
    torch.testing.assert_close(read_tensors(rounded), read_tensors(decoded), rtol=0, atol=0)
    pruned = [program.compress(each, PRUNE, flags=ANY) for each in (split, decoded)]
    assert_same_tensors(*map(read_tensors, pruned))


def test_masked_experts_are_split_and_come_back(program: Program, source: Source) -> None:
    pruned = program.compress(source("granitemoe"), PRUNE, flags=ANY)
    job = PRUNE | {"format": "sparse-24-bitmask"}
    for masked in (
        program.compress(source("granitemoe"), job, flags=ANY),
        convert(program, pruned, "sparse-24-bitmask"),
    ):
        assert "model.layers.0.block_sparse_moe.experts.0.up_proj.bitmask" in read_tensors(masked)
        assert_same_tensors(read_tensors(convert(program, masked, "hf")), read_tensors(pruned))


def test_an_ignored_block_keeps_its_fused_tensors(program: Program, source: Source) -> None:
    mixture = "model.layers.0.block_sparse_moe"
    job = W4A16 | {"ignore": [f"{mixture}.input_linear", f"{mixture}.output_linear"]}
    stored = read_tensors(program.compress(source("granitemoe"), job, flags=ANY))

    before = read_tensors(source("granitemoe"))
    assert_same_tensors(
        *({k: v for k, v in each.items() if k.startswith(mixture)} for each in (before, stored))
    )
    assert "model.layers.1.block_sparse_moe.experts.0.up_proj.weight_packed" in stored


def test_a_prediction_layers_experts_are_split_on_request(program: Program, source: Source) -> None:
    job = W4A16 | {"include": [r"re:mtp\..*\.experts\."]}
    stored = read_tensors(program.compress(source("qwen3_5_moe+fused+mtp"), job, flags=ANY))
    assert "mtp.layers.0.mlp.experts.1.gate_proj.weight_packed" in stored
    assert "mtp.layers.0.mlp.experts.gate_up_proj" not in stored


def write_experts(folder: Path, model_type: str, experts: Tensors) -> Path:
    """One block, with these tensors in its experts' module."""
    tensors = {f"model.layers.0.mlp.experts.{key}": v.contiguous() for key, v in experts.items()}
    tensors["model.layers.0.self_attn.o_proj.weight"] = torch.ones(128, 128).bfloat16()
    return write_checkpoint(folder, {"model_type": model_type}, tensors)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


@pytest.mark.parametrize(("hidden", "width"), [(128, 128), (256, 128), (384, 128)])
def test_qwen3_vl_is_read_either_way_round(
    program: Program, tmp_path: Path, hidden: int, width: int
) -> None:
    plain = {"gate_up_proj": noise(2, 2 * width, hidden), "down_proj": noise(2, hidden, width)}
    turned = {key: each.mT for key, each in plain.items()}
    one = write_experts(tmp_path / "plain", "qwen3_vl_moe", plain)
    other = write_experts(tmp_path / "turned", "qwen3_vl_moe", turned)

    output = program.compress(other, W4A16, flags=ANY)

    assert_same_checkpoint(output, program.compress(one, W4A16, flags=ANY))
    succeeded(program.run("diff", one, other))
    # transformers takes a square matrix as it is, so only the others can be stored transposed.
    loadable = other if hidden == 384 else one
    assert_same_tensors(read_tensors(convert(program, other, "hf")), read_tensors(loadable))
    pruned = [program.compress(each, PRUNE, flags=ANY) for each in (other, loadable)]
    assert_same_checkpoint(*pruned)


def test_ungated_experts_are_split(program: Program, tmp_path: Path) -> None:
    experts = {"up_proj": noise(2, 256, 128), "down_proj": noise(2, 128, 256)}
    model = write_experts(tmp_path / "model", "nemotron_h", experts)
    stored = read_tensors(program.compress(model, FP8, flags=ANY))
    for key, fused in experts.items():
        assert error(decoded_fp8(stored, f"model.layers.0.mlp.experts.1.{key}"), fused[1]) < 0.04


@pytest.mark.parametrize("job", [W4A16, PRUNE], ids=["split", "fused"])
def test_large_experts_are_read_once_and_alike_on_any_ranks(
    program: Program, tmp_path: Path, job: dict[str, Any]
) -> None:
    """Each matrix has several pieces, which threads make side by side."""
    experts = {"gate_up_proj": noise(2, 1024, 4352), "down_proj": noise(2, 2176, 1024)}
    model = write_experts(tmp_path / "model", "gpt_oss", experts)
    job = job | {"max_shard_size": "2MB"}

    output = program.compress(model, job, flags=[*ANY, "--threads", 1])

    assert_same_checkpoint(
        output, program.compress(model, job, flags=[*ANY, "--threads", 3], ranks=2)
    )
    size = sum(each.nbytes for each in read_tensors(model).values())
    assert report_of(output)["ranks"][0]["weight_bytes_read"] == size
    found = read_tensors(convert(program, output, "hf"))
    for key, expected in experts.items():
        assert error(found[f"model.layers.0.mlp.experts.{key}"], expected) < 0.4


@pytest.mark.parametrize(
    "experts",
    [
        {"w_in": noise(2, 256, 128), "w_out": noise(2, 128, 128)},
        # Transposed, and an unknown type may or may not interleave its gate.
        {"gate_up_proj": noise(2, 128, 512), "down_proj": noise(2, 256, 128)},
    ],
    ids=["names", "orientation"],
)
def test_experts_in_an_unknown_layout_are_refused_unless_ignored(
    program: Program, tmp_path: Path, experts: Tensors
) -> None:
    model = write_experts(tmp_path / "model", "novel", experts)

    message = program.refusal(model, W4A16, flags=ANY)

    assert "model.safetensors" in message and "mlp.experts." in message
    entry = message.split("by adding '")[1].split("'")[0]
    stored = read_tensors(program.compress(model, W4A16 | {"ignore": [entry]}, flags=ANY))
    assert_same_tensors({k: stored[f"model.layers.0.mlp.experts.{k}"] for k in experts}, experts)


def test_an_expert_that_is_stored_twice_is_refused(program: Program, tmp_path: Path) -> None:
    experts = {"down_proj": noise(2, 128, 128), "1.down_proj.weight": noise(128, 128)}
    message = program.refusal(write_experts(tmp_path / "model", "novel", experts), W4A16, flags=ANY)
    assert "both by itself and in" in message


def test_diff_and_inspect_see_single_experts(
    program: Program, source: Source, tmp_path: Path
) -> None:
    output = program.compress(source("gpt_oss"), W4A16, flags=ANY)
    assert inspect(program, output)["weights"] == inspect(program, source("gpt_oss"))["weights"]
    decoded = convert(program, output, "hf")
    succeeded(program.run("diff", decoded, output))

    tensors = read_tensors(decoded)
    tensors["model.layers.1.mlp.experts.gate_up_proj"][3, 5, 7] += 1
    changed = write_checkpoint(tmp_path / "changed", read_json(decoded / "config.json"), tensors)
    lines = program.run("diff", changed, output).stdout.splitlines()
    assert len(lines) == 2
    assert lines[0].startswith("model.layers.1.mlp.experts.3.up_proj.weight: 1 of")


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_that_are_fused_in_block_fp8_are_decoded(
    program: Program, tmp_path: Path, transposed: bool
) -> None:
    stored, decoded = {}, {}
    for key, shape in {"gate_up_proj": (2, 256, 384), "down_proj": (2, 384, 128)}.items():
        codes = noise(*shape).to(torch.float8_e4m3fn)
        scales = noise(2, shape[1] // 128, shape[2] // 128).abs().float()
        stored |= {key: codes, f"{key}_scale_inv": scales}
        spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        decoded[key] = (codes.float() * spread).bfloat16()
    stored = {key: each.mT if transposed else each for key, each in stored.items()}
    model = write_experts(tmp_path / "fp8", "qwen3_vl_moe", stored)
    config = {"model_type": "qwen3_vl_moe", "dtype": "bfloat16"}
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_json(model / "config.json", config | {"quantization_config": fp8})
    twin = write_experts(tmp_path / "decoded", "qwen3_vl_moe", decoded)

    succeeded(program.run("diff", model, twin))
    assert_same_checkpoint(*(program.compress(each, W4A16, flags=ANY) for each in (model, twin)))
