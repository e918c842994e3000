"""A recipe that llm-compressor has saved runs unedited, and gives each layer what it gives."""

import json
import re

import pytest
import yaml
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant.utils import DEFAULT_SMOOTHQUANT_MAPPINGS
from transformers import AutoModelForCausalLM

import peer
import peer_recipes
from mixtures import MIXTRAL, write_released
from program import assert_same_checkpoint, modules_of, succeeded
from tiny_models import read_json, read_rows, read_tensors

HEAD = ["lm_head"]


def group(preset, targets, **changes):
    scheme = preset_name_to_scheme(preset, targets)
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    return scheme


def rounding(**arguments):
    return QuantizationModifier(**{"ignore": HEAD} | arguments)


RECIPES = {
    "gptq": lambda: [GPTQModifier(scheme="W4A16", ignore=[*HEAD, "re:.*mlp.gate$"])],
    "gptq in groups of 64": lambda: peer_recipes.gptq(search=True),
    # The type that is left out is saved as an object of Python.
    "bare arguments": lambda: [
        rounding(
            config_groups={
                "g": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64}}
            }
        )
    ],
    "awq": lambda: peer_recipes.awq("W4A16_ASYM"),
    "awq on both bases": lambda: peer_recipes.awq("W4A16", duo_scaling="both"),
    "smoothquant": lambda: [
        peer_recipes.smoothquant("W8A8", 0.8)[0],
        GPTQModifier(scheme="W8A8", ignore=HEAD),
    ],
    "fp8": lambda: [rounding(scheme="FP8_DYNAMIC")],
    "fp8 in blocks": lambda: [rounding(scheme="FP8_BLOCK", ignore=[*HEAD, "re:.*self_attn.*"])],
    "nvfp4": lambda: peer_recipes.rtn("NVFP4"),
    "kv cache": lambda: [rounding(scheme="FP8", kv_cache_scheme=peer.FP8_CACHE)],
    "mixed presets": lambda: [rounding(scheme={"W8A16": ["re:.*down_proj"], "W4A16": ["Linear"]})],
    # An exact name outranks an expression, and of two expressions the first by the alphabet wins.
    "mixed groups": lambda: [
        rounding(
            config_groups={
                "a": group("W8A16", ["re:.*o_proj", "model.layers.0.mlp.down_proj"], group_size=32),
                "b": group("W4A16_ASYM", ["re:.*q_proj", "re:.*k_proj"]),
                "v": group("W4A16_ASYM", ["re:.*v_proj"]),
                "c": group(
                    "W4A16", ["re:.*mlp.*", "re:.*self_attn.o"], group_size=None, strategy="channel"
                ),
            }
        )
    ],
    "two modifiers": lambda: [
        GPTQModifier(scheme="W4A16", ignore=[*HEAD, "re:.*self_attn.*"]),
        rounding(scheme="FP8_DYNAMIC", targets=["re:.*self_attn.[qkv]_proj"]),
    ],
    "the head too": lambda: [rounding(scheme="W8A16", ignore=["model.layers.0"])],
}
FORMAT_KEYS = (
    "num_bits",
    "type",
    "symmetric",
    "group_size",
    "strategy",
    "dynamic",
    "block_structure",
)


def formats_by_layer(folder):
    """As transformers and compressed-tensors read them from the config."""

    def keys_of(arguments):
        return arguments and {key: getattr(arguments, key) for key in FORMAT_KEYS}

    return {
        name: (keys_of(scheme.weights), keys_of(scheme.input_activations))
        for name, module in AutoModelForCausalLM.from_pretrained(folder).named_modules()
        if (scheme := getattr(module, "quantization_scheme", None))
    }


def job_of(output):
    return read_json(output / "shardpress/job.json")


