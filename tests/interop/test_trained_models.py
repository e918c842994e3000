"""Trained models, among them a mixture and a vision model, judged by transformers."""

import argparse
import inspect
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import judge
import program as running
from gguf_judge import needs_llama_cpp, to_gguf
from loaders import llama_cpp
from test_gguf_tokenizers import TEXT

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

LENGTH = 256
TEST_TOPICS = ("exceptions", "objects")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(running, "TIMEOUT_SECONDS", 3600)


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


@pytest.mark.parametrize("name", [GRANITE, SMOLVLM])
def test_perplexity(program, tmp_path, name):
    source, data = fetched(name), tmp_path / "text.txt"
    data.write_text("".join(map(topics.get, TEST_TOPICS)))
    expected = judge.scores(judge.load(source), held_out_rows(source))
    ours = program.evaluate(source, data, "--samples", 3, "--length", LENGTH, ranks=2)
    print(f"perplexity {ours['perplexity']} against {expected['perplexity']}")
    assert ours["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3)


@needs_llama_cpp
@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
def test_llama_cpp_gives_the_token_ids_of_transformers(program, name):
    source = fetched(name)
    file = to_gguf(program, source)
    # SmolLM2 names GPT-2's class, which drops the rule for digits that its tokenizer.json has.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    texts = [TEXT, chat, inspect.getsource(argparse), *map(topics.get, TEST_TOPICS)]
    found = [llama_cpp.token_ids(file, text) for text in texts]
    file.unlink()
    assert found == tokenizer(texts).input_ids


def assert_halves_the_loss(program, source, folder, flags=()):
    """Returns the source and its twin by the best recipe, as transformers loads them."""
    data = folder / "text.txt"
    data.write_text("".join(text for key, text in topics.items() if key not in TEST_TOPICS))
    reference, rows = judge.load(source), held_out_rows(source)
    losses = []
    for job, more in (({"quantize": {"scheme": "W4A16"}}, ()), ("w4a16-best", sampling(32))):
        settings = ["--set", "quantize.group_size=64", *flags, *more]
        output = program.compress(source, job, data, settings)
        model = judge.load(output)
        shutil.rmtree(output)
        losses.append(judge.scores(model, rows, reference)["kl"])
    print(f"KL {losses[1]:.4f} against {losses[0]:.4f}")
    assert losses[1] <= losses[0] / 2
    return reference, model


def test_the_best_recipe_on_granite(program, tmp_path):
    # Stored decoded, since transformers cannot load Granite's packed experts.
    assert_halves_the_loss(program, fetched(GRANITE), tmp_path, ["--set", "format=hf"])


@torch.no_grad()
def test_the_best_recipe_on_smolvlm_leaves_image_features_unchanged(program, tmp_path):
    models = assert_halves_the_loss(program, fetched(SMOLVLM), tmp_path)
    image = torch.rand(1, 1, 3, 512, 512, generator=torch.Generator().manual_seed(0))
    before, after = (torch.cat(each.get_image_features(image).pooler_output) for each in models)
    assert before.std() > 0 and torch.equal(before, after)
