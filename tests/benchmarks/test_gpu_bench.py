"""The GPU benchmark at tiny sizes on the CPU: its PyTorch version, and its check of the job."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import gpu_bench
from gpu.generate import read_token_ids
from gpu.llama import Block, embed
from gpu.results import Comparison, LayerAgreement, Results, Run, markdown
from gpu.tensor_files import map_tensors
from gpu.workload import TINY, Workload

BUILD = Path(os.environ.get("SHARDPRESS_BUILD", Path(__file__).resolve().parents[2] / "build"))


def run_tiny(output, *options, last_arguments=""):
    program = ["sh", "-c", f'exec "$0" "$@" {last_arguments}', str(BUILD / "bin" / "shardpress")]
    gpu_bench.main(["--tiny", *options, "--device", "cpu", "--output", str(output), "--", *program])
    return json.loads((output / "results.json").read_text())


def test_the_forward_pass_is_that_of_transformers(tmp_path):
    folder, ids_file = gpu_bench.generate(TINY, tmp_path)
    ids = read_token_ids(ids_file)[:2]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = []
    last_layer = model.model.layers[-1].mlp.down_proj
    last_layer.register_forward_pre_hook(lambda _, inputs: expected.append(inputs[0].flatten(0, 1)))
    with torch.no_grad():
        model(ids)

    tensors = map_tensors(folder)
    residual = embed(tensors, TINY, ids)
    for index in range(TINY.blocks):
        for _, inputs in Block(tensors, TINY, index, "cpu").sweep(residual):
            found = inputs[0].float()

    # About twenty roundings to bfloat16, of up to 0.4% each.
    assert (found - expected[0]).norm() / expected[0].norm() < 0.04


def test_both_programs_do_the_same_jobs(tmp_path):
    gptq, wanda = run_tiny(tmp_path)["comparisons"]

    for comparison, phase in ((gptq, "solve"), (wanda, "prune")):
        assert len(comparison["layers"]) == 7 * TINY.blocks
        assert comparison["differing_layers"] == []
        for run in (comparison["ours"], comparison["baseline"]):
            assert len(run["block_seconds"]) == TINY.blocks
            assert 0 < run["phases"][phase] < run["seconds"]


@pytest.mark.parametrize(
    ("job", "cheaper"), [("gptq", "quantize.method=rtn"), ("wanda", "prune.method=magnitude")]
)
def test_a_program_that_ignores_the_data_is_caught(tmp_path, job, cheaper):
    # The cache's scales keep the job reading its data, without which it would be refused.
    settings = f"--set {cheaper} --set kv_cache.scheme=FP8"
    with pytest.raises(SystemExit, match=f"{job} differs from PyTorch's in model.layers.0"):
        run_tiny(tmp_path, "--blocks", "1", "--jobs", job, last_arguments=settings)

    assert "NOT THE SAME JOB" in (tmp_path / "results.md").read_text()


def test_impossible_shapes_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="is no Llama"):
        run_tiny(tmp_path, "--heads", "3")


def test_targets_are_judged_only_at_full_size_on_a_gpu():
    ours, baseline = (Run("card", seconds, [seconds], {}, 0) for seconds in (2.0, 5.0))
    layers = [LayerAgreement("layer", 0.01, 0.01, 1.0)]
    comparisons = [Comparison("gptq", {"all": 1200}, 1000.0, ours, baseline, layers)]

    # By hand: 1200 operations in 2 s are 60% of 1000 a second, and 5 s are 2.5 times 2 s.
    text = markdown(Results(Workload(), "2.8", True, comparisons))
    assert "runs at 60.0% of the GEMM rate and 2.50 times PyTorch's speed" in text
    assert "GEMM rate: met" in text
    assert "speed: NOT MET" in text
    for workload, on_gpu in ((Workload(), False), (replace(Workload(), samples=256), True)):
        assert markdown(Results(workload, "2.8", on_gpu, comparisons)).count("not judged") == 2
