"""AutoGPTQ and AutoAWQ pack the sources here, and say what they decode to."""

import pytest
import torch

import judge
from interruptions import Job
from makers import assert_compresses_as, assert_decodes_to, import_peer
from program import assert_same_checkpoint, modules_of, report_of, succeeded
from tiny_models import (
    decoder_config,
    linear_names,
    random_tensors,
    read_tensors,
    write_checkpoint,
    write_json,
)
from tools import convert_refusal, inspect

LLAMA = decoder_config(intermediate_size=160, num_hidden_layers=1, attention_bias=True)
DOWN = "model.layers.0.mlp.down_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}


def on_a_grid(shape, settings):
    """A linear layer of random codes, with its scales and zero points, and each column's group."""
    rows, columns = shape
    generator = torch.Generator().manual_seed(rows * columns)
    size = columns if settings["group_size"] == -1 else settings["group_size"]
    levels = 2 ** settings["bits"]
    order = torch.randperm(columns, generator=generator)
    groups = (order if settings.get("desc_act") else torch.arange(columns)).int() // size
    scales = (1 + torch.rand(rows, -(-columns // size), generator=generator)) / (6 * levels)
    scales = scales.half().float()
    # AutoGPTQ cannot pack a zero point of 0.
    zeros = torch.randint(int("sym" in settings), levels, scales.shape, generator=generator)
    if settings.get("sym"):
        zeros.fill_(levels // 2)
    codes = torch.randint(levels, shape, generator=generator)
    layer = torch.nn.Linear(columns, rows, bias=False)
    layer.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros.float(), groups


def pack_gptq(shape, settings):
    """Returns the stored tensors, and the weight that the library multiplies by."""
    library = import_peer("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    packed = library.QuantLinear(settings["bits"], settings["group_size"], *shape[::-1], False)
    packed.pack(*on_a_grid(shape, settings))
    weight = packed(torch.eye(shape[1])).T.half()
    return packed.state_dict() | {"scales": packed.scales.half()}, weight


def pack_awq(shape, settings):
    library = import_peer("awq.modules.linear.gemm")
    layer, scales, zeros, _ = on_a_grid(shape, settings)
    size = settings["group_size"]
    packed = library.WQLinear_GEMM.from_linear(layer, 4, size, scales=scales.T, zeros=zeros.T)
    weight = library.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, size).T
    return packed.state_dict(), weight


def write_packed(folder, settings, config=LLAMA, edit=None, declared=None, own=None):
    """Returns the checkpoint and its dense twin. `own` has the settings that `DOWN` alone takes."""
    pack = pack_awq if settings["quant_method"] == "awq" else pack_gptq
    decoded = random_tensors(config, torch.float16)
    stored = dict(decoded)
    for name in linear_names(decoded):
        shape = stored.pop(f"{name}.weight").shape
        parts, weight = pack(shape, settings | (own if own and name == DOWN else {}))
        stored |= {f"{name}.{key}": part.contiguous() for key, part in parts.items()}
        decoded[f"{name}.weight"] = weight.contiguous()
    if edit:
        edit(stored)
    quantized = config | {"quantization_config": settings | (declared or {})}
    return (
        write_checkpoint(folder / "packed", quantized, stored, shards=2),
        write_checkpoint(folder / "decoded", config, decoded),
    )


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ,
        GPTQ | {"sym": False, "desc_act": True},
        GPTQ | {"bits": 2, "sym": False, "group_size": 16},
        GPTQ | {"bits": 3, "sym": False},
        GPTQ | {"bits": 3, "group_size": 64},
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
        AWQ,
    ],
    ids=["plain", "reordered", "2 bits", "3 bits", "short last group", "8 bits by row", "awq"],
)
def test_a_source_decodes_as_its_library_decodes_it(program, tmp_path, settings):
    assert_decodes_to(program, *write_packed(tmp_path, settings))


@pytest.mark.parametrize("settings", [GPTQ | {"bits": 3, "sym": False}, AWQ], ids=["gptq", "awq"])
def test_every_command_takes_it_as_its_twin(program, calibration, tmp_path, settings):
    source, twin = write_packed(tmp_path, settings)
    job = {"quantize": {"scheme": "W8A16", "method": "gptq", "group_size": 32}}
    assert_compresses_as(program, source, twin, job, calibration, ranks=3)
    assert program.evaluate(source, calibration) == program.evaluate(twin, calibration)
    succeeded(program.run("plan", source, "--job", "fp8"))
    found = inspect(program, source)
    assert found["bytes"] == sum(tensor.nbytes for tensor in read_tensors(source).values())
    down = next(each for each in found["tensors"] if each["name"] == f"{DOWN}.weight")
    assert down["storage"] == f"asymmetric int{settings['bits']}, groups of 32"
    assert f"{DOWN}.qweight" in down["stored"]
    assert "keep its codes" in convert_refusal(program, source, "compressed-tensors")


def test_an_interrupted_job_goes_on(program, build, tmp_path):
    source, _ = write_packed(tmp_path, AWQ, LLAMA | {"num_hidden_layers": 2})
    job = Job(program, build, source, "fp8")
    job.kill_at_shard(3)
    (source / "model-00001-of-00002.safetensors").touch()  # So that what was read is compared.
    job.finish(job.unbroken(), ranks=2)
    assert report_of(job.output)["resumed"]["files"] == 2


def test_a_matrix_of_several_pieces(program, tmp_path):
    """The second piece starts at row 1020, inside a word of codes and of zero points."""
    parts, weight = pack_awq((1056, 1032), AWQ | {"group_size": 24})
    config = {"quantization_config": AWQ | {"group_size": 24}}
    stored = {"norm": torch.ones(1).half()} | {f"fc.{k}": v.contiguous() for k, v in parts.items()}
    decoded = {"norm": stored["norm"], "fc.weight": weight.contiguous()}
    source = write_checkpoint(tmp_path / "packed", config, stored)
    assert_decodes_to(program, source, write_checkpoint(tmp_path / "decoded", {}, decoded))


@pytest.mark.parametrize(
    ("settings", "scheme"), [(GPTQ, "W4A16"), (AWQ, "W4A16_ASYM")], ids=["gptq", "awq"]
)
def test_codes_pass_through_into_compressed_tensors(
    program, calibration, tmp_path, settings, scheme
):
    source, twin = write_packed(tmp_path, settings)
    job = {"quantize": {"scheme": scheme, "group_size": 32}}
    output = program.compress(source, job)
    expected = judge.weights_of(twin)
    assert all(torch.equal(w, expected[name]) for name, w in judge.weights_of(output).items())
    assert all(module["passed_through"] for module in modules_of(output).values())
    job["quantize"] |= {"method": "gptq", "scales": "importance"}
    calibrated = program.compress(source, job, calibration, ranks=3)
    assert_same_checkpoint(calibrated, program.compress(source, job, calibration))
    succeeded(program.run("diff", calibrated, twin))


def test_the_second_format_has_true_zero_points(program, tmp_path):
    def raise_zeros(stored):  # As GPTQModel does.
        for name in stored:
            if name.endswith("qzeros"):
                stored[name] = stored[name] + 0x11111111

    declared = {"checkpoint_format": "gptq_v2"}
    settings = GPTQ | {"sym": False}
    assert_decodes_to(program, *write_packed(tmp_path, settings, LLAMA, raise_zeros, declared))


def test_a_layer_may_have_settings_of_its_own(program, tmp_path):
    own = {"bits": 8, "group_size": 16, "sym": False}
    declared = {"dynamic": {"+:.*down_proj": own, "-:.*vision": {}}}
    assert_decodes_to(program, *write_packed(tmp_path, GPTQ, declared=declared, own=own))


def add_bias(value):
    return lambda stored: stored.update({f"{DOWN}.bias": torch.full((64,), value).half()})


@pytest.mark.parametrize(
    ("settings", "file", "description"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}),
    ],
    ids=["gptq", "awq"],
)
def test_an_old_folder_with_its_description_beside_it(
    program, tmp_path, settings, file, description
):
    source, twin = write_packed(tmp_path, settings, edit=add_bias(0.0))
    (source / "config.json").write_bytes((twin / "config.json").read_bytes())
    write_json(source / file, description)
    assert not (assert_decodes_to(program, source, twin) / file).exists()
    write_json(source / file, description | {"bits": 5, "w_bit": 5})
    assert f"{file}: " in convert_refusal(program, source, "hf")


@pytest.mark.parametrize(
    ("settings", "declared", "cause"),
    [
        (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format' is 'marlin'"),
        (GPTQ, {"group_size": 16}, "scales' has shape"),
        (GPTQ | {"sym": False}, {"sym": True}, "has zero points, though the config says 'sym'"),
        (GPTQ | {"desc_act": True}, {"desc_act": False}, "g_idx' reorders groups"),
        (AWQ, {"version": "gemv"}, "version' is 'gemv'"),
    ],
    ids=["marlin", "other groups", "not symmetric", "reordered", "gemv"],
)
def test_what_contradicts_the_config_or_is_packed_otherwise_is_refused(
    program, tmp_path, settings, declared, cause
):
    source, _ = write_packed(tmp_path, settings, declared=declared)
    assert cause in convert_refusal(program, source, "hf")


def test_a_spare_bias_must_be_zero(program, tmp_path):
    source, _ = write_packed(tmp_path, GPTQ, edit=add_bias(0.5))
    assert f"'{DOWN}.bias' is not zero" in program.refusal(source, "fp8")
