"""AWQ and SmoothQuant leave the function of a model alone, and make it easier to quantize."""

import pytest
import torch

import judge
from program import modules_of
from tiny_models import (
    decoder_config,
    gpt2_config,
    random_rows,
    random_tensors,
    read_rows,
    read_tensors,
    same_bytes,
    write_checkpoint,
    write_model,
)

CONFIGS = {
    "biases": decoder_config(attention_bias=True, mlp_bias=True),
    "one-kv-head": decoder_config("Qwen3", num_key_value_heads=1, head_dim=32),
    "gpt2": gpt2_config(),
}


@pytest.mark.parametrize("method", ["awq", "smoothquant"])
@pytest.mark.parametrize("name", CONFIGS)
def test_smoothing_alone_changes_no_logit(program, calibration, tmp_path, name, method):
    source = write_model(tmp_path / "model", CONFIGS[name])
    output = program.compress(source, {"smooth": {"method": method}}, calibration, ranks=3)
    rows = random_rows([60, 9], seed=5)
    before, after = (judge.logits(judge.load(each), rows) for each in (source, output))
    error = judge.token_errors(torch.cat(after), before).max().item()
    print(f"logit error {error:.1e}")
    assert error < 1e-5

    report, dense, written = modules_of(output), read_tensors(source), read_tensors(output)
    smoothed = [module for module, entry in report.items() if entry["smoothing"]]
    # GPT-2's last layer reads a nonlinearity, and AWQ may find nothing to gain.
    assert len(smoothed) >= len(report) * (0.75 if method == "smoothquant" else 0.5)
    assert not any(same_bytes(dense[f"{m}.weight"], written[f"{m}.weight"]) for m in smoothed)


def test_smoothquant_balances_inputs_against_weights(program, llama, calibration, dense_inputs):
    job = {"smooth": {"method": "smoothquant", "strength": 0.7}}
    dense, written = read_tensors(llama), read_tensors(program.compress(llama, job, calibration))

    def assert_factors(found, inputs, weights):
        expected = inputs.abs().amax(0) ** 0.7 / weights.abs().amax(0) ** 0.3
        torch.testing.assert_close(found, (expected / expected.log().mean().exp()).float())

    def ratio(name):
        return dense[f"model.layers.1.{name}"] / written[f"model.layers.1.{name}"]

    first_half = [dense[f"model.layers.1.mlp.{name}_proj.weight"] for name in ("gate", "up")]
    seen = dense_inputs["model.layers.1.mlp.up_proj"]
    assert_factors(ratio("post_attention_layernorm.weight"), seen, torch.cat(first_half))

    def by_value_row(columns):
        """Two query heads read each head of values."""
        return columns.reshape(-1, 2, 2, 32).transpose(1, 2).reshape(-1, 64)

    name = "model.layers.1.self_attn.o_proj"
    factors = ratio("self_attn.v_proj.bias")
    assert_factors(factors, by_value_row(dense_inputs[name]), by_value_row(dense[f"{name}.weight"]))


@pytest.mark.parametrize("base", ["ratio", "input", "both"])
def test_awq_takes_a_power_of_its_base(program, llama, calibration, dense_inputs, base):
    output = program.compress(llama, {"smooth": {"base": base}}, calibration, ranks=2)
    dense, written, report = read_tensors(llama), read_tensors(output), modules_of(output)
    fitting = []
    for module, entry in report.items():
        if not (module.endswith("up_proj") and entry["smoothing"]):
            continue
        block = module.removesuffix(".mlp.up_proj")
        norm = f"{block}.post_attention_layernorm.weight"
        weights = torch.cat([dense[f"{block}.mlp.{name}_proj.weight"] for name in ("gate", "up")])
        inputs = dense_inputs[module].norm(dim=0).float()
        for name, values in {"ratio": inputs / weights.norm(dim=0), "input": inputs}.items():
            factors = values ** entry["smoothing"]
            if torch.allclose(
                dense[norm] / written[norm], factors / factors.log().mean().exp(), 1e-4
            ):
                fitting.append(name)
                break
        else:
            pytest.fail(f"the factors of {module} are a power of neither base")
    assert fitting
    assert base == "both" or set(fitting) == {base}


@pytest.fixture(scope="module")
def with_outliers(tmp_path_factory):
    """A few inputs of each norm are 30 times the others, and their weights that much smaller."""
    config = decoder_config(hidden_size=128, intermediate_size=256)
    tensors = random_tensors(config, torch.bfloat16)
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor[::19] *= 30
        elif any(f".{layer}_proj" in name for layer in ("q", "k", "v", "gate", "up")):
            tensor[:, ::19] /= 30
    return write_checkpoint(tmp_path_factory.mktemp("outliers") / "model", config, tensors)


@pytest.mark.parametrize(("method", "scheme"), [("awq", "W4A16"), ("smoothquant", "W8A8")])
def test_smoothing_tames_outliers(program, with_outliers, calibration, method, scheme):
    reference, rows = judge.load(with_outliers), random_rows([100] * 4, seed=5)
    job = {"quantize": {"scheme": scheme}, "calibration": {"held_out": 0.2}}
    plain, smoothed = (
        judge.scores(
            judge.load(program.compress(with_outliers, each, calibration)), rows, reference
        )
        for each in (job, job | {"smooth": {"method": method}})
    )
    assert smoothed["kl"] < plain["kl"] / 2


def test_ignored_layers_and_what_feeds_them_stay(program, llama_bf16, calibration):
    job = {
        "smooth": {"method": "smoothquant"},
        "quantize": {"scheme": "W8A8"},
        "ignore": ["re:.*[qkv]_proj", "re:.*down_proj"],
    }
    output = program.compress(llama_bf16, job, calibration)
    dense, written = read_tensors(llama_bf16), read_tensors(output)
    changed = {
        name.split(".", 3)[3] for name, was in dense.items() if not same_bytes(was, written[name])
    }
    quantized = {"self_attn.o_proj.weight", "mlp.gate_proj.weight", "mlp.up_proj.weight"}
    assert changed == quantized | {"post_attention_layernorm.weight"}
    assert (
        judge.scores(judge.load(output), read_rows(calibration), judge.load(llama_bf16))["kl"]
        < 0.01
    )
