"""Files as editors and other systems save them give the clean file's result, or a clear refusal."""

import gzip
import json
import math
import shutil

import pytest
import tokenizers

from program import assert_same_checkpoint, succeeded, the_error
from tiny_models import decoder_config, read_json, write_json, write_model

TEXTS = [f"Ranks agree on scale {n}. Voilà: 日本語 🙂" for n in range(6)]
JOB = {"quantize": {"scheme": "W4A16", "method": "gptq"}, "max_shard_size": "5GB"}
CLEAN = {
    "data.txt": "\n".join(TEXTS) + "\n",
    "data.jsonl": "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
    "job.json": json.dumps(JOB, indent=2) + "\n",
}
ENCODINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16 LE": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip, joined": lambda text: b"".join(gzip.compress(t.encode()) for t in (text[:9], text[9:])),
    "gzip of UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
}
LAYOUTS = {
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}
JOB_SPELLINGS = {
    "comments": lambda text: "// Ours.\n" + text.replace("{", "{ # one\n/* two, */", 1),
    "trailing comma": lambda text: text.replace('"gptq"', '"gptq",'),
    "letter case": lambda text: text.replace("W4A16", "w4a16").replace("gptq", "GPTQ"),
    "5 GB": lambda text: text.replace("5GB", "5 gb"),
    "5 GiB": lambda text: text.replace("5GB", "5 GiB"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("forms") / "model", decoder_config(vocab_size=300))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS, vocab_size=300, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def compress_with(program, model):
    """Runs the job with one file given, and the others clean."""

    def run(name, content):
        folder = program.fresh_path("")
        for each, text in CLEAN.items():
            (folder / each).write_text(text)
        (folder / name).write_bytes(content)
        data = folder / ("data.jsonl" if name == "job.json" else name)
        return program.compress(model, folder / "job.json", data)

    return run


@pytest.fixture(scope="module")
def clean(compress_with):
    return {name: compress_with(name, text.encode()) for name, text in CLEAN.items()}


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name in CLEAN for form in ENCODINGS]
    + [(name, form) for name in ("data.jsonl", "job.json") for form in LAYOUTS],
)
def test_each_way_to_save_a_file(compress_with, clean, name, form):
    content = (ENCODINGS | LAYOUTS)[form](CLEAN[name])
    assert_same_checkpoint(compress_with(name, content), clean[name])


@pytest.mark.parametrize("form", JOB_SPELLINGS)
def test_each_way_to_spell_a_job(compress_with, clean, form):
    output = compress_with("job.json", JOB_SPELLINGS[form](CLEAN["job.json"]).encode())
    assert_same_checkpoint(output, clean["job.json"])


@pytest.mark.parametrize(("size", "warns"), [("5", True), ("5GB", False)])
def test_a_size_that_has_lost_its_unit_is_pointed_out(program, model, size, warns):
    for command, *flags in (
        ["compress", "--job", "fp8", "--set", f"max_shard_size={size}"],
        ["convert", "--to", "hf", "--max-shard-size", size],
    ):
        result = succeeded(program.run(command, model, program.fresh_path("output"), *flags))
        assert ("a shard may hold only 5 bytes" in result.stderr) == warns


def test_a_format_without_shards_ignores_their_size(program, model):
    for command, *flags in (
        ["compress", "--job", "trtllm-w8a16", "--set", "max_shard_size=5"],
        ["convert", "--to", "trtllm", "--max-shard-size", "5"],
        ["convert", "--to", "torch", "--max-shard-size", "5"],
    ):
        result = succeeded(program.run(command, model, program.fresh_path("output"), *flags))
        assert "a shard may hold only" not in result.stderr


