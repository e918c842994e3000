"""The generator's checkpoints, as transformers sees them."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import generate_model
from generator.families import tensors_of
from generator.shapes import SHAPES
from generator.storage import as_stored

FAMILIES = [name.removeprefix("tiny-") for name in SHAPES if name.startswith("tiny-")]
IDS = torch.arange(256).view(8, 32)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Runs in this process, so that the pools of values are drawn once."""

    def run(shape, *flags, name="model", **settings):
        arguments = [tmp_path / name, "--shape", shape, *flags]
        arguments += [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        monkeypatch.setattr(sys, "argv", ["generate_model.py", *map(str, arguments)])
        generate_model.main()
        return tmp_path / name

    return run


def load(folder):
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model.requires_grad_(False)


def read_headers(folder):
    entries = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            entries |= json.loads(file.read(int.from_bytes(file.read(8), "little")))
    del entries["__metadata__"]
    return entries


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES if family != "chatglm"),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen3_moe", {"mlp_only_layers": [1], "decoder_sparse_step": 2, "num_hidden_layers": 4}),
        ("ernie4_5_moe", {"use_bias": True, "num_nextn_predict_layers": 1}),
        ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
        ("gemma4_text", {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256}),
        (
            "nemotron_h",
            {"moe_latent_size": 64, "hybrid_override_pattern": "ME*-", "num_hidden_layers": 4},
        ),
    ],
    ids=str,
)
def test_transformers_loads_every_tensor(generate, family, settings):
    assert load(generate(f"tiny-{family}", **settings))(IDS).logits.isfinite().all()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "ernie4_5_moe", "deepseek_v3"])
def test_fused_experts_in_shards_give_the_same_logits(generate, family):
    fused = generate(f"tiny-{family}", "--fused-experts", "--shard-size", 500_000, name="fused")
    assert read_headers(fused)["model.layers.1.mlp.experts.gate_up_proj"]["shape"] == [8, 512, 128]
    assert torch.equal(load(fused)(IDS).logits, load(generate(f"tiny-{family}"))(IDS).logits)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h"])
def test_the_hybrids_experts_can_be_fused_too(generate, family):
    fused = generate(f"tiny-{family}", "--fused-experts", name="fused")
    assert not any(".experts.0." in name for name in read_headers(fused))
    assert torch.equal(load(fused)(IDS).logits, load(generate(f"tiny-{family}"))(IDS).logits)


def test_norms_have_gains_of_about_one_and_scans_remember(generate):
    block = load(generate("tiny-qwen3_5_text", linear_num_value_heads=32)).model.layers[0]
    inputs = torch.ones(128)
    assert block.input_layernorm(inputs).mean() == pytest.approx(1, abs=0.05)
    scan = block.linear_attn
    assert scan.norm.weight.mean() == pytest.approx(1, abs=0.1)
    kept = (-scan.A_log.exp() * torch.nn.functional.softplus(scan.dt_bias)).exp()
    assert 0.9 < kept.median() < 0.99


def test_a_hash_table_gives_each_token_different_experts(generate):
    table = load_file(generate("tiny-deepseek_v4") / "model.safetensors")[
        "layers.0.ffn.gate.tid2eid"
    ]
    assert (table[:, 0] != table[:, 1]).all()
    assert table.unique().tolist() == list(range(8))


def test_what_is_left_out_is_announced(generate, capsys):
    generate("tiny-glm_moe_dsa", num_nextn_predict_layers=1)
    assert "the prediction layers are left out" in capsys.readouterr().err


def test_block_fp8_holds_weights_of_the_usual_size(generate):
    folder = generate("tiny-deepseek_v3", quantization_config=FP8, num_nextn_predict_layers=1)
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.2.mlp.experts.7.down_proj.weight"
    assert tensors[name].dtype == torch.float8_e4m3fn
    weights = tensors[name].float() * tensors[f"{name}_scale_inv"].repeat_interleave(128, 1)
    assert weights.std() == pytest.approx(256**-0.5, rel=0.3)
    assert tensors["model.layers.2.mlp.gate.weight"].dtype == torch.bfloat16


def test_matrices_are_well_conditioned_and_routing_is_even(generate):
    model = load(generate("tiny-qwen3_moe"))
    experts = model.model.layers[0].mlp.experts.gate_up_proj
    # For 512 x 128 independent values, the singular values run from 1 to 3.
    singular = torch.linalg.svdvals(experts)
    assert singular.min() > 0.85 and singular.max() < 3.2
    assert len(experts.flatten(0, 1).unique(dim=0)) == 8 * 512
    for scores in model(IDS, output_router_logits=True).router_logits:
        assert scores.topk(2).indices.flatten().bincount(minlength=8).min() > IDS.numel() / 4 / 3


