"""The GPU benchmark at tiny sizes on the CPU: its PyTorch version, and its check of the job."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import gpu_bench
from gpu import baseline, tasks
from gpu.generate import Inputs, read_token_ids
from gpu.llama import embed
from gpu.mixture import load_block
from gpu.results import Comparison, LayerAgreement, Results, Run
from gpu.sizes import choose_workloads
from gpu.tables import markdown
from gpu.tensor_files import map_tensors
from gpu.workload import TINY, TINY_MIXTURE, Mixture, Workload

BUILD = Path(os.environ.get("SHARDPRESS_BUILD", Path(__file__).resolve().parents[2] / "build"))


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes, threads on busy cores spend nearly all their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run_tiny(output, *options, before="", last_arguments=""):
    script = f'{before}\nexec "$0" "$@" {last_arguments}'
    program = ["sh", "-c", script, str(BUILD / "bin" / "shardpress")]
    gpu_bench.main(["--tiny", *options, "--device", "cpu", "--output", str(output), "--", *program])
    return results_in(output)


def results_in(output):
    return json.loads((output / "results.json").read_text())


def rows_of(text):
    lines = (line for line in text.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.parametrize("workload", [TINY, TINY_MIXTURE], ids=["dense", "mixture"])
def test_the_forward_pass_is_that_of_transformers(tmp_path, workload):
    folder, ids_file = Inputs(tmp_path).of(workload)
    ids = read_token_ids(ids_file)[:2]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = []
    last_mlp = model.model.layers[-1].mlp
    last_mlp.register_forward_pre_hook(lambda _, inputs: expected.append(inputs[0].flatten(0, 1)))
    with torch.no_grad():
        model(ids)

    tensors = map_tensors(folder)
    residual = embed(tensors, workload, ids)
    for index in range(workload.blocks):
        block = load_block(tensors, workload, index, "cpu")
        sites = [site for site, _ in block.sweep(residual)]
    found = block.normalize(residual[0], "post_attention_layernorm").float()

    assert sites == list(workload.sites)
    errors = (found - expected[0]).norm(dim=1) / expected[0].norm(dim=1)
    # About twenty roundings to bfloat16, of up to 0.4% each. They flip a router's closest choices.
    assert errors.quantile(0.95 if workload is TINY_MIXTURE else 1.0) < 0.04


def test_an_expert_without_tokens_is_rounded_to_nearest(tmp_path):
    workload = replace(TINY_MIXTURE, blocks=1, samples=1, length=1, experts=2, top_k=1)
    model, ids = Inputs(tmp_path).of(workload)
    block = load_block(map_tensors(model), workload, 0, "cpu")
    sweep = block.sweep(embed(map_tensors(model), workload, read_token_ids(ids)))
    site, inputs = next((site, inputs) for site, inputs in sweep if len(inputs[0]) == 0)
    dense = block.weights[site]

    scales = baseline.quantize(block, site, inputs, baseline.Clock("cpu"))["weight_scale"]

    # Half a step, and the rounding of the product to bfloat16.
    assert ((block.weights[site] - dense).abs() <= 0.55 * scales).all()


def test_a_mixtures_operations_are_counted():
    mixture = Mixture(2, 4, 3, 2, 1, samples=1, length=10, experts=5, top_k=2)

    # By hand. Heads have 4 features, so attention has 64 + 32 weights, the router 20 and an expert
    # 24 + 12. A block sees 10 tokens and its experts 20, and the last runs no down projection.
    assert mixture.needed_operations("mixture") == {
        "linear layers": 2 * (2 * 10 * (96 + 20) + 20 * (36 + 24)),
        "causal attention": 2 * 2 * 10 * 10 * 8,
        "Hessians": 2 * (10 * (16 + 64) + 20 * (16 + 9)),
        "factorizations": 2 * (21 + 170 + 5 * (21 + 9)),
        "solves": 2 * (16 * 16 + 4 * 64 + 5 * (6 * 16 + 4 * 9)),
    }


def test_both_programs_do_the_same_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPRESS_PROFILE", str(tmp_path / "unwanted"))

    results = run_tiny(tmp_path)

    assert not results["failures"] and not results["unfinished"]
    for job, phase, layers in (
        ("gptq", "solve", 7),
        ("mixture", "solve", 16),
        ("wanda", "prune", 7),
    ):
        comparison = results["comparisons"][job]
        assert len(comparison["layers"]) == layers * TINY.blocks
        for run in (comparison["ours"], comparison["baseline"]):
            assert len(run["block_seconds"]) == TINY.blocks
            assert run["phases"][phase] > 0
    best = json.loads((tmp_path / "w4a16-best-report.json").read_text())["ranks"][0]["phases"]
    assert best["check"] > 0
    labels = {row[0] for row in rows_of((tmp_path / "results.md").read_text())}
    assert labels >= {*best, "spilled to the host"}
    assert [profile["job"] for profile in results["profiles"]] == ["gptq", "mixture", "w4a16-best"]
    for profile in results["profiles"]:
        assert {"GptqBlock", "Cholesky"} <= {row["operation"] for row in profile["operations"]}
    assert not list(tmp_path.glob("unwanted*"))


def test_it_goes_on_past_a_failure_and_saves_each_result_at_once(tmp_path, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(tasks, "measure_gemm_flops", run_out_of_memory)
    script = f"""case "$SHARDPRESS_PROFILE $*" in
        *gptq-short-profile*) cp "{tmp_path}/results.json" "{tmp_path}/early.json"; exit 3 ;;
        *method=wanda*) exit 4 ;;
    esac"""
    options = ["--blocks=1", "--jobs", "gptq", "wanda"]

    with pytest.raises(SystemExit, match="gptq by kernel: exit code 3"):
        run_tiny(tmp_path, *options, before=script)

    results = results_in(tmp_path)
    assert list(results["failures"]) == [
        "gptq by kernel",
        "wanda in shardpress",
        "GEMM rate in PyTorch",
        "wanda in PyTorch",
    ]
    assert not results["profiles"]
    assert len(results["comparisons"]["gptq"]["layers"]) == 7
    early = json.loads((tmp_path / "early.json").read_text())
    assert early["comparisons"]["gptq"]["ours"] == results["comparisons"]["gptq"]["ours"]
    assert early["unfinished"][-1] == "wanda in PyTorch"


def test_runs_that_hang_leave_time_for_pytorch(tmp_path):
    with pytest.raises(SystemExit):
        run_tiny(tmp_path, "--seconds", "2", before="exec sleep 50")

    results = results_in(tmp_path)
    assert "stopped at its limit" in results["failures"]["gptq in shardpress"]
    assert "kept for PyTorch" in results["failures"]["wanda in shardpress"]
    assert results["gemm_flops"] > 0


@pytest.mark.parametrize(
    ("job", "cheaper"),
    [
        ("gptq", "quantize.method=rtn"),
        ("mixture", "quantize.method=rtn"),
        ("wanda", "prune.method=magnitude"),
    ],
)
def test_a_program_that_ignores_the_data_is_caught(tmp_path, job, cheaper):
    # The cache's scales keep the job reading its data, without which it would be refused.
    settings = f"--set {cheaper} --set kv_cache.scheme=FP8"
    with pytest.raises(SystemExit, match=f"{job} differs from PyTorch's in model.layers.0"):
        run_tiny(tmp_path, "--blocks", "1", "--jobs", job, last_arguments=settings)

    assert "NOT THE SAME JOB" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(("option", "model"), [("--heads=3", "Llama"), ("--top-k=5", "mixture")])
def test_impossible_shapes_are_refused(tmp_path, option, model):
    with pytest.raises(SystemExit, match=f"is no {model}"):
        run_tiny(tmp_path, option)


@pytest.mark.parametrize(
    ("card", "host", "samples"),
    [(85e9, 130e9, [512, 512, 512]), (85e9, 60e9, [512, 512, 256]), (42e9, 30e9, [256, 512, 128])],
)
def test_samples_are_halved_to_fit_the_card_and_the_host(card, host, samples):
    workloads = choose_workloads({}, False, card, host)

    assert [workloads[job].samples for job in ("gptq", "mixture", "w4a16-best")] == samples


def test_targets_are_judged_only_at_full_size_on_a_gpu():
    def text_of(on_gpu, baseline_seconds=5.0, flops=1000.0, **sizes):
        ours, theirs = (Run("card", time, [time], {}, 0) for time in (2.0, baseline_seconds))
        layers = [LayerAgreement("layer", 0.01, 0.01, 1.0)]
        comparisons = {
            job: Comparison(job, kind(**sizes), {"all": 1200}, ours, theirs, layers)
            for job, kind in (("gptq", Workload), ("mixture", Mixture))
        }
        return markdown(Results("2.8", on_gpu, flops, comparisons))

    # By hand: 1200 operations in 2 s are 60% of 1000 a second, and 5 s are 2.5 times 2 s.
    text = text_of(True)
    assert text.count("runs at 60.0% of the GEMM rate") == 2
    assert text.count("runs at 2.50 times PyTorch's speed") == 2
    assert "GEMM rate: met" in text and "4 times PyTorch's speed: NOT MET" in text
    text = text_of(True, baseline_seconds=8.0, flops=1300.0)
    assert "GEMM rate: NOT MET" in text and "4 times PyTorch's speed: met" in text
    for text in (text_of(False), text_of(True, samples=256)):
        assert text.count("not judged") == 2
