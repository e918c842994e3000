"""shardpress-ids reads data where users keep it, and gives each row exactly one start token."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mock_hub import serving_data_set
from shardpress_ids import command

CHECKOUT = Path(__file__).resolve().parents[2]
WORDS = ["<unk>", "<s>", "</s>", "user", "assistant", "hi", "hello"]
TURNS = (
    "{% for m in messages %}"
    "{% if m.role == 'robot' %}{{ raise_exception('unknown role') }}{% endif %}"
    "{{ m.role }} {{ m.content }}</s>"
    "{% endfor %}"
)
CHAT = json.dumps(
    {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]}
)
CHAT_IDS = [3, 5, 2, 4, 6, 2]


def make_model(folder: Path, template: str | None, adds_start: bool = True) -> Path:
    folder.mkdir()
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:3])
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs the script in this process, which saves importing transformers for every case."""

    def run(model: Path, data: str | bytes | Path, *options, name="chat.jsonl") -> tuple[int, str]:
        if not isinstance(data, Path):
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
            data = tmp_path / name
        arguments = [model, data, tmp_path / "ids.jsonl", *options]
        monkeypatch.setattr(sys, "argv", ["shardpress-ids", *map(str, arguments)])
        return command.main(), capsys.readouterr().err

    return run


def rows_of(file: Path) -> list[list[int]]:
    return [json.loads(line)["input_ids"] for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    ("opening", "adds_start", "start"),
    [("", True, [1]), ("{{ bos_token }}", True, [1]), ("<s>", False, [1]), ("", False, [])],
)
def test_start_token(opening, adds_start, start, convert, tmp_path):
    model = make_model(tmp_path / "model", opening + TURNS, adds_start)
    status, errors = convert(model, f"\ufeff{CHAT}\r\n\r\n{CHAT}")
    assert status == 0, errors
    assert rows_of(tmp_path / "ids.jsonl") == [start + CHAT_IDS] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (CHAT[:-1], "is not valid JSON"),
        ('{"prompt": "hi"}', "has no value for input_ids, messages, conversations, text"),
        ('{"messages": [{"role": "user"}]}', "lacks `role` or `content`"),
        ('{"input_ids": "1 2"}', "has a `input_ids` that is not a list"),
        (CHAT.replace("assistant", "robot"), "is refused by the chat template: unknown role"),
    ],
)
def test_bad_line_is_named_and_nothing_is_written(line, cause, convert, tmp_path):
    status, errors = convert(make_model(tmp_path / "model", TURNS), f"{CHAT}\n\n{line}\n")
    assert status == 2
    assert f"chat.jsonl: line 3 {cause}" in errors
    assert not list(tmp_path.glob("ids.*"))


def test_model_without_a_template_needs_one_given(convert, tmp_path):
    model = make_model(tmp_path / "model", None)
    status, errors = convert(model, CHAT)
    assert status == 2
    assert "has no chat template" in errors

    (tmp_path / "turns.jinja").write_text(TURNS)
    assert convert(model, CHAT, "--template", tmp_path / "turns.jinja")[0] == 0
    assert rows_of(tmp_path / "ids.jsonl") == [[1, *CHAT_IDS]]


def test_existing_output_is_kept(convert, tmp_path):
    (tmp_path / "ids.jsonl").write_text("earlier")
    status, errors = convert(make_model(tmp_path / "model", TURNS), CHAT)
    assert status == 2
    assert "already exists" in errors
    assert (tmp_path / "ids.jsonl").read_text() == "earlier"


def test_the_installed_script_makes_ids_that_the_program_reads(build, tmp_path):
    model, ids = make_model(tmp_path / "it's a model", TURNS), tmp_path / "ids.jsonl"
    (tmp_path / "chat.jsonl").write_text(CHAT)
    script = [sys.executable, build / "bin/shardpress-ids"]
    subprocess.run([*script, model, tmp_path / "chat.jsonl", ids], check=True)
    command = [build / "test-bin/text_probe", "calibration", model, ids, "8", "16", "0", "7"]
    assert subprocess.check_output(command, text=True).splitlines()[1] == "1 3 5 2 4 6 2"


def test_its_earlier_name_still_runs():
    script = CHECKOUT / "scripts/chat_to_ids.py"
    assert "--template" in subprocess.check_output([sys.executable, script, "--help"], text=True)


def table_file(write, rows) -> bytes:
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def write_arrow(opener):
    def write(table, sink):
        with opener(sink, table.schema) as writer:
            writer.write_table(table)

    return write


CHATS = [json.loads(CHAT)] * 2
SHAREGPT = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}
CHAT_FILES = {
    "a.parquet": table_file(pq.write_table, CHATS),
    "file.arrow": table_file(write_arrow(pa.ipc.new_file), CHATS),
    "stream.arrow": table_file(write_arrow(pa.ipc.new_stream), CHATS),
    "array.json": json.dumps(CHATS, indent=2),
    "a.jsonl.gz": gzip.compress(f"{CHAT}\n{CHAT}".encode()),
    "wide.jsonl": f"{CHAT}\r\n{CHAT}".encode("utf-16"),
    "sharegpt.json": json.dumps([SHAREGPT] * 2),
    "alpaca.csv.zst": pa.compress(b"instruction,input,output\nhi,,hello\nhi,,hello", "zstd", True),
}