@pytest.mark.parametrize("name", RECIPES)
def test_a_saved_recipe_gives_each_layer_the_same_format(
    name, program, llama_bf16, calibration, tmp_path
):
    peer.run_oneshot(llama_bf16, RECIPES[name](), read_rows(calibration)).save_pretrained(tmp_path)
    ours = program.compress(llama_bf16, tmp_path / "recipe.yaml", calibration)
    expected = formats_by_layer(tmp_path)
    assert expected
    assert formats_by_layer(ours) == expected
    assert read_tensors(ours).keys() == read_tensors(tmp_path).keys()
    again = program.compress(llama_bf16, ours / "shardpress/job.json", calibration, ranks=2)
    assert_same_checkpoint(again, ours)


def recipe_file(folder, **modifiers):
    path = folder / "recipe.yaml"
    path.write_text(yaml.dump({"quant_stage": {"quant_modifiers": modifiers}}, sort_keys=False))
    return path


W4 = {"scheme": "W4A16", "ignore": HEAD}


@pytest.mark.parametrize(("duo", "base"), [(True, None), (False, "input"), ("both", "both")])
def test_duo_scaling_chooses_the_base_of_awq(duo, base, program, llama, calibration, tmp_path):
    recipe = recipe_file(tmp_path, AWQModifier={"duo_scaling": duo}, QuantizationModifier=W4)
    assert job_of(program.compress(llama, recipe, calibration))["smooth"].get("base") == base


def test_a_recipe_gives_the_weights_of_the_job_that_it_stands_for(
    program, llama, calibration, tmp_path
):
    recipe = recipe_file(
        tmp_path,
        WandaPruningModifier={
            "sparsity": 0.25,
            "mask_structure": "1:4",
            "ignore": ["re:.*lm_head"],
        },
        GPTQModifier=W4 | {"dampening_frac": "2e-1", "actorder": None, "offload_hessians": True},
    )
    result = succeeded(program.try_compress(llama, tmp_path / "out", recipe, calibration))
    assert "changes no weight: offload_hessians" in result.stderr
    job = {
        "prune": {"pattern": "3:4"},
        "quantize": {"method": "gptq", "damping": 0.2, "order": "natural"},
    }
    assert_same_checkpoint(tmp_path / "out", program.compress(llama, job, calibration))


def test_mappings_choose_the_inputs_that_are_smoothed(program, llama, calibration, tmp_path):
    mappings = [[["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"]]
    recipe = recipe_file(
        tmp_path,
        SmoothQuantModifier={"smoothing_strength": 0.8, "mappings": mappings},
        QuantizationModifier={"scheme": "int8", "ignore": HEAD},
    )
    modules = modules_of(program.compress(llama, recipe, calibration))
    smoothed = {name.rpartition(".")[2]: each["smoothing"] for name, each in modules.items()}
    assert {name: value for name, value in smoothed.items() if value} == {
        "gate_proj": 0.8,
        "up_proj": 0.8,
    }


def test_smoothquant_has_llm_compressors_mappings_by_default(program, llama, calibration, tmp_path):
    recipe = recipe_file(
        tmp_path, SmoothQuantModifier={}, QuantizationModifier={"scheme": "W8A8", "ignore": HEAD}
    )
    modules = modules_of(program.compress(llama, recipe, calibration))
    theirs = "|".join(
        layer.removeprefix("re:")
        for each in DEFAULT_SMOOTHQUANT_MAPPINGS
        for layer in each.balance_layers
    )
    for name, entry in modules.items():
        assert bool(entry["smoothing"]) == bool(re.match(theirs, name)), name


def test_what_changes_nothing_here_is_accepted(program, llama, calibration, tmp_path):
    search = {
        "maxshrink": 0.2,
        "patience": 5,
        "averaging_constant": 0.01,
        "grid": 100.0,
        "norm": 2.4,
    }
    own = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "group_size": 32, "observer_kwargs": search},
    }
    recipe = recipe_file(
        tmp_path,
        SparseGPTModifier={"sparsity": 0.5, "targets": ["model.layers.1"], "leave_enabled": True},
        ConstantPruningModifier={"targets": ["re:.*q_proj.weight"], "start": 0},
        IMatrixGatherer={"ignore": HEAD},
        GPTQModifier={
            "config_groups": {"g": own},
            "ignore": HEAD,
            "observer": "mse",
            "actorder": "none",
        },
    )
    job = {
        "quantize": {"method": "gptq", "group_size": 32, "scales": "mse", "order": "natural"},
        "overrides": [{"match": "re:model.layers.1[.]", "prune": {"method": "sparsegpt"}}],
    }
    assert_same_checkpoint(*(program.compress(llama, each, calibration) for each in (recipe, job)))


