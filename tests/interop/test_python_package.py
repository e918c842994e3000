"""The Python module, over the build under test. scripts/check-install.sh tries its installation."""

import io

import pandas as pd
import pytest
import torch
from datasets import Dataset, DatasetDict

import shardpress
from chat_data import CHATS, JOB, MESSAGES, TEXTS, jsonl, write_chat_model
from program import MPI_ENVIRONMENT, NO_GPUS, assert_same_checkpoint, report_of
from shardpress import _program
from tiny_models import read_rows


@pytest.fixture(autouse=True)
def installed(build, monkeypatch):
    monkeypatch.setattr(_program, "PREFIX", build)
    for name, value in (MPI_ENVIRONMENT | NO_GPUS).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OMPI_MCA_rmaps_base_oversubscribe", "1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat") / "model")


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        ([row["text"] for row in TEXTS], TEXTS),
        (pd.DataFrame(TEXTS), TEXTS),
        (CHATS, MESSAGES),
        (Dataset.from_list(MESSAGES), MESSAGES),
        (Dataset.from_list(TEXTS).to_iterable_dataset(), TEXTS),
    ],
    ids=["texts", "frame", "chats", "data set", "stream"],
)
def test_data_in_memory_gives_what_its_file_gives(data, rows, program, model, tmp_path):
    report = shardpress.compress(model, tmp_path / "out", JOB, calibration=data, ranks=2, threads=1)
    assert report == report_of(tmp_path / "out")
    assert [rank["threads"] for rank in report["ranks"]] == [1, 1]
    jsonl(tmp_path / "rows.jsonl", rows)
    expected = program.compress(
        model, JOB, tmp_path / "rows.jsonl", environment=_program.environment()
    )
    assert_same_checkpoint(tmp_path / "out", expected)


def test_each_command_returns_its_report(program, llama, calibration, tmp_path, capsys):
    output, settings = tmp_path / "out", {"quantize.scheme": "W8A8"}
    forecast = shardpress.plan(llama, output, "fp8", settings=settings, ranks=4, quiet=True)
    assert capsys.readouterr().err == ""
    ids = [torch.tensor(row) for row in read_rows(calibration)]
    report = shardpress.compress(llama, output, "fp8", settings=settings, eval=ids)
    assert "compressing" in capsys.readouterr().err
    assert {module["scheme"] for module in report["modules"]} == {"W8A8"}
    assert forecast["output_bytes"] == report["output_bytes"]
    scores = shardpress.evaluate(output, ids, llama, max_kl=1)
    assert scores == program.evaluate(output, calibration, "--reference", llama)
    assert scores["kl"] == report["quality"]["kl"]
    assert shardpress.verify(output)["intact"]


def test_failed_checks_raise_with_their_reports(llama, calibration, tmp_path):
    shardpress.compress(llama, tmp_path, "fp8")
    with pytest.raises(shardpress.CheckFailed, match="is above 1e-09") as failure:
        shardpress.evaluate(tmp_path, calibration, llama, max_kl=1e-9, ranks=2)
    assert failure.value.report["kl"] > 1e-9
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(shardpress.CheckFailed, match="a loader may read it"):
        shardpress.verify(tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_programs_errors_are_raised(ranks, llama, tmp_path):
    with pytest.raises(shardpress.InputError) as failure:
        shardpress.compress(llama, tmp_path / "out", "w4a16-gtpq", ranks=ranks)
    assert failure.value.cause == "w4a16-gtpq: no such job file or recipe"
    assert failure.value.remedy.startswith("did you mean w4a16-gptq?")


def test_what_is_no_data_or_launcher_is_refused(llama, tmp_path):
    for data, cause in (
        (DatasetDict(train=Dataset.from_list(TEXTS)), "is a mapping with the keys train"),
        (["text", None], "item 2 is of type NoneType"),
        ([__file__], "is a list of files"),
        (io.StringIO("text"), "is an open file"),
    ):
        with pytest.raises(shardpress.InputError, match=cause):
            shardpress.evaluate(llama, data)
    with pytest.raises(shardpress.InputError, match="absent: No such file"):
        shardpress.verify(tmp_path, launcher=[str(tmp_path / "absent")])
    with pytest.raises(shardpress.RunError, match="ended with status 1"):
        shardpress.verify(tmp_path, launcher=["false"])


def test_a_mistyped_output_is_not_asked_of_the_hub(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(shardpress.InputError, match="out/w4: no such folder or file"):
        shardpress.evaluate("out/w4", ["text"])
