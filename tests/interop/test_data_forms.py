"""Data in each form that users keep gives the weights of transformers' token ids for it."""

import csv
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from chat_data import (
    ALPACA,
    CHATS,
    JOB,
    MESSAGES,
    PAIRS,
    TEXTS,
    WITH_PYTHON,
    WORDS,
    as_lines,
    jsonl,
    write_chat_model,
)
from program import assert_same_checkpoint, report_of, succeeded, the_error
from tiny_models import write_json, write_rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture(scope="module")
def ids(model, tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = {
        "chats": [tokenizer.apply_chat_template(chat)["input_ids"] for chat in CHATS],
        "texts": [tokenizer(row["text"])["input_ids"] for row in TEXTS],
    }
    folder = tmp_path_factory.mktemp("ids")
    return {kind: write_rows(folder / f"{kind}.jsonl", each) for kind, each in rows.items()}


@pytest.fixture(scope="module")
def expected(program, model, ids):
    return {kind: program.compress(model, JOB, file) for kind, file in ids.items()}


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def table(path, rows, **options):
    with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)


def packed_table(path, rows):
    table(path, rows)
    path.write_bytes(zstd(path.read_bytes()))


def parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)


def arrow(path, rows):
    data = pa.Table.from_pylist(rows)
    with pa.ipc.new_file(path, data.schema) as writer:
        writer.write_table(data)


def saved_splits(path, rows):
    from datasets import Dataset, DatasetDict, load_from_disk

    splits = DatasetDict(train=Dataset.from_list(rows), test=Dataset.from_list(rows[:3]))
    splits.save_to_disk(path, num_shards={"train": 3, "test": 1})
    load_from_disk(path).map(lambda row: {"seen": True})  # This leaves cache files there.


def hub_download(path, rows):
    (path / "data").mkdir(parents=True)
    (path / "README.md").write_text("# Chats")
    for name in ("README_zh.md", "LICENSE-DATA.txt", "about.md"):
        (path / name).write_text("w1 w2 w3")
    (path / ".gitattributes").write_text("*.parquet filter=lfs")
    parquet(path / "data/train-00000-of-00002.parquet", rows[:25])
    parquet(path / "data/train-00001-of-00002.parquet", rows[25:])
    parquet(path / "data/test-00000-of-00001.parquet", rows[:2])


def nested_splits(path, rows):
    for name, own in {
        "train/test_cases.jsonl": rows[:9],
        "train_test_split/train-0-of-1.jsonl": rows[9:],
        "train_test_split/test-0-of-1.jsonl": rows[:2],
        "training/test.jsonl": rows[:2],
    }.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        jsonl(path / name, own)


def mixed_folder(path, _):
    (path / "b").mkdir(parents=True)
    jsonl(path / "test.jsonl", MESSAGES[:2])
    (path / "picture.png").write_bytes(b"\x89PNG")
    jsonl(path / "a.jsonl", MESSAGES[:10])
    table(path / "b/1.csv", ALPACA[10:30])
    write_json(path / "c-train.json", CHATS[30:])