@pytest.mark.parametrize(("size", "same"), [("20 KiB", 20480), ("20kb", 20000), ("0.02 MB", 20000)])
def test_a_size_is_its_bytes(program, model, size, same):
    spelt, plain = (
        program.compress(model, "fp8", flags=["--set", f"max_shard_size={each}"])
        for each in (size, same)
    )
    assert_same_checkpoint(spelt, plain)
    assert len(list(spelt.iterdir())) > len(list(program.compress(model, "fp8").iterdir()))


def test_a_data_sets_name_leads_to_the_helper(program, model):
    assert " team/chats chats.ids.jsonl" in program.refusal(model, JOB, "team/chats")


@pytest.mark.parametrize("name", ["data.json", "data.jsonl", "data.JSON.gz", "data"])
@pytest.mark.parametrize("rows", [TEXTS, [{"text": text} for text in TEXTS]], ids=["texts", "rows"])
def test_an_array_in_place_of_json_lines(compress_with, clean, name, rows):
    content = json.dumps(rows, indent=1).encode()
    output = compress_with(name, gzip.compress(content) if name.endswith("gz") else content)
    assert_same_checkpoint(output, clean["data.jsonl"])


@pytest.mark.parametrize("form", ["byte-order mark", "CRLF", "UTF-16 LE"])
def test_a_config_that_was_edited(program, model, clean, tmp_path, form):
    source = shutil.copytree(model, tmp_path / "model")
    (source / "config.json").write_bytes(ENCODINGS[form]((model / "config.json").read_text()))
    (tmp_path / "data.txt").write_text(CLEAN["data.txt"])
    assert_same_checkpoint(program.compress(source, JOB, tmp_path / "data.txt"), clean["data.txt"])


def test_spaces_and_accents_in_every_path(program, model, clean, tmp_path):
    folder = tmp_path / "Zoë's files (2)"
    source = shutil.copytree(model, folder / "modèle [v2]")
    (folder / "données été.txt").write_text(CLEAN["data.txt"])
    job = write_json(folder / "tâche 1.json", JOB | {"calibration": {"data": "données été.txt"}})
    output, flags = folder / "résultat final", ["--scratch", folder]
    succeeded(program.try_compress(source, output, job, flags=flags, ranks=2))
    assert_same_checkpoint(output, clean["data.txt"])
    succeeded(program.run("verify", output))


def test_a_recipe_in_capitals(program, model):
    assert_same_checkpoint(program.compress(model, "FP8"), program.compress(model, "fp8"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"prune": {\n"sparsity": 50}}', "line 3: 'prune.sparsity' is 50, but must be below 1"),
        ('{\n"prune": {"sparsity": "50%"}}', "line 2: 'prune.sparsity' is \"50%\""),
        ('{"prune": {},\n\n"prune": {}}', 'line 3: the key "prune" is also on line 1'),
        ('{"overrides": [{"match": "a"},\n{"match": "a",\n"match": "b"}]}', "line 3: the key"),
        ('{"ignore": ["a",\n1\n,\n"b"]}', "line 2: 'ignore' is 1"),
        ('{"ignore": [\n"a",\n[\n]]}', "line 3: 'ignore' is []"),
        ('/* a\nb */ {"quantize": {"schema": "FP8"}}', "line 2: unknown key 'quantize.schema'"),
        ('{"quantize": {},\n"max_shard_size": "5,5 GB"}', "line 2: 'max_shard_size'"),
        ('{\r"prune": {\r"sparsity": 50}}', "line 3: 'prune.sparsity'"),
        ('{"prune": {"sparsity": NaN}}', "'prune.sparsity' is NaN"),
        (r'{"ignore": ["re:a\.b"]}', "a backslash in a string must be doubled"),
        ('{"prune": {}\n"strict": true}', "a comma seems to be missing"),
        ('{"strict": True}', "true, false and null small letters"),
        ("quantize:\n  scheme: FP8\n", "keys and words need double quotes"),
        ('{"prune": {"sparsity": .5}}', "a digit before its point"),
        ('{"prune":\u00a0{}}', "non-breaking space"),
        ("{\n“quantize”: {}}", "line 2"),
        ('{"quantize": {}}\n{"prune": {}}', "line 2"),
    ],
)
def test_an_ambiguous_job_is_refused_by_line(program, model, tmp_path, text, cause):
    (tmp_path / "job.json").write_text(text)
    message = program.refusal(model, tmp_path / "job.json")
    assert cause in message
    assert "exception" not in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"text": "a"}\n{"text": "a", "text": "b"}', "line 2 has a key twice"),
        (gzip.compress(CLEAN["data.jsonl"].encode())[:-9], "is a gzip file that is cut short"),
        (gzip.compress(b'{"text": "a"}\n') + b'{"text": "b"}\n', "is a gzip file that is damaged"),
        (CLEAN["data.jsonl"].encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ('{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2 is not valid UTF-8"),
        (b'{\n  "text": "a"\n}\n', "line 1 starts an object that goes on over several lines"),
        (b'{"text": NaN}', 'its keys are "text" (null)'),
    ],
    ids=["key", "gzip", "row after gzip", "no mark", "cp1252", "indented", "no text"],
)
def test_ambiguous_data_is_refused(program, model, tmp_path, content, cause):
    (tmp_path / "data.jsonl").write_bytes(content)
    assert cause in program.refusal(model, JOB, tmp_path / "data.jsonl")