def test_chatglm_has_the_released_tensors(generate):
    entries = read_headers(generate("chatglm3-6b", "--headers-only"))
    block = {
        "input_layernorm.weight": [4096],
        "self_attention.query_key_value.weight": [4608, 4096],
        "self_attention.query_key_value.bias": [4608],
        "self_attention.dense.weight": [4096, 4096],
        "post_attention_layernorm.weight": [4096],
        "mlp.dense_h_to_4h.weight": [27392, 4096],
        "mlp.dense_4h_to_h.weight": [4096, 13696],
    }
    expected = {
        "embedding.word_embeddings.weight": [65024, 4096],
        "rotary_pos_emb.inv_freq": [32],
        "encoder.final_layernorm.weight": [4096],
        "output_layer.weight": [65024, 4096],
    } | {f"encoder.layers.{i}.{name}": shape for i in range(28) for name, shape in block.items()}
    shapes = {name: entry["shape"] for name, entry in entries.items()}
    assert shapes == {f"transformer.{name}": shape for name, shape in expected.items()}


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        ("llama-3.1-405b", 405_853_388_800),
        ("llama-3.2-1b", 1_235_814_400),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("chatglm3-6b", 6_243_584_000 + 32),  # With inv_freq.
        ("deepseek-v3", 684_531_386_000),  # With the prediction layer and the scales.
    ],
)
def test_named_shapes_have_the_published_sizes(shape, values):
    config = SHAPES[shape]
    assert sum(tensor.size for tensor in as_stored(tensors_of(config), config)) == values


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("qwen3.5-27b", 27),
        ("qwen3.5-35b-a3b", 35),
        ("gemma-4-26b-a4b", 25),
        ("glm-5", 744),
        ("nemotron-3-nano-30b-a3b", 32),
        ("deepseek-v4-flash", 284),
    ],
)
def test_later_shapes_have_the_sizes_that_transformers_gives_them(shape, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**copy.deepcopy(SHAPES[shape]))
        )
    # A tied head is the embedding itself.
    held = {id(tensor): tensor.numel() for tensor in model.state_dict(keep_vars=True).values()}
    assert sum(tensor.size for tensor in tensors_of(SHAPES[shape])) == sum(held.values())
    assert round(sum(held.values()) / 1e9) == billions


def test_headers_take_almost_no_disk(generate):
    files = [path.stat() for path in generate("llama-3.1-405b", "--headers-only").iterdir()]
    assert sum(file.st_size for file in files) > 811e9
    assert sum(file.st_blocks for file in files) * 512 < 5e6


def test_the_standard_library_is_enough_and_the_seed_decides(generate, tmp_path):
    first, ids = generate("tiny-chatglm", "--seed", 1), tmp_path / "ids.jsonl"
    command = [sys.executable, "-S", generate_model.__file__, tmp_path / "again", "--seed", "1"]
    command += ["--config", first / "config.json", "--token-ids", ids, "--samples=3", "--length=5"]
    subprocess.run(command, check=True)
    folders = (first, tmp_path / "again", generate("tiny-chatglm", name="other"))
    data, again, other = ((folder / "model.safetensors").read_bytes() for folder in folders)
    assert data == again != other
    assert [len(json.loads(line)["input_ids"]) for line in ids.read_text().splitlines()] == [5] * 3


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model_type": "bert"}, "need one of llama"),
        ({"model_type": "gpt2", "hidden_size": None}, "'n_embd'"),
        ({"hidden_size": "wide"}, "'hidden_size'"),
        ({"vocab_size": 2**31 - 1, "hidden_size": 2**24, "head_dim": 32}, "--headers-only"),
        ({"quantization_config": {"quant_method": "awq"}}, "only block FP8"),
    ],
)
def test_a_bad_config_is_refused(generate, capsys, settings, said):
    with pytest.raises(SystemExit, match="2"):
        generate("tiny-llama", **settings)
    assert said in capsys.readouterr().err


def test_a_missing_program_is_named(generate, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDPRESS_BUILD", str(tmp_path))
    with pytest.raises(SystemExit, match="2"):
        generate("tiny-llama")
    assert f"{tmp_path}/bin/shardpress is missing" in capsys.readouterr().err


def test_a_model_is_never_overwritten(generate, capsys):
    generate("tiny-llama")
    with pytest.raises(SystemExit, match="2"):
        generate("tiny-llama")
    assert "already holds a model" in capsys.readouterr().err