def test_a_setting_cannot_reach_beyond_a_recipes_targets(program, llama, calibration, tmp_path):
    recipe = recipe_file(tmp_path, GPTQModifier={"scheme": "W8A16", "targets": ["re:.*mlp.*_proj"]})
    message = program.refusal(llama, recipe, calibration, ["--set", "quantize.group_size=64"])
    assert "names its own targets" in message


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"ignore": [*HEAD, "re:.*mlp.experts.*", "re:.*mlp.gate$"]}, {"q", "k", "v", "o"}),
        ({"ignore": [*HEAD, "re:.*block_sparse_moe.*"]}, {"q", "k", "v", "o"}),
        ({"targets": ["re:.*(o|gate|up|down)_proj$"]}, {"o", "w1", "w2", "w3"}),
    ],
    ids=["loaded", "stored", "projections"],
)
def test_layers_have_the_names_that_transformers_gives_them(arguments, expected, program, tmp_path):
    recipe = recipe_file(tmp_path, QuantizationModifier={"scheme": "FP8_DYNAMIC"} | arguments)
    modules = modules_of(program.compress(write_released(tmp_path / "model", MIXTRAL), recipe))
    quantized = {name for name, each in modules.items() if each["scheme"]}
    assert {name.rpartition(".")[2].removesuffix("_proj") for name in quantized} == expected


@pytest.mark.parametrize(
    "member",
    [
        "!!python/object/apply:ct.QuantizationType [float]",
        "!!python/object/apply:builtins.getattr [!!python/name:ct.QuantizationType '', FLOAT]",
    ],
    ids=["by value", "by name"],
)
def test_an_enum_is_read_as_either_release_of_python_saves_it(member, program, llama, tmp_path):
    weights = {"type": "MEMBER", "strategy": "channel"}
    inputs = {"type": "MEMBER", "strategy": "token", "dynamic": True}
    own = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    recipe = recipe_file(
        tmp_path, QuantizationModifier={"config_groups": {"g": own}, "ignore": HEAD}
    )
    recipe.write_text(recipe.read_text().replace("MEMBER", member))
    assert_same_checkpoint(*(program.compress(llama, job) for job in (recipe, "fp8")))


def test_the_spellings_of_earlier_releases(program, llama, calibration, tmp_path):
    inputs = {"strategy": "token", "dynamic": True, "observer": "memoryless"}
    own = {"targets": ["Linear"], "weights": {"strategy": "channel"}, "input_activations": inputs}
    recipe = recipe_file(
        tmp_path,
        SmoothQuantModifier={"ignore": HEAD},
        SparseGPTModifier={"sparsity": 0.5, "targets": [r"re:model.layers.\d*$"]},
        GPTQModifier={"config_groups": {"group_0": own}, "ignore": HEAD, "quantize": True},
    )
    job = {
        "smooth": {"method": "smoothquant", "layers": ["re:.*(q|k|v|gate|up)_proj"]},
        "prune": {"method": "sparsegpt"},
        "quantize": {"scheme": "W8A8", "method": "gptq"},
    }
    assert_same_checkpoint(*(program.compress(llama, each, calibration) for each in (recipe, job)))


def weights(**changes):
    own = {"num_bits": 4, "strategy": "group", "group_size": 64} | changes
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": own}}}


