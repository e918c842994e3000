"""A trained mixture and a trained vision model, judged by transformers."""

import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import judge
import program as running

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
each_model = pytest.mark.parametrize("name", [GRANITE, SMOLVLM])

LENGTH = 256
TEST_TOPICS = ("exceptions", "objects")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(running, "TIMEOUT_SECONDS", 1800)


def fetched(name):
    try:
        return Path(snapshot_download(name, ignore_patterns=["onnx/*"]))
    except Exception as error:  # The client's errors for a missing network share no base class.
        pytest.skip(f"{name} cannot be fetched: {error}")


def sampling(count):
    return ["--set", f"calibration.samples={count}", "--set", f"calibration.length={LENGTH}"]


def held_out_rows(folder):
    ids = AutoTokenizer.from_pretrained(folder)("".join(map(topics.get, TEST_TOPICS))).input_ids
    return [ids[start : start + LENGTH] for start in range(0, 3 * LENGTH, LENGTH)]


@each_model
def test_perplexity(program, tmp_path, name):
    source, data = fetched(name), tmp_path / "text.txt"
    data.write_text("".join(map(topics.get, TEST_TOPICS)))
    expected = judge.scores(judge.load(source), held_out_rows(source))
    ours = program.evaluate(source, data, "--samples", 3, "--length", LENGTH, ranks=2)
    print(f"perplexity {ours['perplexity']} against {expected['perplexity']}")
    assert ours["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3)


@each_model
def test_the_best_recipe_halves_the_loss_of_rounding(program, tmp_path, name):
    source, data = fetched(name), tmp_path / "text.txt"
    data.write_text("".join(text for key, text in topics.items() if key not in TEST_TOPICS))
    reference, rows = judge.load(source), held_out_rows(source)

    def loss(recipe, data=None, *flags):
        # Stored decoded, since transformers cannot load Granite's packed experts.
        flags = ["--set", "quantize.group_size=64", "--set", "format=hf", *flags]
        output = program.compress(source, recipe, data, flags)
        model = judge.load(output)
        shutil.rmtree(output)
        return judge.scores(model, rows, reference)["kl"]

    rounded = loss({"quantize": {"scheme": "W4A16"}})
    best = loss("w4a16-best", data, *sampling(32))
    print(f"KL {best:.4f} against {rounded:.4f}")
    assert best <= rounded / 2


@torch.no_grad()
def test_image_features_are_unchanged(program, tmp_path):
    source, data = fetched(SMOLVLM), tmp_path / "text.txt"
    data.write_text(topics["types"])
    flags = ["--set", "quantize.group_size=64", *sampling(8)]
    output = program.compress(source, "w4a16-best", data, flags)
    image = torch.rand(1, 1, 3, 512, 512, generator=torch.Generator().manual_seed(0))
    before, after = (
        judge.load(each).get_image_features(image).pooler_output for each in (source, output)
    )
    assert before.std() > 0 and torch.equal(before, after)