@pytest.mark.parametrize("name", CHAT_FILES)
def test_chats_in_each_kind_of_file(name, convert, tmp_path):
    assert convert(make_model(tmp_path / "model", TURNS), CHAT_FILES[name], name=name) == (0, "")
    assert rows_of(tmp_path / "ids.jsonl") == [[1, *CHAT_IDS]] * 2


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'id,text\n1,"hi\nhello"\n2,\n3,<s> hi\n', []),
        ("a.csv", "\ufeffid;body\r\n1;hi hello\r\n2;hi\r\n", ["--column", "body"]),
        ("a.json", '["hi hello", "hi", "hello"]', ["--limit", 2]),
        ("a.json", '[[1, 5, 6], {"input_ids": [0, 1, 5], "attention_mask": [0, 1, 1]}]', []),
    ],
)
def test_texts_and_ids_need_no_template(name, content, options, convert, tmp_path):
    assert convert(make_model(tmp_path / "model", None), content, *options, name=name) == (0, "")
    assert rows_of(tmp_path / "ids.jsonl") == [[1, 5, 6], [1, 5]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.parquet", CHAT_FILES["a.parquet"][:-9], "cannot be read"),
        ("a.jsonl.gz", CHAT_FILES["a.jsonl.gz"][:-9], "cannot be read"),
        ("a.csv", "id,text\n1,hi, hello\n", "line 2 has more fields"),
        ("a.jsonl", b'{"text": "hi"}\n{"text": "caf\xe9"}', "line 2 is not valid UTF-8"),
        ("a.jsonl", '{"text": "hi", "text": "hello"}', "the value that starts on line 1 has a key"),
    ],
    ids=["parquet", "gzip", "commas", "latin-1", "key"],
)
def test_damaged_and_ambiguous_files(name, content, cause, convert, tmp_path):
    status, errors = convert(make_model(tmp_path / "model", TURNS), content, name=name)
    assert status == 2
    assert f"{name}: {cause}" in errors
    assert not list(tmp_path.glob("ids.*"))


def test_a_saved_data_set(convert, tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"text": [name]}) for name in ("hi", "hello")}
    DatasetDict(splits).save_to_disk(tmp_path / "set")
    model = make_model(tmp_path / "model", None)
    status, errors = convert(model, tmp_path / "set")
    assert status == 2
    assert "give --split: hi, hello" in errors
    assert convert(model, tmp_path / "set", "--split", "hello")[0] == 0
    assert rows_of(tmp_path / "ids.jsonl") == [[1, 6]]


def test_a_data_set_on_a_hub(build, tmp_path):
    files = {
        "data/train-00000-of-00001.parquet": table_file(pq.write_table, CHATS),
        "data/test-00000-of-00001.parquet": table_file(pq.write_table, CHATS[:1]),
    }
    model, output = make_model(tmp_path / "model", TURNS), tmp_path / "ids.jsonl"
    with serving_data_set("team/chats", files) as endpoint:
        subprocess.run(
            [sys.executable, build / "bin/shardpress-ids", model, "team/chats", output],
            env=os.environ
            | {
                "HF_ENDPOINT": endpoint,
                "HF_HOME": str(tmp_path / "home"),
                "HF_UPDATE_DOWNLOAD_COUNTS": "0",
                "HF_HUB_DISABLE_TELEMETRY": "1",
            },
            check=True,
            timeout=100,
        )
    assert rows_of(output) == [[1, *CHAT_IDS]] * 2


def test_plain_text_is_cut_at_lines(convert, tmp_path):
    model = make_model(tmp_path / "model", None)
    status, errors = convert(model, "hi hello\n" * 900, name="text.txt")
    assert status == 0, errors
    # 889 lines of 9 characters are the first to reach 8000.
    assert rows_of(tmp_path / "ids.jsonl") == [[1, *[5, 6] * 889], [1, *[5, 6] * 11]]


def test_token_ids_are_not_read_as_text(convert, tmp_path):
    status, errors = convert(make_model(tmp_path / "model", None), "1 5 6\n1, 6\n", name="ids.txt")
    assert (status, "looks like token ids" in errors) == (2, True)


def test_half_a_character_is_refused(convert, tmp_path):
    status, errors = convert(make_model(tmp_path / "model", None), '{"text": "\\ud800"}')
    assert (status, "line 1 has half of a surrogate pair" in errors) == (2, True)


def test_a_models_own_code_runs_only_on_request(convert, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    config = {"tokenizer_class": "House", "auto_map": {"AutoTokenizer": ["house.House", None]}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    status, errors = convert(model, '{"text": "hi"}')
    assert (status, "add --trust-remote-code" in errors) == (2, True)


def test_the_fault_is_laid_where_it_is(convert, tmp_path):
    model = make_model(tmp_path / "model", TURNS)
    (template := tmp_path / "own.jinja").write_text("{% for m in messages %}")
    (tmp_path / "bare").mkdir()
    assert (
        "own.jinja: the chat template is malformed"
        in convert(model, CHAT, "--template", template)[1]
    )
    assert "has no tokenizer files" in convert(tmp_path / "bare", CHAT)[1]
    assert "did you mean --limit?" in convert(model, CHAT, "--limt", 5)[1]
    assert "is no parquet file" in convert(model, "junk", name="data.parquet")[1]
    assert "over several lines" in convert(model, '{\n"text": "hi"\n}\n')[1]
