"""What is copied from beside the weights: all that a loader or a licence needs, and no more."""

import ast
import json
import re
import shutil
import stat
from pathlib import Path

import pytest
import transformers

from paddle_layout import declare_ernie
from program import files_in, report_of, succeeded, the_error
from tiny_models import read_json, write_json

PRIVATE = [
    ".env",
    ".netrc",
    ".git/config",
    "token",
    "id_rsa",
    "license.key",
    "README.md~",
    "wandb/run-1/files/config.yaml",
    "checkpoint-500/tokenizer.json",
    "training_args.bin",
    "trainer_state.json",
    "train.py",
    "slurm-123.out",
    "__0_0.distcp",
    "core",
]
STALE = ["hf_quant_config.json", "quantize_config.json", "params.json", "tf_model.h5.index.json"]
COMMANDS = {
    "compress": ["compress", "--job", "fp8"],
    "trtllm": ["compress", "--job", "trtllm-w8a16"],
    "paddle": ["compress", "--job", "paddle-int8"],
    "convert": ["convert", "--to", "hf"],
}


@pytest.fixture
def source(llama_bf16, tmp_path):
    return shutil.copytree(llama_bf16, tmp_path / "model")


def add(folder: Path, files: dict[str, str] | list[str]) -> None:
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(files[name] if isinstance(files, dict) else f"Text of {name}")


def copied(source: Path, output: Path) -> set[str]:
    originals = files_in(source)
    found = files_in(output)
    names = {name for name, data in found.items() if originals.get(name) == data}
    if "README.md" in originals and found.get("README.md", b"").endswith(originals["README.md"]):
        names.add("README.md")
    return names - {"model.safetensors.index.json"}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_private_and_stale_files_stay_behind_and_are_named(program, source, tmp_path, command):
    needed = ["LICENSE-MODEL", "USE_POLICY.md", "licenses/MIT", "qformer_tokenizer/vocab.txt"]
    add(source, PRIVATE + STALE + needed)
    if "paddle-int8" in command:
        declare_ernie(source)
    output = tmp_path / "output"
    result = succeeded(program.run(command[0], source, output, *command[1:]))

    assert copied(source, output) == set(needed) == set(report_of(output)["files_copied"])
    left = {re.sub("/.*", "/", name) for name in PRIVATE + STALE}
    assert set(report_of(output)["files_left_behind"]) == left
    assert all(name in result.stderr for name in [*left, *needed])


def test_every_file_that_a_tokenizer_of_transformers_reads_is_copied(program, source):
    names = set()
    for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        if found := re.search(r"^VOCAB_FILES_NAMES = (\{.*?\})", path.read_text(), re.M | re.S):
            names |= set(re.findall(r': "([^"]+)"', found[1]))
    assert len(names) > 15
    add(source, sorted(names))
    assert copied(source, program.compress(source, "fp8")) == names


def test_custom_code_comes_with_what_it_imports_and_opens(program, source):
    code = {
        "house.py": (
            "from transformers import LlamaForCausalLM\n"
            "from .rooms import (\n    DOORS,\n)\n"
            "class House(LlamaForCausalLM):\n    doors = DOORS\n"
        ),
        "rooms.py": "from .cellar import DOORS\n",
        "cellar.py": "DOORS = 3\nWORDS = 'words.dat'\nSECRETS = ['.env', 'token']\n",
        "words.dat": "word",
        "tokenization_house.py": "from . import attic\nfrom .parts.roof import x\nimport re,shed\n",
        "attic.py": "",
        "shed.py": "",
        "parts/__init__.py": "",
        "parts/roof.py": "from ..garden import x\n",
        "garden.py": "",
        "README.md": "![Plan](assets/plan.png) and [our log](slurm-123.out)",
        "assets/plan.png": "",
    }
    for name, text in code.items():
        assert not name.endswith(".py") or ast.parse(text)
    add(source, code)
    add(source, [*PRIVATE, "parts/unused.py", "assets/holiday.png"])
    config = read_json(source / "config.json")
    write_json(source / "config.json", config | {"auto_map": {"AutoModel": "house.House"}})

    output = program.compress(source, {"prune": {"method": "magnitude"}})

    assert copied(source, output) - {"config.json"} == set(code)
    assert transformers.AutoModel.from_pretrained(output, trust_remote_code=True).doors == 3


def test_a_sentence_encoder_keeps_its_modules(program, source):
    modules = [
        {"path": "", "type": "custom_st.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
        {"path": "3_Normalize", "type": "sentence_transformers.models.Normalize"},
        {"path": "4_Router", "type": "sentence_transformers.models.Router"},
        {"path": "../outside", "type": "sentence_transformers.models.Dense"},
    ]
    router = {"types": {"query_0_Dense": "sentence_transformers.models.Dense"}, "structure": {}}
    lists = {"modules.json": json.dumps(modules), "4_Router/router_config.json": json.dumps(router)}
    parts = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    parts += ["4_Router/query_0_Dense/pytorch_model.bin", "custom_st.py"]
    parts += ["sentence_bert_config.json", "config_sentence_transformers.json"]
    add(source, lists)
    add(source, [*parts, "2_Dense/.env", "../outside/config.json"])

    output = program.compress(source, "fp8")

    assert copied(source, output) == {*lists, *parts}
    succeeded(program.run("verify", output))
    assert "already finished" in succeeded(program.try_compress(source, output, "fp8")).stdout


def test_patterns_let_more_through_but_never_inputs_or_stale_files(program, source, calibration):
    add(source, ["eval/a.json", "eval/b.csv", "eval/.env", "demo/in/deep.txt", "demo/.env", *STALE])
    add(source, [".env", "notes.txt"])
    data = shutil.copy(calibration, source / "ids.jsonl")
    job = {"quantize": {"scheme": "W4A16", "method": "gptq"}, "copy": ["eval/*.json", "demo/"]}
    path = write_json(source / "generation_config.json", job)
    assert copied(source, program.compress(source, path, data)) == {
        "eval/a.json",
        "demo/in/deep.txt",
    }

    everything = program.compress(source, path, data, ["--set", 'copy=["*"]'])
    assert copied(source, everything) == {
        "eval/a.json",
        "eval/b.csv",
        "demo/in/deep.txt",
        "notes.txt",
    }

    converted = program.fresh_path("output")
    succeeded(program.run("convert", source, converted, "--to", "hf", "--copy", "*.txt"))
    assert "notes.txt" in copied(source, converted)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("*.xyz", "matches no file"),
        ("../*", "not inside"),
        ("/*", "not inside"),
        (STALE[0], "contradict"),
    ],
)
def test_a_pattern_that_adds_nothing_is_refused(program, source, pattern, cause):
    add(source, STALE)
    assert cause in program.refusal(source, {"quantize": {"scheme": "W8A16"}, "copy": [pattern]})


def test_copy_is_refused_where_there_is_no_folder_to_copy_to(program, source, tmp_path):
    result = program.run("convert", source, tmp_path / "m.pt", "--to", "torch", "--copy", "*")
    assert "--copy" in the_error(result)


def test_a_private_file_stays_private(program, source):
    add(source, [".env", "LICENSE", "generation_config.json"])
    modes = {".env": 0o600, "LICENSE": 0o640, "generation_config.json": 0o600}
    for name, mode in modes.items():
        (source / name).chmod(mode)
    output = program.compress(source, "fp8", flags=["--set", 'copy=[".env"]'], umask=0o022)
    assert {name: stat.S_IMODE((output / name).stat().st_mode) for name in modes} == modes
