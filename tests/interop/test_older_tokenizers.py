"""Folders without a tokenizer.json give the ids of SentencePiece, or of transformers."""

import io
import json
import shutil
import subprocess

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from tiny_models import write_json
from tokenizer_texts import CHECKED, PROSE

PLAIN = [text for text in CHECKED if "<" not in text]
LONG = " ".join(PLAIN) * 3


@pytest.fixture
def encode(build, tmp_path):
    def run(texts):
        (tmp_path / "texts").write_bytes(b"".join(text.encode() + b"\xff" for text in texts))
        command = [build / "test-bin/text_probe", "encode", tmp_path, tmp_path / "texts"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        if result.returncode == 2:
            return result.stderr
        assert result.returncode == 0, result.stderr
        return [[int(word) for word in line.split()] for line in result.stdout.splitlines()]

    return run


def train_pieces(folder, settings, **options):
    """By default, with Llama's settings."""
    options = {
        "model_type": "bpe",
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    } | options
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        vocab_size=500,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"} | settings)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split_by_whitespace": False},
        {"add_dummy_prefix": False},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
        {"model_type": "unigram"},
    ],
    ids=str,
)
def test_sentencepiece(encode, tmp_path, options):
    judge = train_pieces(tmp_path, {}, **options)
    texts = [*PLAIN, LONG, "春眠不觉晓。\n处处闻啼鸟\n\n夜来 风雨声\u3000\n" * 999]
    assert encode(texts) == judge.encode(texts, add_bos=True)


def test_sentencepiece_with_special_and_added_tokens(encode, tmp_path):
    added = {"500": {"content": "<|user|>", "special": True}}
    settings = {"add_bos_token": False, "add_eos_token": True, "added_tokens_decoder": added}
    judge = train_pieces(tmp_path, settings | {"legacy": True})
    first, second = judge.encode(["the rank", "the shard"])
    assert encode(["<s>the rank<|user|>the shard"]) == [[1, *first, 500, *second, 2]]


def test_sentencepiece_as_transformers_converts_it(encode, tmp_path):
    train_pieces(tmp_path, {"legacy": False, "add_bos_token": True})
    texts = ["the rank", "the rank</s>the shard", "<s>the rank</s> the shard"]
    assert encode(texts) == AutoTokenizer.from_pretrained(tmp_path)(texts)["input_ids"]


@pytest.mark.parametrize("family", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocabulary_and_merges(encode, tmp_path, family):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CHECKED, 900, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(tmp_path))
    added = {str(trained.get_vocab_size()): {"content": "<|im_start|>", "special": True}}
    settings = {"tokenizer_class": family, "added_tokens_decoder": added}
    write_json(tmp_path / "tokenizer_config.json", settings)
    texts = [*CHECKED, "<|im_start|>a 12<|endoftext|> b"]
    assert encode(texts) == AutoTokenizer.from_pretrained(tmp_path)(texts)["input_ids"]


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_vocabulary_and_merges(encode, tmp_path, model):
    try:
        for name in ("vocab.json", "merges.txt", "config.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(model, name), tmp_path / name)
    except OSError as error:
        pytest.skip(f"cannot fetch {model}: {error}")
    assert encode(CHECKED) == AutoTokenizer.from_pretrained(tmp_path)(CHECKED)["input_ids"]


def test_what_cannot_be_followed_is_refused(encode, tmp_path):
    train_pieces(tmp_path, {"tokenizer_class": "HouseTokenizer"})
    assert 'of the kind "house"' in encode(["a"])
    (tmp_path / "tokenizer.model").write_text("Not a model.")
    assert "is no SentencePiece model" in encode(["a"])
    (tmp_path / "tokenizer.model").unlink()
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0}))
    assert "merges.txt" in encode(["a"])
