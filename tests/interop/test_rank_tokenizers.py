"""Rank files and tekken.json give the ids of tiktoken, of Meta's code and of mistral-common."""

import base64
import itertools
import json
import os
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest
import tokenizers

from kimi_pattern import KIMI_WORDS
from program import assert_same_checkpoint, run, succeeded
from tiny_models import decoder_config, read_rows, write_json, write_model, write_rows
from tokenizer_texts import CHECKED, PROSE

PEER = Path(sys.prefix) / "tiktoken-peer"
WITH_PEER = {"PYTHONPATH": os.fspath(PEER)}
TO_IDS = Path(__file__).parents[2] / "scripts/to_ids.py"
KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
KIMI_TOKENS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 4: "<|im_user|>", 255: "[PAD]"}
BYTES = [bytes([byte]) for byte in range(256)]
# No merges reach "the", so it is a token only as a whole word.
FEW_TOKENS = [*BYTES, b"er", b" t", b"ver", b"the", "日".encode()[:2], "日".encode()]
TEXTS = [
    *CHECKED,
    "Kimi是月之暗面的AI助手，iPhone手机 々〆〇〡⺀㊀ 漢字かな交じり文 𠮷野家\u3099 中's ǅungla ʰaB",
    "camelCaseHTTPServer's XMLHttp/\n/ path/to//\r\n",
    "[BOS]<|im_user|>hi<|im_end|> <|im_end [PAD][gMASK]<sop>[INST]<|begin_of_text|>a<|eot_id|>",
    "<|reserved_token_200003|> <|reserved_token_200004|><|reserved_token_200256|>",
]
# Meta and Moonshot cut these, in the middle of what would be one token.
LONG = ["1" * 25_010, "a" + "\x1c " * 12_600 + "b", "é" * 50_003, "é rivers" * 50_001 + " x"]
LONG += ["é" + " rivers" * 57_200]


def peer_file(name: str) -> Path:
    if not PEER.is_dir():
        pytest.skip(f"tiktoken and mistral-common are not installed in {PEER}")
    return PEER / name


def llama_file(version: int) -> Path:
    return peer_file(f"llama_models/llama{version}/tokenizer.model")


def write_ranks(file: Path, tokens: list[bytes]) -> None:
    file.write_text("".join(f"{base64.b64encode(t).decode()} {i}\n" for i, t in enumerate(tokens)))


def write_config(model: Path, first: int, added: dict[int, str], **settings) -> None:
    listed = {first + place: {"content": text, "special": True} for place, text in added.items()}
    write_json(model / "tokenizer_config.json", {"added_tokens_decoder": listed} | settings)


def declare_kimi(model: Path, ranks: int, name=KIMI_CLASS) -> None:
    classes = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": [name, None]}}
    write_config(model, ranks, KIMI_TOKENS, bos_token="[BOS]", **classes)


def write_kimi(model: Path, tokens=FEW_TOKENS) -> None:
    write_ranks(model / "tiktoken.model", tokens)
    declare_kimi(model, len(tokens))


