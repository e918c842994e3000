"""The tokenizers in GGUF files, as llama.cpp runs them, against the tokenizers library."""

import json
import shutil

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as pre

import tokenizer_families as families
from gguf_judge import keys_of, needs_llama_cpp, to_gguf
from kimi_pattern import KIMI_WORDS
from loaders import llama_cpp
from tiny_models import write_json, write_rows
from tokenizer_families import CONTRACTIONS, LEAD, LOWER, SIGNS, SPACES, UPPER
from tokenizer_texts import PROSE, TRAINING

TEXT = (
    f"{PROSE}Café, naïve, Ångström, Straße. 日本語のテキスト、中文分词。한국어 Привет, мир! 🙂\n"
    'def f(x):\n\tif x <= 10_000:\n        return {"k": [x**2, 0xFF]}  # ok/\r\n\r\n'
    "1 12 123 1234 12345678 3.14159 It's DON'T"
)
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{SPACES}"
)
QWEN35 = (
    rf"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
)
RULES = {
    "gpt-2": families.FAMILIES["gpt2"],
    "smollm": families.FAMILIES["smollm2"],
    "llama-bpe": families.FAMILIES["llama3"],
    "dbrx": lambda: families.byte_level(families.splits(families.LLAMA3)),
    "qwen2": families.FAMILIES["qwen"],
    "qwen35": lambda: families.byte_level(families.splits([QWEN35]), normalizers.NFC()),
    "tekken": families.FAMILIES["tekken"],
    "deepseek-v3": families.FAMILIES["deepseek"],
    "gpt-4o": lambda: families.byte_level([pre.Split(Regex(O200K), "removed", invert=True)]),
    "kimi-k2": lambda: families.byte_level(families.splits(["|".join(KIMI_WORDS)])),
    "default": families.FAMILIES["llama2"],
}


@pytest.fixture
def model(gguf_source, tmp_path):
    source = gguf_source("llama", vocab_size=1600, hidden_size=32, intermediate_size=32)
    return shutil.copytree(source, tmp_path / "model")


def install(tokenizer, model):
    """Leaves out the added tokens that match by rules of their own, which llama.cpp lacks."""
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = [each for each in description["added_tokens"] if each["special"]]
    return Tokenizer.from_file(str(write_json(model / "tokenizer.json", description)))


@needs_llama_cpp
@pytest.mark.parametrize("name", RULES)
def test_llama_cpp_and_our_reader_give_the_librarys_ids(program, model, tmp_path, name):
    tokenizer = install(RULES[name](), model)
    file = to_gguf(program, model)

    assert keys_of(file)["tokenizer.ggml.pre"] == name
    for text in (TEXT, "a<|endoftext|>b"):
        assert llama_cpp.token_ids(file, text) == tokenizer.encode(text).ids
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"text": PROSE}) + "\n")
    ids = write_rows(tmp_path / "ids.jsonl", [tokenizer.encode(PROSE).ids])
    assert program.evaluate(file, text) == program.evaluate(file, ids)


@needs_llama_cpp
def test_a_sentencepiece_model_alone(program, model):
    (model / "tokenizer.json").unlink()
    with (model / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TRAINING),
            model_writer=file,
            model_type="bpe",
            vocab_size=900,
            byte_fallback=True,
            character_coverage=0.98,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    library = sentencepiece.SentencePieceProcessor(str(model / "tokenizer.model"))
    assert llama_cpp.token_ids(to_gguf(program, model), TEXT) == library.encode(TEXT, add_bos=True)


def test_templates_and_stop_tokens_are_carried(program, model):
    templates = [{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}]
    write_json(
        model / "tokenizer_config.json", {"eos_token": "<|end|>", "chat_template": templates}
    )
    write_json(model / "generation_config.json", {"eos_token_id": [5, 257]})
    (model / "chat_template.jinja").write_text("{{ messages }} é\n")

    keys = keys_of(to_gguf(program, model))

    assert keys["tokenizer.chat_template"] == "{{ messages }} é\n"
    assert keys["tokenizer.chat_template.tool_use"] == "tools"
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eot_token_id"]) == (257, 5)
    assert keys["tokenizer.ggml.tokens"][257:259] == ["<|end|>", "[PAD258]"]
    assert keys["tokenizer.ggml.token_type"][256:259] == [1, 3, 5]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: families.byte_level(families.splits([r"\w+|\W"])), "no known name"),
        (families.FAMILIES["prefix-space"], "Digits stage"),
        (families.FAMILIES["nfkc"], "NFKC stage"),
        (families.FAMILIES["metaspace-first-split"], "Metaspace stage"),
    ],
)
def test_rules_that_llama_cpp_lacks_are_refused(program, model, make, cause):
    install(make(), model)
    message = program.refusal(model, {"quantize": {"scheme": "Q8_0"}})
    assert "tokenizer.json" in message and cause in message


def test_a_missing_tokenizer_is_refused(program, model):
    (model / "tokenizer.json").unlink()
    assert "tokenizer.json: is missing" in program.refusal(model, {"quantize": {"scheme": "Q8_0"}})


def test_tokenizer_config_adds_tokens_and_a_start_token(program, model):
    settings = {
        "added_tokens_decoder": {"265": {"content": "<|im_end|>", "special": True}},
        "eos_token": "<|im_end|>",
        "bos_token": "<|end|>",
        "add_bos_token": True,
    }
    write_json(model / "tokenizer_config.json", settings)

    keys = keys_of(to_gguf(program, model))

    assert keys["tokenizer.ggml.tokens"][keys["tokenizer.ggml.eos_token_id"]] == "<|im_end|>"
    assert (keys["tokenizer.ggml.add_bos_token"], keys["tokenizer.ggml.bos_token_id"]) == (
        True,
        257,
    )
