"""The accuracy benchmark's arithmetic: its scores, its ratios, and the names of its results."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import quality
from accuracy import records
from accuracy.entries import ENTRIES
from accuracy.goals import KL_GOALS, TIME_GOALS
from accuracy.report import markdown

TESTS = {"prose": "prose.jsonl", "code": "code.jsonl"}


def record(*divergences, seconds=1.0):
    scores = {
        ids: {"kl": kl, "perplexity": 2.0, "source_perplexity": 1.5}
        for ids, kl in zip(TESTS.values(), divergences, strict=False)
    }
    return records.Record("version", [], 1, seconds, 2 * seconds, 1, scores)


def predicting(*distributions):
    return quality.Predictions(torch.tensor(distributions).log(), torch.nn.Identity())


def test_kl_is_from_the_source_and_a_mean_over_all_tokens(monkeypatch):
    monkeypatch.setattr(quality, "TOKENS_AT_ONCE", 2)
    dense = predicting([0.5, 0.5], [0.5, 0.5], [0.5, 0.5])
    own = predicting([0.5, 0.5], [0.25, 0.75], [0.125, 0.875])
    targets = quality.targets_of(torch.tensor([[1, 1, 0, 0]]))

    assert quality.compare(own, dense, targets) == pytest.approx(
        {"perplexity": (2 * 4 * 8) ** (1 / 3), "kl": math.log(4 / 3 * 16 / 7) / 2 / 3}
    )
    assert quality.compare(dense, dense, targets) == pytest.approx({"perplexity": 2, "kl": 0})


def test_each_text_has_its_own_best_peer():
    report = markdown(
        [],
        {
            "peer-w4a16-gptq": record(0.4, 0.1),
            "peer-w4a16-awq": record(0.25, 0.2),
            "w4a16-gptq": record(0.01, 0.01, seconds=10),
            "w4a16-best": record(0.2, 0.1, seconds=30),
        },
        TESTS,
    )

    assert "`peer-w4a16-gptq` | KL, prose | 0.500 | 0.75 | yes |" in report
    assert "`peer-w4a16-awq`, the best of 2 run of 7 | KL, prose | 0.800 | 0.9 | yes |" in report
    assert "`peer-w4a16-gptq`, the best of 2 run of 7 | KL, code | 1.000 | 0.9 | no |" in report
    assert "`w4a16-gptq` | time | 3.000 | 4 | yes |" in report


def test_an_entry_that_lacks_a_text_counts_as_not_run():
    report = markdown([], {"peer-w4a16-gptq": record(0.4), "w4a16-best": record(0.2, 0.1)}, TESTS)

    assert "Not run: peer-w4a16-gptq," in report
    assert "Ratio" not in report


def test_goals_name_only_entries():
    for goal in (*KL_GOALS, *TIME_GOALS):
        assert {goal.entry, *goal.rivals} <= ENTRIES.keys()


def test_a_result_is_kept_by_its_settings_and_data_but_not_its_title():
    ids, entry = Path("a.jsonl"), ENTRIES["peer-w4a16-gptq"]

    assert len({records.key(each, ids) for each in ENTRIES.values()}) == len(ENTRIES)
    assert records.key(entry, ids) != records.key(entry, Path("b.jsonl"))
    assert records.key(entry, ids) == records.key(replace(entry, title="other"), ids)