def write_tekken(model: Path, change=lambda tekken: None) -> None:
    """A file of the later kind, which lists its special tokens. Its last token is not in use."""
    special = ["<unk>", "</s>", "<pad>", "<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"]
    for name in ("AVAILABLE_TOOLS", "TOOL_RESULTS", "SYSTEM_PROMPT"):
        special += [f"[{name}]", f"[/{name}]"]
    special += ["[TOOL_CONTENT]", "[CALL_ID]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
    tekken = {
        "config": {
            "pattern": r"\p{L}+| ?\p{N}{1,2}|\s+(?!\S)|[\s,]",  # It drops other signs.
            "default_vocab_size": 30 + len(FEW_TOKENS) - 1,
            "default_num_special_tokens": 30,
            "version": "v13",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(FEW_TOKENS)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(special)
        ],
    }
    change(tekken)
    write_json(model / "tekken.json", tekken)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.fixture
def probe(build, model, tmp_path):
    def start(texts):
        (tmp_path / "texts").write_bytes(b"".join(text.encode() + b"\xff" for text in texts))
        return run([build / "test-bin/text_probe", "encode", model, tmp_path / "texts"])

    return start


@pytest.fixture
def ours(probe):
    def encode(texts):
        return [
            list(map(int, line.split())) for line in succeeded(probe(texts)).stdout.splitlines()
        ]

    return encode


@pytest.fixture
def theirs(model, tmp_path):
    def encode(kind, texts):
        peer_file("tiktoken")
        script = Path(__file__).with_name("peer_tiktoken.py")
        command = [sys.executable, script, kind, model, write_json(tmp_path / "texts.json", texts)]
        return json.loads(succeeded(run(command, environment=WITH_PEER)).stdout)

    return encode


@pytest.fixture
def assert_same_ids(ours, theirs):
    def check(kind, texts):
        results = zip(texts, ours(texts), theirs(kind, texts), strict=True)
        wrong = [text for text, ids, judged in results if ids != judged]
        assert not wrong, f"{len(wrong)} texts differ, such as {min(wrong, key=len)[:300]!r}"

    return check


@pytest.fixture
def refusal(probe):
    def message():
        result = probe(["a"])
        assert result.returncode == 2, result.stderr
        assert "remedy: " in result.stderr
        return result.stderr

    return message


def test_kimi(assert_same_ids, model):
    # No package has Kimi's own ranks, but Llama 4's are as many, and as rich in Chinese.
    shutil.copy(llama_file(4), model / "tiktoken.model")
    declare_kimi(model, 200_000)
    assert_same_ids("kimi", TEXTS + LONG)


def test_kimi_cuts_words_at_the_same_characters(assert_same_ids, model):
    # With every pair of bytes a token, a cut that moves changes the ids.
    pairs = [bytes(pair) for pair in itertools.product(range(256), repeat=2)]
    write_kimi(model, BYTES + pairs)
    # Unicode 3.2's characters, which every PCRE2 knows, less the middle of its largest blocks.
    codes = [
        *range(0x3410),
        *range(0x9F90, 0xAC10),
        *range(0xF8F0, 0x20010),
        *range(0xE0000, 0xE0080),
    ]
    known = [c for c in map(chr, codes) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs")]
    assert_same_ids("kimi", [f"a{c}a A{c}Aa 中{c}中 1{c}{c}!" for c in known])


@pytest.mark.parametrize("version", [3, 4])
def test_llama(assert_same_ids, model, version):
    shutil.copy(llama_file(version), model)
    assert_same_ids(f"llama{version}", TEXTS + LONG)


def test_llama_with_added_tokens(assert_same_ids, model):
    shutil.copy(llama_file(3), model)
    added = {0: "<|begin_of_text|>", 9: "<|eot_id|>"}
    write_config(model, 128_000, added, tokenizer_class="PreTrainedTokenizerFast")
    assert_same_ids("llama3", TEXTS)


def test_glm4(assert_same_ids, model, refusal):
    shutil.copy(llama_file(3), model)
    named = {"auto_map": {"AutoTokenizer": ["a/b--tokenization_chatglm.ChatGLM4Tokenizer", None]}}
    write_config(model, 128_000, {0: "<|endoftext|>", 2: "[gMASK]", 4: "<sop>"}, **named)
    assert_same_ids("glm4", TEXTS + LONG[:2])
    write_config(model, 128_000, {0: "<|endoftext|>", 2: "[gMASK]"}, **named)
    assert "tokenizer_config.json: lacks the start token <sop>" in refusal()


def test_published_tekken(assert_same_ids, model):
    shutil.copy(peer_file("mistral_common/data/tekken_240911.json"), model / "tekken.json")
    assert_same_ids("tekken", TEXTS + LONG)


def test_tekken_with_its_own_pattern_and_special_tokens(assert_same_ids, model):
    write_tekken(model)
    assert_same_ids("tekken", TEXTS)


@pytest.mark.parametrize("write", [write_kimi, write_tekken])
def test_tokenizer_json_wins(ours, model, write):
    write(model)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE], vocab_size=300, show_progress=False)
    tokenizer.save(str(model / "tokenizer.json"))
    assert ours([PROSE]) == [tokenizer.encode(PROSE).ids]


