"""The table that the program is built with still holds, on a sample."""

import re
from collections import Counter

import pytest

from family_configs import CONFIGS
from loaders import probes, sweep_check, sweep_models, sweep_probes, table, table_docs
from loaders.program import CHECKOUT
from loaders.sweep_jobs import MAIN_JOBS
from loaders.table import outcome_of
from loaders.transformers_judge import quieten
from loaders.verdicts import Verdicts

MODELS = ["falcon", "gemma3", "gpt_oss", "mixtral", "nemotron_h"]
PROBES = [
    "W8A8 experts",
    "NVFP4A16 experts",
    "format fp8 with an even partial block of rows",
    "3-D experts beside packed ones",
]


@pytest.fixture(autouse=True)
def sweep_environment(build, monkeypatch):
    from program import MPI_ENVIRONMENT

    for name, value in (MPI_ENVIRONMENT | {"SHARDPRESS_BUILD": str(build)}).items():
        monkeypatch.setenv(name, value)
    quieten()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_as_the_table_says(name, tmp_path):
    findings = sweep_check.Findings()
    sweep_check.check(name, tmp_path, findings)
    assert findings.faults == []
    runs = table.read("model")[name]["transformers"]["runs"]
    assert findings.counts["loads"] == sum(runs[job] == "loads" for job in MAIN_JOBS)


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_loads_as_the_table_says(name, tmp_path):
    probe = next(each for each in probes.all_probes() if each.name == name)
    (found,) = Verdicts(tmp_path).of_transformers([sweep_probes.subject_of(probe, tmp_path)])
    assert outcome_of(found) == outcome_of(table.read("probe")[name]["transformers"])


def test_the_table_is_of_the_pinned_loaders_and_covers_them():
    from loaders.sweep import pinned_versions

    assert next(iter(table.read("versions").values()))["versions"] == pinned_versions()
    assert list(table.read("model")) == sweep_models.model_names()
    assert list(table.read("probe")) == [probe.name for probe in probes.all_probes()]


def test_every_family_and_wrapper_has_a_measured_row():
    models = CHECKOUT / "src" / "models"
    sources = "".join(file.read_text() for file in (models / "families").glob("*.cpp"))
    types = dict(re.findall(r'const Family (k\w+)\{\s*(?:\.model_type = )?"([^"]+)"', sources))
    families = {types[each] for each in re.findall(r"&(k\w+)", (models / "family.cpp").read_text())}
    assert {"llama", "chatglm", "step3p7"} <= families
    measured = {
        row["type"]
        for row in table_docs.swept()
        if any(
            set(table_docs.main_runs(row, engine).values()) != {"untested"}
            for engine in table_docs.TITLES
        )
    }
    assert (families | {name.split("+")[0] for name in CONFIGS}) - measured == set()


def test_most_runs_load_right():
    rows = table_docs.swept()
    counts = Counter(
        each for row in rows for each in table_docs.main_runs(row, "transformers").values()
    )
    assert len({row["type"] for row in rows}) >= 100
    assert counts["loads"] >= 0.7 * counts.total()


def test_the_manual_has_the_tables_results():
    assert table_docs.PAGE.read_text() == table_docs.page()