@pytest.mark.parametrize(
    ("modifiers", "cause"),
    [
        (
            {"AutoRoundModifier": W4},
            "line 3: 'AutoRoundModifier' is a modifier that shardpress lacks",
        ),
        ({"GPTQModifier": {"damp": 1} | W4}, "line 4: 'GPTQModifier.damp' is an argument"),
        ({"GPTQModifier": W4 | {"actorder": "group"}}, "'GPTQModifier.actorder' is \"group\""),
        ({"GPTQModifier": {"scheme": "W4A4"}}, "names the scheme W4A4"),
        ({"GPTQModifier": {}}, "'GPTQModifier.scheme' is missing"),
        ({"GPTQModifier": weights(num_bits=8, symmetric=False)}, "config_groups.g' is a scheme"),
        ({"GPTQModifier": weights(type="float", num_bits=6)}, "'num_bits' is 6 for a float"),
        ({"GPTQModifier": weights(observer="fouroversix")}, 'weights.observer\' is "fouroversix"'),
        ({"GPTQModifier": weights(observer_kwargs={"grid": 5})}, "observer_kwargs.grid' is 5"),
        ({"GPTQModifier": W4 | {"kv_cache_scheme": {"num_bits": 4}}}, "kv_cache_scheme' is"),
        ({"GPTQModifier": W4 | {"targets": "LlamaMLP"}}, "'LlamaMLP' matches no linear layer"),
        ({"AWQModifier": {"n_grid": 40}, "GPTQModifier": W4}, "'AWQModifier.n_grid' is 40"),
        ({"AWQModifier": {"duo_scaling": 2}, "GPTQModifier": W4}, "duo_scaling' is 2"),
        ({"GPTQModifier": W4, "SparseGPTModifier": {"sparsity": 0.5}}, "comes after quantization"),
    ],
)
def test_what_is_lacking_is_refused_by_name(
    modifiers, cause, program, llama, calibration, tmp_path
):
    assert cause in program.refusal(llama, recipe_file(tmp_path, **modifiers), calibration)


JOB = {
    "prune": {"method": "magnitude", "pattern": "2:4"},
    "quantize": {"scheme": "W4A16", "group_size": 32},
    "overrides": [{"match": "re:.*down_proj", "quantize": {"scheme": "W8A16", "group_size": 32}}],
    "strict": True,
}
TYPED = """---
# By hand.
prune: {method: Magnitude, pattern: 2:4}
quantize: &usual
    scheme: 'W4A16'   # four bits
    group_size: 32

smooth: null
overrides:
- match: re:.*down_proj
  quantize:
    <<: *usual
    scheme: w8a16
strict: yes
...
"""


@pytest.mark.parametrize(
    "content",
    [
        yaml.dump(JOB).encode(),
        json.dumps(JOB).encode(),
        TYPED.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["dumped", "json", "typed"],
)
def test_a_job_may_be_yaml(content, program, llama, tmp_path):
    (tmp_path / "job.YML").write_bytes(content)
    assert_same_checkpoint(
        program.compress(llama, tmp_path / "job.YML"), program.compress(llama, JOB)
    )


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("quantize:\n  scheme: W4A16\n  shceme: x\n", "line 3: unknown key 'quantize.shceme'"),
        (
            "quantize: {}\nstrict: true\nstrict: false\n",
            'line 3: the key "strict" is also on line 2',
        ),
        ("quantize: {}\nrotate:\n", "line 2: 'rotate' has nothing under it"),
        ("quantize:\n  scheme: a\n   method: b\n", "line 3 is not valid YAML"),
        ("quantize: {}\n---\nprune: {}\n", "goes on after its first YAML document"),
        ("a: &a [*a]\n", "a value holds itself"),
        ("[" * 200 + "]" * 200, "levels of nesting"),
        (LAUGHS, "exceeds the limit of 1000000 values"),
        ("", "holds null where a YAML mapping belongs"),
    ],
    ids=["key", "twice", "bare", "indent", "documents", "circle", "deep", "aliases", "empty"],
)
def test_faults_in_yaml_are_named(text, cause, program, llama, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    assert cause in program.refusal(llama, tmp_path / "job.yaml").replace(",000", "000")
