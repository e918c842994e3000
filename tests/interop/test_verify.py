"""verify finds whatever has happened to an output since it was written."""

import shutil

import pytest

from program import succeeded, the_error
from tiny_models import INDEX, read_json, write_json

SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def intact(program, llama_bf16):
    return program.compress(llama_bf16, {"quantize": {"scheme": "W4A16"}})


@pytest.fixture
def output(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "output")


def faults(program, output, **options):
    result = program.run("verify", output, **options)
    assert result.returncode == 1, result.stderr
    assert "error" not in result.stderr
    return result.stdout


def test_an_output_is_intact_with_a_file_of_the_users(program, output):
    (output / "README.md").write_text("mine")
    (output / "NOTES.md").write_text("mine")
    result = succeeded(program.run("verify", output, ranks=2))
    card, note, verdict = result.stdout.splitlines()
    assert card == "note: README.md has been edited or removed"
    assert note == "note: NOTES.md has no checksum, and was not checked"
    assert verdict.startswith(f"{output} is intact: 6 files")
    assert result.stderr == ""


def test_every_bad_file_is_listed_on_any_ranks(program, output):
    flipped, cut, removed = (output / name for name in SHARDS)
    data = bytearray(flipped.read_bytes())
    data[-1] ^= 1
    flipped.write_bytes(data)
    size = cut.stat().st_size
    cut.write_bytes(cut.read_bytes()[:100])
    removed.unlink()
    (output / "model.safetensors").write_bytes(data)

    text = faults(program, output)
    assert text.splitlines()[:4] == [
        f"{flipped.name}: does not match its checksum",
        f"{cut.name}: has 100 bytes, but {size} were written",
        f"{removed.name}: is missing",
        "model.safetensors: has no checksum, and a loader may read it",
    ]
    assert faults(program, output, ranks=3) == text


def quantized(config):
    return config["quantization_config"]


@pytest.mark.parametrize(
    ("file", "edit", "fault"),
    [
        (INDEX, lambda j: j["weight_map"].pop("lm_head.weight"), "does not place 'lm_head.weight'"),
        (INDEX, lambda j: j["weight_map"].update({"lm_head.weight": SHARDS[1]}), "does not place"),
        (INDEX, lambda j: j["weight_map"].update(ghost=SHARDS[1]), "lacks tensor 'ghost'"),
        (INDEX, lambda j: j["metadata"].update(total_size=7), "gives a total_size of 7"),
        ("config.json", lambda j: j.update(num_hidden_layers=3), "calls for 'model.layers.2."),
        ("config.json", lambda j: j.update(num_hidden_layers=500), "'num_hidden_layers'"),
        ("config.json", lambda j: j.update(vocab_size=5), "but the files have [211, 128]"),
        ("config.json", lambda j: j.pop("quantization_config"), "do not say how to decode"),
        (
            "config.json",
            lambda j: quantized(j)["config_groups"]["group_0"]["weights"].update(group_size=64),
            "weight_scale' has shape",
        ),
    ],
    ids=[
        "unlisted",
        "misplaced",
        "ghost",
        "total",
        "layers",
        "deep",
        "vocabulary",
        "dense",
        "groups",
    ],
)
def test_index_and_config_are_checked_against_the_files(program, output, file, edit, fault):
    content = read_json(output / file)
    edit(content)
    write_json(output / file, content)
    assert fault in faults(program, output)


def test_a_dense_layer_that_the_config_calls_quantized(program, llama_bf16):
    layer = "model.layers.0.mlp.down_proj"
    output = program.compress(llama_bf16, {"quantize": {"scheme": "W8A8"}, "ignore": [layer]})
    config = read_json(output / "config.json")
    quantized(config)["ignore"].remove(layer)
    write_json(output / "config.json", config)
    assert f"declares '{layer}' quantized, but it is dense" in faults(program, output)


def test_what_is_no_finished_output(program, llama_bf16, tmp_path):
    assert "is not an output" in the_error(program.run("verify", llama_bf16))
    assert "is not a folder" in the_error(program.run("verify", tmp_path / "absent"))
    (tmp_path / "shardpress" / "unfinished").mkdir(parents=True)
    assert "is unfinished" in the_error(program.run("verify", tmp_path), exit_code=1)