SHAREGPT = [
    {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": answer}]}
    for asked, answer in PAIRS
]
TURNS = [{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS]
SPEAKERS = [
    {"messages": [{"role": " Human", "content": asked}, {"from": "Bot", "value": answer}]}
    for asked, answer in PAIRS
]
# The template prints a list as Python does, and raises no error.
PARTS = [
    {
        "messages": [
            each | {"content": [{"type": "image"}, {"type": "text", "text": each["content"]}]}
            for each in chat
        ]
    }
    for chat in CHATS
]
LISTS = [
    {
        "instruction": each["instruction"],
        "context": each["input"] and [each["input"]],
        "response": chat[1:],
    }
    for each, chat in zip(ALPACA, CHATS, strict=True)
]
FORMS = {
    "messages.jsonl": (jsonl, [*MESSAGES[:5], {"messages": []}, *MESSAGES[5:]]),
    "sharegpt.json": (write_json, SHAREGPT),
    "alpaca.json": (write_json, ALPACA),
    "pairs.jsonl": (jsonl, [{"prompt": asked, "completion": answer} for asked, answer in PAIRS]),
    "turns.jsonl": (jsonl, TURNS),
    "turns.csv": (table, TURNS),
    "speakers.jsonl": (jsonl, SPEAKERS),
    "parts.jsonl": (jsonl, PARTS),
    "lists.jsonl": (jsonl, LISTS),
    "nested": (nested_splits, MESSAGES),
    "messages.parquet": (parquet, MESSAGES),
    "alpaca.arrow": (arrow, ALPACA),
    "messages.csv": (table, MESSAGES),
    "alpaca.tsv": (lambda *given: table(*given, delimiter="\t"), ALPACA),
    "alpaca.csv.zst": (packed_table, [{"instruction": " ", "input": "", "output": ""}, *ALPACA]),
    "messages.jsonl.zst": (
        lambda path, rows: path.write_bytes(zstd(as_lines(rows[:9])) + zstd(as_lines(rows[9:]))),
        MESSAGES,
    ),
    "saved": (saved_splits, MESSAGES),
    "downloaded": (hub_download, SHAREGPT),
    "mixed": (mixed_folder, None),
    "texts.parquet": (parquet, TEXTS),
    "texts.csv": (lambda *given: table(*given, delimiter=";", encoding="utf-8-sig"), TEXTS),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_weights_of_its_ids(name, ranks, program, model, expected, tmp_path):
    write, rows = FORMS[name]
    write(tmp_path / name, rows)
    output = program.compress(model, JOB, tmp_path / name, ranks=ranks, environment=WITH_PYTHON)
    assert_same_checkpoint(output, expected["texts" if rows is TEXTS else "chats"])
    assert report_of(output)["calibration"]["available"] == 40


def test_eval_reads_chats_and_takes_the_split_for_testing(program, model, ids, tmp_path):
    hub_download(tmp_path / "set", MESSAGES)
    found = program.evaluate(model, tmp_path / "set", ranks=2, environment=WITH_PYTHON)
    assert found == program.evaluate(model, ids["chats"], "--samples", 2)


def test_a_finished_job_knows_its_data_in_another_form(program, model, ids, tmp_path):
    parquet(data := tmp_path / "chats.parquet", MESSAGES)
    output = program.compress(model, JOB, data, environment=WITH_PYTHON)
    assert (
        "already finished"
        in succeeded(program.try_compress(model, output, JOB, ids["chats"])).stdout
    )
    parquet(data, MESSAGES[::-1])
    changed = program.try_compress(model, output, JOB, data, environment=WITH_PYTHON)
    assert "the calibration data is" in the_error(changed)


def test_a_template_gets_the_same_date_on_any_day(program, tmp_path):
    model = write_chat_model(tmp_path / "model", "w{{ strftime_now('%y%-j') | int - 200 }} w7")
    jsonl(tmp_path / "chat.jsonl", MESSAGES[:1])
    # The first day of 2026 gives 261, and so the word w61.
    ids = write_rows(tmp_path / "ids.jsonl", [[WORDS.index("w61"), WORDS.index("w7")]])
    found = program.evaluate(model, tmp_path / "chat.jsonl", environment=WITH_PYTHON)
    assert found == program.evaluate(model, ids)


def test_tool_calls_and_parts_suit_a_template_that_takes_only_strings(program, tmp_path):
    template = "{% for m in messages %}{{ m.role + ' ' + m.content }}</s>{% endfor %}"
    model = write_chat_model(tmp_path / "model", template)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    parts = [{"type": "text", "text": text} for text in ("w1", "w2")]
    turns = [{"from": "function_call", "value": "w3"}, {"from": "chatgpt", "value": "w4"}]
    rows = [{"messages": [{"role": "user", "content": parts}, call]}, {"conversations": turns}]
    jsonl(tmp_path / "chats.jsonl", rows)
    words = ("user w1 w2 </s> assistant </s>", "assistant w3 </s> assistant w4 </s>")
    ids = write_rows(
        tmp_path / "ids.jsonl", [list(map(WORDS.index, each.split())) for each in words]
    )
    found = program.evaluate(model, tmp_path / "chats.jsonl", environment=WITH_PYTHON)
    assert found == program.evaluate(model, ids)


def test_no_turn_is_lost_to_a_template_that_skips_what_it_does_not_know(program, ids, tmp_path):
    known = "{% if m.role in ('user', 'assistant') and m.content is string %}"
    template = (
        "{% for m in messages %}"
        + known
        + "{{ m.role }} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    model = write_chat_model(tmp_path / "model", template)
    jsonl(data := tmp_path / "chats.jsonl", PARTS)
    found = program.evaluate(model, data, environment=WITH_PYTHON)
    assert found == program.evaluate(model, ids["chats"])
    jsonl(data, [{"messages": [*CHATS[0], {"role": "critic", "content": "w1"}]}])
    message = program.refusal(model, JOB, data, environment=WITH_PYTHON)
    assert "line 1 has the role 'critic', which the chat template leaves out" in message


def test_a_template_that_reads_only_parts_gets_them(program, tmp_path):
    template = (
        "{% for m in messages %}{% for p in m.content %}w7 {{ p.text }} {% endfor %}{% endfor %}"
    )
    model = write_chat_model(tmp_path / "model", template)
    parts = [{"type": "text", "text": text} for text in ("w1", "w2")]
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "content": "w3"}]
    jsonl(data := tmp_path / "chats.jsonl", [{"messages": chat}])
    words = ("w7", "w1", "w7", "w2", "w7", "w3")
    ids = write_rows(tmp_path / "ids.jsonl", [list(map(WORDS.index, words))])
    assert program.evaluate(model, data, environment=WITH_PYTHON) == program.evaluate(model, ids)


def test_without_a_template_pairs_are_text_and_chats_are_refused(program, tmp_path):
    model = write_chat_model(tmp_path / "model", None)
    jsonl(tmp_path / "alpaca.jsonl", ALPACA)
    jsonl(tmp_path / "texts.jsonl", TEXTS)
    found = program.evaluate(model, tmp_path / "alpaca.jsonl", environment=WITH_PYTHON)
    assert found == program.evaluate(model, tmp_path / "texts.jsonl")
    jsonl(tmp_path / "chats.jsonl", MESSAGES)
    message = program.refusal(model, JOB, tmp_path / "chats.jsonl", environment=WITH_PYTHON)
    assert "has no chat template" in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.jsonl",
            as_lines([MESSAGES[0], {"messages": [{"role": "user"}]}]),
            "line 2 lacks `role`",
        ),
        ("a.jsonl", as_lines([{"prompt": "w1"}]), "line 1 has a prompt and no answer"),
        (
            "a.csv",
            b"id,body\n1,w1\n",
            'line 2 has neither `text` nor `input_ids`, and is no chat; its keys are "body", "id"',
        ),
        ("a.csv", b"text\nw1,w2\n", "line 2 has more fields"),
        ("a.tsv", b'id\ttext\n1\t"w1," w2\n', "line 2 has a double quote out of place"),
        (
            "a.jsonl",
            as_lines([{"prompt": "w1", "output": {"a": 1}}]),
            "line 1 has no text under `output`",
        ),
        ("a.parquet", b"PAR1\x15 and no more", "cannot be read"),
        ("a.jsonl.zst", zstd(as_lines(TEXTS))[:-9], "is a Zstandard file that is cut short"),
        (
            "a.jsonl.zst",
            zstd(as_lines(TEXTS)) + b"{}\n\n\n\n",
            "is a Zstandard file that is damaged",
        ),
        (
            "a.csv.zst",
            zstd(b"text\n" + b"w1 w2\n" * 99999)[:-4],
            "cannot be read: Truncated",
        ),
    ],
    ids=[
        "role",
        "answer",
        "column",
        "fields",
        "quote",
        "object",
        "parquet",
        "cut",
        "appended",
        "cut table",
    ],
)
def test_bad_data_is_named_once_for_all_ranks(name, content, cause, program, model, tmp_path):
    (tmp_path / name).write_bytes(content)
    message = program.refusal(model, JOB, tmp_path / name, ranks=2, environment=WITH_PYTHON)
    assert f"{name}: {cause}" in message


def test_the_line_that_installs_the_helper_is_given(program, model, tmp_path):
    jsonl(data := tmp_path / "chats.jsonl", MESSAGES)
    bare = tmp_path / "bare-python"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S -E "$@"\n')
    bare.chmod(0o755)
    for python, cause in {
        tmp_path / "absent": "cannot be started",
        "false": "ended before",
        bare: "lacks transformers",
    }.items():
        message = program.refusal(model, JOB, data, environment={"SHARDPRESS_PYTHON": str(python)})
        assert cause in message
        assert "pip install transformers jinja2" in message


def test_text_needs_no_python_in_a_folder_or_in_zstandard(program, model, expected, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.jsonl.zst").write_bytes(zstd(as_lines(TEXTS[:20])))
    write_json(tmp_path / "set/b.json", TEXTS[20:])
    output = program.compress(
        model, JOB, tmp_path / "set", environment={"SHARDPRESS_PYTHON": "false"}
    )
    assert_same_checkpoint(output, expected["texts"])
