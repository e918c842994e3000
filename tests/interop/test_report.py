"""report.html, as a browser shows it."""

import json
import os

import pytest
import torch

import judge
import mixtures
from browser import opened
from program import assert_same_checkpoint, modules_of, report_of, succeeded
from tiny_models import decoder_config, random_tensors, write_checkpoint, write_rows

MARKUP = """<img src=x onerror="document.title='run'">&amp;'$(touch run)`touch run`</script>"""


def page_of(output, tmp_path):
    return opened(output / "shardpress" / "report.html", tmp_path / "profile")


def run_in_shell(program, command, output, *inputs):
    """In the folder that holds the output, with the inputs beside it, as the page says."""
    folder = output.parent
    for path in inputs:
        (folder / path.name).symlink_to(path)
    path = {"PATH": f"{program.executable.parent}:{os.environ['PATH']}"}
    succeeded(program.start(["sh", "-c", command], path, cwd=folder))
    assert not (folder / "run").exists()


def test_names_stay_text_and_the_commands_work(program, tmp_path):
    worst = f"blocks.1.{MARKUP}"
    generator = torch.Generator().manual_seed(0)
    names = [f"blocks.{block}.{part}" for block in (0, 1) for part in ("first", MARKUP)]
    tensors = {f"{name}.weight": torch.rand(64, 128, generator=generator) for name in names}
    tensors[f"{worst}.weight"][:, 0] = 16
    source = write_checkpoint(tmp_path / "<b>it's", {"model_type": "house"}, tensors)
    output = tmp_path / "<i>out $(touch run) 'a'"
    result = succeeded(program.try_compress(source, output, {"quantize": {"scheme": "W4A16"}}))
    assert "report.html" in result.stdout
    assert worst in result.stdout

    with page_of(output, tmp_path) as page:
        assert page.texts("h1") == [output.name]
        assert page.texts("img, script, b, i, link, iframe") == []
        assert page.texts("td code") == [worst]
        assert any(MARKUP in heading for heading in page.texts("th"))
        assert len(page.seen("Network.requestWillBeSent")) == 1
        assert page.seen("Log.entryAdded") == []
        serve, verify, again, spare = page.texts(".command")

    assert serve.startswith("vllm serve ")
    for command in (verify, again, spare):
        run_in_shell(program, command, output)
    assert_same_checkpoint(output.with_name(f"{output.name}-again"), output)
    spared = modules_of(output.with_name(f"{output.name}-spared"))
    assert {name for name in names if spared[name]["scheme"] == "W8A16"} == {worst}


def test_the_entry_spares_the_worst_and_what_is_fused_with_it(program, calibration, tmp_path):
    tensors = random_tensors(decoder_config())
    source = write_checkpoint(tmp_path / "model", decoder_config(), tensors)
    output = program.compress(source, "w4a16-gptq", calibration, ranks=2)
    before = modules_of(output)
    worst = max(before, key=lambda name: before[name]["output_error"])
    with page_of(output, tmp_path) as page:
        assert page.texts("td code")[0] == worst
        assert f"{before[worst]['output_error']:.1%}" in page.texts("td")
        assert {"rank 0", "rank 1"} <= set(page.texts("th"))
        (entry,) = page.texts("#entry")

    job = {"quantize": {"scheme": "W4A16", "method": "gptq"}, "overrides": [json.loads(entry)]}
    spared = program.compress(source, job, calibration)
    assert modules_of(spared)[worst]["output_error"] < before[worst]["output_error"] / 8
    judge.assert_logits_match(program, spared, calibration)


@pytest.mark.parametrize("section", [{"quantize": {"scheme": "W2A16"}}, {"prune": {}}], ids=str)
def test_sparing_replaces_an_override(program, llama, calibration, tmp_path, section):
    worst = "model.layers.0.mlp.down_proj"
    job = {"quantize": {"scheme": "W4A16"}, "overrides": [{"match": worst} | section]}
    output = program.compress(llama, job, calibration if "prune" in section else None)
    with page_of(output, tmp_path) as page:
        assert page.texts("td code")[0] == worst
        run_in_shell(program, page.texts(".command")[-1], output, llama, calibration)
    spared = modules_of(output.with_name(f"{output.name}-spared")).get(worst, {})
    assert spared.get("scheme") == (None if "prune" in section else "W8A16")


def test_experts_and_their_fallbacks(program, tmp_path):
    source = mixtures.write_starved(tmp_path / "model")
    data = write_rows(tmp_path / "ids.jsonl", mixtures.starving_rows())
    output = program.compress(source, mixtures.GPTQ, data, ranks=2)
    with page_of(output, tmp_path) as page:
        sections = dict(zip(page.texts("h2"), page.texts("section"), strict=True))
        run_in_shell(program, page.texts(".command")[-1], output, source, data)
    spared = output.with_name(f"{output.name}-spared")
    assert report_of(spared)["warnings"] == report_of(output)["warnings"]
    assert "Among the experts, the worst is" in sections["Worst modules"]
    assert {"Size", "Error", "Sparsity", "Time", "Memory", "Commands"} <= sections.keys()
    counts = "".join(str(each["tokens"]) for each in report_of(output)["experts"][:5])
    assert counts in sections["Tokens per expert"]
    for expert in mixtures.UNUSED:
        assert expert in sections["Fallbacks and warnings"]


def test_the_error_of_a_job_without_data(program, llama):
    output = program.compress(llama, {"quantize": {"scheme": "W4A16"}})
    before, after = judge.weights_of(llama), judge.weights_of(output)
    for name, module in modules_of(output).items():
        expected = (after[name] - before[name]).norm() / before[name].norm()
        assert module["weight_error"] == pytest.approx(expected.item(), rel=1e-3)
