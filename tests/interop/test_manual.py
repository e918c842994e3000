"""Each of the manual's commands that needs no GPU or cluster runs as written, on tiny models."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chat_data import MESSAGES, TEMPLATE, WITH_PYTHON, as_lines, sentence
from mock_hub import serving_data_set
from program import succeeded
from tiny_models import write_json

CHECKOUT = Path(__file__).resolve().parents[2]
OURS = re.compile(r"shardpress(-ids)? |mpirun -n 2 |python3 scripts/generate_model|job=\(")
# Where a model is named MODEL, it is a Llama, except on these pages.
MODEL_OF_PAGE = {"experts.md": "tiny-mixtral"}
SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
FOUR_HEADS = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 4}
MODELS = {
    "model": ("tiny-llama", SMALL),
    "llama": ("tiny-llama", FOUR_HEADS),
    "ernie": ("tiny-ernie4_5_moe", SMALL | {"moe_intermediate_size": 128}),
    "chatglm3": ("tiny-chatglm", {}),
}
# `plan` checks that the disk has room for an output, so GLM-5 is cut down.
HEADERS_ONLY = {
    "Qwen3.5-35B-A3B": ("qwen3.5-35b-a3b", {}),
    "glm-5": ("glm-5", {"num_hidden_layers": 4, "n_routed_experts": 16, "vocab_size": 1024}),
}
# A size has to suit the model.
SIZES = {"=40GB": "=800KB", "=36GB": "=720KB"}
TEXT = "\n".join(sentence(seed) for seed in range(200))
RECIPE = "quant_stage: {quant_modifiers: {GPTQModifier: {scheme: W4A16, ignore: [lm_head]}}}"


def blocks():
    for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]:
        arrays = []
        for number, block in enumerate(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)):
            lines = list(filter(OURS.match, re.sub(r"\\?\n +", " ", block).splitlines()))
            lines = [line for line in lines if "--rates" not in line]  # A GPU has to measure them.
            arrays += [line for line in lines if line.startswith("job=")]
            if commands := [line for line in lines if line not in arrays]:
                yield pytest.param(page.name, list(arrays), commands, id=f"{page.stem}-{number}")


class Reader:
    """A folder in which each input that a command names is made when it is first needed."""

    def __init__(self, program, folder, page):
        self.program, self.folder, self.page = program, folder, page
        self.build = program.executable.parents[1]
        (folder / "build").symlink_to(self.build)
        (folder / "scripts").symlink_to(CHECKOUT / "scripts")

    def shell(self, command, environment=None):
        path = f"{self.program.executable.parent}:{WITH_PYTHON['PATH']}"
        settings = {"PATH": path, "SHARDPRESS_BUILD": str(self.build), **(environment or {})}
        settings["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
        return succeeded(self.program.start(["bash", "-ec", command], settings, cwd=self.folder))

    def generate(self, name, shape, settings, *flags):
        changes = [f"--set={key}={value}" for key, value in settings.items()]
        script = [sys.executable, "scripts/generate_model.py", name, "--shape", shape]
        self.shell(shlex.join([*script, *changes, *flags]))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
        write_json(self.folder / name / "tokenizer_config.json", config)

    def convert(self, source, command):
        self.provide(source)
        self.shell(f"shardpress {command}")

    def provide(self, name):
        path = self.folder / name
        if path.exists():
            return
        if name == "MODEL":
            self.generate(name, MODEL_OF_PAGE.get(self.page, "tiny-llama"), SMALL)
        elif name in MODELS:
            self.generate(name, *MODELS[name])
        elif name in HEADERS_ONLY:
            self.generate(name, *HEADERS_ONLY[name], "--headers-only")
        elif name in ("text.txt", "test.txt"):
            path.write_text(TEXT)
        elif name == "chat.jsonl":
            path.write_bytes(as_lines(MESSAGES))
        elif name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(MESSAGES * 15), path)
        elif name == "recipe.yaml":
            path.write_text(RECIPE)
        elif name == "ckpt":
            self.convert("llama", "convert llama ckpt --to trtllm")
        elif name == "glm/glm.ckpt":
            path.parent.mkdir()
            self.convert("chatglm3", f"convert chatglm3 {name} --to mindspore")
            shutil.copy(self.folder / "chatglm3/config.json", path.parent)

    def run(self, arrays, command, environment):
        command = re.sub("|".join(SIZES), lambda size: SIZES[size[0]], command)
        words = shlex.split(command, comments=True)
        if words[1] in ("eval", "verify") and not (self.folder / words[2]).exists():
            self.convert("MODEL", f"compress MODEL {words[2]} --job fp8")
        for word in [*re.findall(r"[\w./-]+", " ".join(arrays)), *words]:
            self.provide(word)
        self.shell("\n".join([*arrays, command]), environment)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "arrays", "commands"), list(blocks()))
def test_its_commands_run(page, arrays, commands, program, tmp_path):
    reader = Reader(program, tmp_path, page)
    files = {"data/train_sft-00000-of-00001.jsonl": as_lines(MESSAGES)}
    with serving_data_set("HuggingFaceH4/ultrachat_200k", files) as hub:
        environment = {
            "HF_ENDPOINT": hub,
            "HF_HOME": str(tmp_path / "hub"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        for command in commands:
            reader.run(arrays, command, environment)