@pytest.mark.parametrize(("kind", "write"), [("kimi", write_kimi), ("tekken", write_tekken)])
def test_a_job_reads_the_files_and_carries_them_over(program, theirs, model, tmp_path, kind, write):
    model.rmdir()
    write_model(model, decoder_config(vocab_size=520))
    weights = set(model.iterdir())
    write(model)
    text = tmp_path / "text.txt"
    text.write_text(PROSE + "Voilà: 日本語 🙂<|im_end|>\n")
    ids = write_rows(tmp_path / "ids.jsonl", theirs(kind, [text.read_text()]))

    output = program.compress(model, "wanda-2of4", text)

    assert_same_checkpoint(output, program.compress(model, "wanda-2of4", ids))
    for file in set(model.iterdir()) - weights:
        assert (output / file.name).read_bytes() == file.read_bytes()
    scores = [program.evaluate(output, data)["perplexity"] for data in (text, ids)]
    assert scores[0] == scores[1]


def test_rank_files_may_be_in_any_order_and_have_windows_line_ends(ours, model):
    write_kimi(model)
    file = model / "tiktoken.model"
    file.write_bytes(b"\r\n".join(reversed(file.read_bytes().splitlines())) + b"\r\n\r\n")
    assert ours(["the river"]) == [[259, *b" ri", 258]]


@pytest.mark.parametrize("module", ["tokenization_kimi", "tokenization_moonshot"])
def test_the_models_own_code_must_have_kimis_pattern(ours, refusal, model, module):
    write_kimi(model)
    declare_kimi(model, len(FEW_TOKENS), f"{module}.TikTokenTokenizer")
    code = "".join(f'    r"""{alternative}""",\n' for alternative in KIMI_WORDS)
    (model / f"{module}.py").write_text(code)
    assert ours(["the"]) == [[259]]
    (model / f"{module}.py").write_text(code.replace("{1,3}", ""))
    assert "tiktoken.model: holds tiktoken's ranks but not their split pattern" in refusal()


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model", "qwen.tiktoken"])
def test_an_unknown_pattern_is_not_guessed(refusal, model, name):
    write_ranks(model / name, FEW_TOKENS)
    assert f"{name}: holds tiktoken's ranks but not their split pattern, and no " in refusal()
    declare_kimi(model, len(FEW_TOKENS), "house.TikTokenTokenizer")
    assert '"house.TikTokenTokenizer"' in refusal()
    write_config(model, len(FEW_TOKENS), {}, tokenizer_class="LlamaTokenizer")
    assert "add the model's tokenizer.json" in refusal()


def test_llamas_ranks_must_be_unchanged_and_have_no_class_of_their_own(refusal, model):
    ranks = llama_file(3).read_bytes()
    (model / "tokenizer.model").write_bytes(ranks.replace(b"IQ== 0\nIg== 1", b"Ig== 0\nIQ== 1"))
    assert "not their split pattern" in refusal()
    (model / "tokenizer.model").write_bytes(ranks)
    write_config(model, 128_000, {}, tokenizer_class="HouseTokenizer")
    assert '"HouseTokenizer"' in refusal()