def test_a_folder_of_the_hubs_cache(program, model, tmp_path):
    """Its files are links to blobs, and after a download by revision nothing is named main."""
    repository = tmp_path / "models--team--model"
    snapshot = repository / "snapshots" / ("1" * 40)
    snapshot.mkdir(parents=True)
    blobs = shutil.copytree(model, repository / "blobs")
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
    assert_same_checkpoint(program.compress(repository, "fp8"), program.compress(model, "fp8"))
    cache = {"HF_HUB_CACHE": str(tmp_path)}
    assert str(snapshot) in the_error(program.run("inspect", "team/model", environment=cache))

    (repository / "snapshots" / ("2" * 40)).mkdir()
    assert "several revisions" in program.refusal(repository, "fp8")


def test_pythons_nan_beside_a_text(compress_with, clean):
    rows = "".join(json.dumps({"text": text, "score": math.nan}) + "\n" for text in TEXTS)
    assert_same_checkpoint(compress_with("data.jsonl", rows.encode()), clean["data.jsonl"])


def test_pythons_infinity_stays_in_a_config(program, model, tmp_path):
    source = shutil.copytree(model, tmp_path / "model")
    added = {"time_step_limit": [-math.inf, math.inf], "motto": "to Infinity"}
    write_json(source / "config.json", read_json(model / "config.json") | added)

    output = program.compress(source, "fp8")

    succeeded(program.run("verify", output))
    succeeded(program.run("convert", output, tmp_path / "dense", "--to", "hf"))
    succeeded(program.run("convert", source, tmp_path / "trt", "--to", "trtllm"))
    succeeded(program.run("convert", tmp_path / "trt", tmp_path / "back", "--to", "hf"))
    for folder in (output, tmp_path / "dense", tmp_path / "back"):
        assert read_json(folder / "config.json").items() >= added.items()


def test_a_path_from_home(program, model, tmp_path):
    write_json(tmp_path / "job.json", {"quantize": {"scheme": "FP8_DYNAMIC"}, "output": "~/out"})
    (home := tmp_path / "home").mkdir()
    arguments = ["compress", model, "--job", tmp_path / "job.json"]
    succeeded(program.run(*arguments, environment={"HOME": str(home)}))
    assert_same_checkpoint(home / "out", program.compress(model, "fp8"))


def test_next_to_no_text_is_refused(program, model, tmp_path):
    (tmp_path / "blank.txt").write_text("\n\n \n")
    assert "blank.txt: gives only" in program.refusal(model, "wanda", tmp_path / "blank.txt")
