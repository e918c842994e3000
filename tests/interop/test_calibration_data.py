"""Every form of calibration data counts in full, or is refused with the line at fault."""

import json

import pytest
import tokenizers

import judge
from program import assert_same_checkpoint, report_of
from textbook import assert_lowest_scores_went, wanda_scores
from tiny_models import VOCABULARY, decoder_config, random_rows, write_model, write_rows

TEXT = "Ranks agree on scales and masks, then each writes its own files. Voilà: 日本語 🙂\n" * 3


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.mark.parametrize("order", [1, -1], ids=["ascending", "descending"])
def test_ragged_samples(program, llama, tmp_path, order):
    rows = random_rows([1, 7, 0, 300, 5000])[::order]
    job = {
        "calibration": {"length": 512, "inputs": "dense"},
        "prune": {"method": "wanda", "sparsity": 0.5},
    }

    output = program.compress(llama, job, write_rows(tmp_path / "ids.jsonl", rows), ranks=2)

    counts = report_of(output)["calibration"]
    assert [counts[key] for key in ("samples", "tokens", "cut", "dropped")] == [4, 820, 1, 1]
    dense, pruned = judge.weights_of(llama), judge.weights_of(output)

    def assert_calibrated_on(samples):
        seen = judge.activations(llama, {}, samples, "dense")
        for name, weight in dense.items():
            scores = wanda_scores(weight, seen[name])
            assert_lowest_scores_went(pruned[name] == 0, scores, job["prune"])

    assert_calibrated_on([row[:512] for row in rows if row])
    # The check is sharp enough to notice a single token, lost or added as padding.
    with pytest.raises(AssertionError):
        assert_calibrated_on([row[:512] for row in rows if len(row) > 1])


def test_text_and_token_ids_give_the_same_result(program, tmp_path):
    source = write_model(tmp_path / "model", decoder_config(vocab_size=300))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=300, show_progress=False)
    tokenizer.save(str(source / "tokenizer.json"))
    ids = tokenizer.encode(TEXT).ids
    (tmp_path / "plain.txt").write_text(TEXT)
    flags = ["--set", f"calibration.length={len(ids)}"]

    from_ids, from_text, from_lines = (
        program.compress(source, "wanda-2of4", data, flags, ranks=ranks)
        for data, ranks in (
            (write_rows(tmp_path / "ids.jsonl", [ids]), 1),
            (tmp_path / "plain.txt", 2),
            (write_lines(tmp_path / "text.jsonl", [json.dumps({"text": TEXT})]), 1),
        )
    )

    assert_same_checkpoint(from_ids, from_text)
    assert_same_checkpoint(from_ids, from_lines)
    assert report_of(from_text)["calibration"]["tokens"] == len(ids)


def test_text_needs_a_tokenizer(program, llama, tmp_path):
    data = write_lines(tmp_path / "plain.txt", [TEXT])
    assert "tokenizer.json" in program.refusal(llama, "wanda-2of4", data)


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ('{"input_ids": [1, 2', 2),
        (json.dumps({"input_ids": [1, VOCABULARY]}), 2),
        ('{"input_ids": [1, -1]}', 1),
        ('{"input_ids": [1, 2.5]}', 1),
        ('{"tokens": [1, 2]}', 1),
    ],
)
def test_a_bad_line_is_named_by_number(program, llama, tmp_path, line, ranks):
    good = json.dumps({"input_ids": [1, 2, 3]})
    data = write_lines(tmp_path / "ids.jsonl", [good] * 16 + [line, good])
    message = program.refusal(llama, "wanda-2of4", data, ranks=ranks)
    assert "ids.jsonl:17" in message or "line 17" in message


def test_data_that_is_absent_or_empty(program, llama, tmp_path):
    assert "--calibration" in program.refusal(llama, "w4a16-gptq")
    assert "absent.jsonl" in program.refusal(llama, "w4a16-gptq", tmp_path / "absent.jsonl")
    empty = write_rows(tmp_path / "empty.jsonl", [[]])
    assert "empty.jsonl" in program.refusal(llama, "w4a16-gptq", empty)