BAD_RANKS = {
    "line 2 is not a token in base64": lambda text: text.replace("AQ== 1", "A!== 1"),
    "line 3 is not a token in base64": lambda text: text.replace("Ag== 2", "Ag==\0 2"),
    "line 4 is not a token in base64": lambda text: text.replace("Aw== 3", "Aw== -3"),
    "line 262 is not a token in base64": lambda text: text.removesuffix("261\n"),
    "line 2 repeats a token": lambda text: text.replace("AQ== 1", "AA== 1"),
    "has no token of rank 1\n": lambda text: text.replace("AQ== 1", "AQ== 999"),
    "has no token for the byte 0x01": lambda text: text.replace("AQ== 1", "AQE= 1"),
    "has no token for the byte 0x00": lambda text: "",
    "has 261 tokens, but": lambda text: "".join(text.splitlines(keepends=True)[:-1]),
    "is a large-file placeholder": lambda text: "version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("cause", BAD_RANKS)
def test_bad_rank_file(refusal, model, cause):
    write_kimi(model)
    file = model / "tiktoken.model"
    file.write_text(BAD_RANKS[cause](file.read_text()))
    assert f"{file}: {cause}" in refusal()


BAD_TEKKEN = {
    "config lacks `pattern`": lambda t: t["config"].pop("pattern"),
    "config.pattern: `\\w`": lambda t: t["config"].update(pattern=r"\w+"),
    "config.pattern: `$`": lambda t: t["config"].update(pattern=r"\s+$"),
    "config.pattern: `--`": lambda t: t["config"].update(pattern=r"[\p{L}--a]"),
    "config.pattern: the regular expression": lambda t: t["config"].update(pattern="(a"),
    "vocab has 262 tokens, but": lambda t: t["config"].update(default_vocab_size=2**31 - 1),
    "config.default_vocab_size leaves": lambda t: t["config"].update(default_vocab_size=7),
    "vocab[5].rank is not 5": lambda t: t["vocab"].pop(5),
    "vocab[5].token_bytes is not a token": lambda t: t["vocab"][5].update(token_bytes="BQ"),
    "vocab[5] repeats a token": lambda t: t["vocab"][5].update(token_bytes="AA=="),
    "lacks `special_tokens`": lambda t: t.pop("special_tokens"),
    "special_tokens lacks the start token": lambda t: t["special_tokens"].pop(3),
    "special_tokens[3].rank is past": lambda t: t["special_tokens"][3].update(rank=30),
}


@pytest.mark.parametrize("cause", BAD_TEKKEN)
def test_bad_tekken(refusal, model, cause):
    write_tekken(model, BAD_TEKKEN[cause])
    assert f"{model / 'tekken.json'}: {cause}" in refusal()


def test_tekken_that_is_cut_short(refusal, model):
    write_tekken(model)
    os.truncate(model / "tekken.json", 5000)
    assert f"{model / 'tekken.json'}: " in refusal()


@pytest.fixture
def to_ids(model, tmp_path):
    def convert(rows, *options, environment=WITH_PEER):
        data = write_json(tmp_path / "rows.json", rows)
        command = [sys.executable, TO_IDS, model, data, tmp_path / "ids.jsonl", *options]
        return run(command, environment=environment)

    return convert


def test_chats_in_tekkens_format(to_ids, theirs, model, tmp_path):
    peer_file("mistral_common")
    write_tekken(model)
    chat = [{"role": "user", "content": "the <s>"}, {"role": "assistant", "content": "river"}]
    assert "--template" in to_ids([{"messages": chat}], "--template", TO_IDS).stderr
    assert "pip install --upgrade mistral-common" in to_ids([PROSE], environment={}).stderr
    assert "row 1 is refused" in to_ids([{"messages": [chat[0] | {"role": "cook"}]}]).stderr

    succeeded(to_ids([{"messages": chat}, {"text": PROSE}]))

    question, answer, prose = theirs("tekken", ["the <s>", "river", PROSE])
    # Mistral's format is <s>[INST]question[/INST]answer</s>.
    expected = [[3, 4, *question[1:], 5, *answer[1:], 1], prose]
    assert read_rows(tmp_path / "ids.jsonl") == expected


def test_tokenizer_json_wins_for_chats_too(to_ids, model, tmp_path):
    peer_file("mistral_common")
    write_tekken(model)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE], vocab_size=300, show_progress=False)
    tokenizer.save(str(model / "tokenizer.json"))
    write_json(model / "config.json", decoder_config("Mistral"))
    write_json(model / "tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"})
    succeeded(to_ids([{"messages": [{"role": "user", "content": PROSE}]}]))
    assert read_rows(tmp_path / "ids.jsonl") == [tokenizer.encode(PROSE).ids]
