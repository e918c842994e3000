"""The same command goes on from where it was, on any ranks, to the bytes of an unbroken run."""

import errno
import shutil

import h5py
import pytest
import torch
import xxhash

import judge
from holds import Holds
from interruptions import (
    STOPPED,
    Job,
    assert_same_output,
    fault,
    has_open,
    journal_folder,
    records,
    staging,
    wait_until,
)
from mixtures import DEEPSEEK, EVERY_REFINEMENT, GPTQ, MIXTRAL, write_released
from program import (
    TIMEOUT_SECONDS,
    assert_nothing_loadable,
    files_in,
    report_of,
    started,
    succeeded,
    the_error,
)
from tiny_models import (
    decoder_config,
    gpt2_config,
    random_rows,
    read_json,
    read_rows,
    read_tensors,
    write_checkpoint,
    write_json,
    write_model,
    write_rows,
)

BLOCKS = 5
CONFIG = decoder_config(num_hidden_layers=BLOCKS, attention_bias=True)
STREAMED = {"quantize": {"scheme": "NVFP4A16"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    deep = {"num_hidden_layers": BLOCKS}
    return {
        "llama": write_model(folder / "llama", CONFIG, torch.bfloat16),
        "half": write_model(folder / "half", CONFIG, torch.float16),
        "float": write_model(folder / "float", CONFIG),
        "gpt2": write_model(folder / "gpt2", gpt2_config(n_layer=BLOCKS)),
        "mixtral": write_released(folder / "mixtral", MIXTRAL | deep, torch.bfloat16),
        "deepseek": write_released(folder / "deepseek", DEEPSEEK | deep),
    }


@pytest.fixture(scope="module")
def gptq(program, models, calibration):
    return program.compress(models["llama"], GPTQ, calibration)


@pytest.fixture
def job(program, build, models, calibration, tmp_path):
    """GPTQ on a source of its own."""
    source = shutil.copytree(models["llama"], tmp_path / "model")
    return Job(program, build, source, GPTQ, calibration)


def with_gptq(scheme, **keys):
    return {"quantize": {"scheme": scheme, "method": "gptq"}} | keys


def change_weight(source, name, value):
    tensors, config = read_tensors(source), read_json(source / "config.json")
    tensors[name][-1, -1] = value
    shutil.rmtree(source)
    write_checkpoint(source, config, tensors)


CALIBRATED = {
    "best": ("llama", "w4a16-best"),
    "nvfp4": ("llama", "nvfp4-best"),
    "2of4": ("half", "2of4-best"),
    "static": ("float", "fp8-static"),
    "asymmetric": ("half", with_gptq("W4A16_ASYM", calibration={"inputs": "block"})),
    "native fp8": ("llama", with_gptq("FP8_BLOCK", format="fp8", engine="transformers")),
    "mxfp4": ("float", with_gptq("MXFP4A16", engine="transformers")),
    "dense inputs": (
        "float",
        with_gptq("W8A8", calibration={"inputs": "dense"}, smooth={"method": "smoothquant"}),
    ),
    "threshold": ("llama", {"prune": {"scope": "model"}, "format": "sparse-bitmask"}),
    "transposed": ("gpt2", GPTQ | {"smooth": {}}),
    "experts": ("mixtral", GPTQ | {"calibration": {"inputs": "block"}}),
    "everything": ("deepseek", EVERY_REFINEMENT),
}


@pytest.mark.parametrize(("model", "keys"), CALIBRATED.values(), ids=CALIBRATED)
def test_every_method_goes_on_from_a_snapshot_and_a_replay(
    program, build, models, calibration, model, keys
):
    job = Job(program, build, models[model], keys, calibration)
    job.stop_after_blocks(1)
    job.kill_at_shard(5)
    job.finish(job.unbroken())
    assert "taking up the saved activations" in (job.output / "shardpress/log.txt").read_text()
    assert report_of(job.output)["resumed"]["earlier_runs"] == 2
    assert len(report_of(job.output)["ranks"][0]["block_seconds"]) < BLOCKS


@pytest.mark.parametrize("model", ["float", "mixtral"])
def test_ranks_groups_and_budgets_may_differ_from_run_to_run(
    program, build, models, calibration, model
):
    keys = GPTQ | {"correct": {}, "calibration": {"held_out": 0.2}, "keep": ["statistics"]}
    job = Job(program, build, models[model], keys, calibration)
    job.stop_after_blocks(1, "--groups", 2, ranks=4)
    job.stop_after_blocks(2, ranks=3)
    job.kill_at_shard(5, "--groups", 2, ranks=2)
    job.finish(job.unbroken(), "--threads", 1, ranks=5)


def test_a_gpu_goes_on_to_its_own_bytes_and_a_cpu_says_that_it_may_not(
    program, emulated, build, models, tmp_path
):
    data = write_rows(tmp_path / "ids.jsonl", random_rows([70, 33, 50]))
    job = Job(emulated, build, models["llama"], GPTQ | {"correct": {}}, data)
    job.stop_after_blocks(1, ranks=2)
    job.kill_at_shard(5)
    mixed = Job(program, build, job.source, *job.arguments)
    shutil.copytree(job.output, mixed.output)
    assert "may differ" not in job.finish(job.unbroken(), ranks=2).stderr

    assert "may differ from an unbroken run's" in succeeded(mixed.run()).stderr
    succeeded(program.run("verify", mixed.output))


def test_a_snapshot_holds_the_hidden_states_of_each_sample(program, build, models, calibration):
    keys = {"prune": {}, "calibration": {"inputs": "dense"}}
    job = Job(program, build, models["float"], keys, calibration)
    job.stop_after_blocks(2, ranks=2)
    (snapshot,) = records(job.output, "snapshot")[-1:]
    files = [h5py.File(journal_folder(job.output) / name) for name in sorted(snapshot["files"])]
    model = judge.load(models["float"])
    for number, row in enumerate(read_rows(calibration)):
        with torch.no_grad():
            states = model(torch.tensor([row]), output_hidden_states=True).hidden_states
        saved = torch.cat([torch.from_numpy(file[f"residual/{number}"][:]) for file in files])
        torch.testing.assert_close(saved.T, states[snapshot["block"]][0], atol=1e-4, rtol=1e-4)


def test_the_environment_chooses_when_snapshots_are_taken(job, gptq):
    message = the_error(job.run(environment={"SHARDPRESS_SNAPSHOTS": "often"}, ranks=2))
    assert "SHARDPRESS_SNAPSHOTS: 'often'" in message
    succeeded(job.run(environment={"SHARDPRESS_SNAPSHOTS": "every-block"}, ranks=2))
    assert report_of(job.output)["snapshots"] == BLOCKS - 1
    assert report_of(gptq)["snapshots"] == 0
    assert_same_output(job.output, gptq)


def test_finished_files_are_not_written_again(job, gptq):
    job.kill_at_shard(4)
    before = {path.name: path.stat().st_mtime_ns for path in staging(job.output).glob("model-*")}
    assert len(before) == 3
    assert "resuming, with 3 of 6 files" in job.finish(gptq, ranks=2).stderr
    assert before == {name: (job.output / name).stat().st_mtime_ns for name in before}
    assert report_of(job.output)["resumed"] == {"earlier_runs": 1, "files": 3, "replayed_blocks": 2}


@pytest.mark.parametrize(
    "keys",
    [
        STREAMED | {"max_shard_size": "5KB"},
        {"prune": {"method": "magnitude", "scope": "model"}, "format": "sparse-bitmask"},
        {"prune": {"method": "magnitude"}, "keep": ["masks"]},
    ],
    ids=["global scales", "threshold", "masks"],
)
def test_a_job_without_data_goes_on(program, build, models, keys):
    job = Job(program, build, models["llama"], keys)
    job.kill_at_shard(4)
    expected = job.unbroken()
    job.finish(expected, ranks=2)
    read = [
        sum(rank["bytes_read"] for rank in report_of(each)["ranks"])
        for each in (job.output, expected)
    ]
    assert report_of(job.output)["resumed"]["files"] == 3
    assert read[0] < read[1]


def test_a_job_from_saved_statistics_goes_on(program, build, models, calibration):
    dense = {"calibration": {"inputs": "dense"}, "keep": ["hessians"]}
    saved = (
        program.compress(models["llama"], GPTQ | dense, calibration) / "shardpress/statistics.h5"
    )
    keys = GPTQ | {"calibration": {"inputs": "dense", "statistics": str(saved)}}
    job = Job(program, build, models["llama"], keys)
    job.kill_at_shard(4)
    job.finish(job.unbroken(), ranks=2)
    assert report_of(job.output)["resumed"] == {"earlier_runs": 1, "files": 3, "replayed_blocks": 0}


def test_files_that_round_the_weights_are_not_replayed(program, build, models, calibration):
    job = Job(program, build, models["half"], with_gptq("NVFP4A16", format="hf"), calibration)
    job.kill_at_shard(4)
    assert "not replayed" in job.finish(job.unbroken()).stderr


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("model-00001-*", cut_short),
        ("model-00002-*", flip_a_bit),
        ("model-00003-*", lambda path: path.unlink()),
        ("*/snapshot-*", flip_a_bit),
        ("*/block-0-*", flip_a_bit),
    ],
)
def test_damaged_files_are_named_and_redone(program, build, models, calibration, pattern, damage):
    job = Job(program, build, models["llama"], GPTQ | {"keep": ["statistics"]}, calibration)
    job.stop_after_blocks(3)
    (path,) = staging(job.output).glob(pattern)
    damage(path)
    assert f"damaged: {path.name}" in job.finish(job.unbroken()).stderr


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, lambda path: path.write_text("?\n")])
def test_a_damaged_journal_costs_only_time(job, gptq, damage):
    job.kill_at_shard(5)
    (path,) = journal_folder(job.output).glob("*.log")
    damage(path)
    job.finish(gptq)


def test_one_damaged_line_or_a_stray_file_costs_no_other_work(job, gptq):
    job.kill_at_shard(5)
    (path,) = journal_folder(job.output).glob("*.log")
    path.write_text("Z" + path.read_text()[1:])
    (job.output / "shardpress" / "lock").unlink()
    stray = job.output / "slurm-1.out"
    stray.write_text("Mine.")
    assert "resuming, with 4 of" in succeeded(job.run()).stderr
    assert stray.read_text() == "Mine."
    stray.unlink()
    job.finish(gptq)


@pytest.mark.parametrize("damage", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_a_lost_part_of_the_journal_hides_no_change_in_the_source(job, damage):
    job.kill_at_shard(5, ranks=2)
    damage(journal_folder(job.output) / "000001-000001.log")
    change_weight(job.source, "model.layers.1.mlp.down_proj.weight", 0.75)
    assert "too damaged to compare" in the_error(job.run())


def test_a_snapshot_waits_for_the_blocks_before_it(job, gptq):
    job.stop_after_blocks(1)
    before = records(job.output, "snapshot")
    # The signal comes with the second block's file, which is too large to be written.
    command = ["prlimit", "--fsize=20000", *job.command()]
    result = job.program.start(command, fault(job.build, "pwrite", "warn", "model-00003-"))
    assert "model-00003-" in the_error(result, exit_code=1)
    assert "could not save" not in result.stderr and records(job.output, "snapshot") == before
    job.finish(gptq)


def test_a_journal_of_a_later_release_is_left_alone(job, gptq):
    job.kill_at_shard(3)
    record = '{"start":{"version":2}}'
    line = f"{xxhash.xxh3_128_hexdigest(record.encode())} {record}\n"
    (journal_folder(job.output) / "000002-000000.log").write_text(line)
    assert "version 2" in the_error(job.run())
    job.finish(gptq, "--overwrite")


def other_data(job):
    rows = read_rows(job.arguments[1])
    rows[3][5] ^= 1
    job.arguments = (GPTQ, write_rows(job.source.parent / "other.jsonl", rows), ())


def other_override(job):
    overrides = [{"match": "model.layers.4.mlp.down_proj", "quantize": {"damping": 0.2}}]
    job.arguments = (GPTQ | {"overrides": overrides}, *job.arguments[1:])


def other_damping(job):
    job.arguments = (*job.arguments[:2], ["--set", "quantize.damping=0.5"])


def other_config(job):
    path = job.source / "config.json"
    write_json(path, read_json(path) | {"rms_norm_eps": 0.5})


def other_weight(name):
    return lambda job: change_weight(job.source, name, 0.75)


CHANGES = {
    "the calibration data is": other_data,
    "the job's overrides is": other_override,
    "the job's quantize.damping is 0.5, and was 0.01": other_damping,
    "rms_norm_eps is 0.5, and was 0.001": other_config,
    "changed in model.layers.1.mlp.up_proj.weight": other_weight(
        "model.layers.1.mlp.up_proj.weight"
    ),
    "changed in lm_head.weight": other_weight("lm_head.weight"),
}


@pytest.mark.parametrize(("message", "change"), CHANGES.items(), ids=CHANGES)
def test_other_work_is_named_and_never_mixed_in(job, message, change):
    job.kill_at_shard(5)
    before = records(job.output, "shard")
    change(job)
    assert message in the_error(job.run())
    assert records(job.output, "shard") == before
    assert message in job.finish(job.unbroken(), "--overwrite").stderr
    assert report_of(job.output)["resumed"] is None


def test_plan_and_convert_respect_interrupted_work(program, job):
    job.kill_at_shard(4)
    _, _, *arguments = job.command()
    assert "would resume" in succeeded(program.run("plan", *arguments)).stderr
    assert "damping" in the_error(program.run("plan", *arguments, "--set", "quantize.damping=1"))
    assert "interrupted" in the_error(program.run("convert", job.source, job.output, "--to", "hf"))
    assert "unfinished" in the_error(program.run("verify", job.output), exit_code=1)


def test_a_weight_that_only_set_a_scale_counts(program, build, models, tmp_path):
    """Gate and up share a global scale, and are in different files."""
    source = shutil.copytree(models["llama"], tmp_path / "model")
    job = Job(program, build, source, STREAMED | {"max_shard_size": "1KB"})
    job.kill_at_shard(4)
    change_weight(source, "model.layers.4.mlp.up_proj.weight", 99)
    assert "model.layers.4.mlp.up_proj.weight" in the_error(job.run())


def test_a_source_may_be_moved_and_split_anew(job, gptq, tmp_path):
    job.kill_at_shard(4, ranks=2)
    config = read_json(job.source / "config.json")
    job.source = write_checkpoint(tmp_path / "copy", config, read_tensors(job.source), shards=3)
    assert "comparing their weights" in job.finish(gptq).stderr
    assert report_of(job.output)["resumed"]["files"] >= 2


def test_a_bad_layer_is_logged_and_its_repair_keeps_the_blocks_before(job):
    name = "model.layers.3.mlp.down_proj.weight"
    change_weight(job.source, name, float("nan"))
    assert name in the_error(job.run(ranks=2))
    assert f"{name}' holds NaN" in (staging(job.output) / "shardpress/log.txt").read_text()
    assert_nothing_loadable(job.output)

    change_weight(job.source, name, 0.5)
    job.finish(job.unbroken())
    assert report_of(job.output)["resumed"]["files"] == 4


def test_a_repair_keeps_the_finished_files_of_its_own_block(program, build, tmp_path):
    # Large enough for each of the MLP's matrices to be a piece and a file of its own.
    config = decoder_config(hidden_size=512, intermediate_size=2048)
    source = write_model(tmp_path / "model", config, torch.bfloat16)
    job = Job(program, build, source, {"quantize": {"scheme": "W8A8"}, "max_shard_size": "1500KB"})
    name = "model.layers.1.mlp.up_proj.weight"
    change_weight(job.source, name, float("nan"))
    assert name in the_error(job.run())
    committed = len(records(job.output, "shard"))
    change_weight(job.source, name, 0.5)
    assert f"resuming, with {committed} of" in job.finish(job.unbroken()).stderr


def test_a_job_that_waited_for_another_finds_the_work_done(job):
    holds = Holds(job.build, job.output.parent / "holds")
    last_commit = holds.at(job.output / "config.json")
    with started(job.command(), environment=holds.environment) as first:
        wait_until(last_commit.is_reached, first)
        with started(job.command()) as second:
            wait_until(lambda: has_open(second, job.output / "shardpress" / "lock"), second)
            last_commit.release()
            stdout, stderr = second.communicate(timeout=TIMEOUT_SECONDS)
    assert second.returncode == 0 and "already finished" in stdout, stderr


def test_kept_files_may_be_moved_from_a_finished_output(program, build, models):
    job = Job(
        program, build, models["llama"], {"prune": {"method": "magnitude"}, "keep": ["masks"]}
    )
    succeeded(job.run())
    (job.output / "shardpress" / "masks.h5").unlink()
    assert "masks.h5 has been moved" in succeeded(job.run()).stderr


def test_work_from_before_an_error_is_kept_from_another_job(program, job):
    the_error(job.with_fault("fsync", errno.ENOSPC, "model-00004-"), exit_code=1)
    before = files_in(job.output)
    other_damping(job)
    assert "quantize.damping is 0.5" in the_error(job.run())
    assert "interrupted" in the_error(program.run("convert", job.source, job.output, "--to", "hf"))
    assert files_in(job.output) == before
    job.finish(job.unbroken(), "--overwrite")


def test_other_files_to_copy_cost_no_work(job):
    job.kill_at_shard(4)
    (job.source / "notes.txt").write_text("Mine.")
    assert "resuming, with 3 of" in succeeded(job.run("--set", 'copy=["notes.txt"]')).stderr
    assert (job.output / "notes.txt").read_text() == "Mine."


def test_another_engine_costs_no_finished_output(job):
    succeeded(job.run())
    before = files_in(job.output)
    assert 'engine is "any", and was "auto"' in the_error(job.run("--engine", "any"))
    assert files_in(job.output) == before


def test_a_finished_command_does_nothing(job):
    for flags in ([], ["--overwrite"]):
        assert "wrote" in succeeded(job.run(*flags)).stdout
        before = {path: path.stat().st_mtime_ns for path in job.output.rglob("*")}
        (job.source / "model.safetensors").touch()
        assert "already finished" in succeeded(job.run(*flags, ranks=2)).stdout
        assert before == {path: path.stat().st_mtime_ns for path in job.output.rglob("*")}


FINISHED_CHANGES = {
    "the calibration data": other_data,
    "model.layers.4.mlp.up_proj.weight": other_weight("model.layers.4.mlp.up_proj.weight"),
    "other files": lambda job: (job.source / "LICENSE").write_text("New."),
    "changed in README.md": lambda job: (job.source / "README.md").write_text("Second."),
    "model-00002-of": lambda job: flip_a_bit(job.output / "model-00002-of-00006.safetensors"),
}


@pytest.mark.parametrize(("message", "change"), FINISHED_CHANGES.items(), ids=FINISHED_CHANGES)
def test_an_output_that_is_not_the_jobs_result_is_not_taken_for_it(job, message, change):
    (job.source / "README.md").write_text("First.")
    succeeded(job.run())
    change(job)
    before = files_in(job.output)
    assert message in the_error(job.run())
    assert files_in(job.output) == before
    job.finish(job.unbroken(), "--overwrite")


def test_the_signal_on_one_rank_stops_all_at_the_end_of_the_block(job, gptq):
    # Rank 1 writes the third block's file.
    result = job.with_fault("pwrite", "warn", "model-00004-", rank=1, ranks=2)
    assert result.returncode == STOPPED
    assert result.stderr.count("stopped by SIGUSR1") == 1 and "error" not in result.stderr
    assert_nothing_loadable(job.output)
    assert len(records(job.output, "shard")) == 4
    job.finish(gptq, ranks=3)
    assert report_of(job.output)["resumed"]["replayed_blocks"] == 0


def test_the_signal_stops_the_other_passes(program, build, models, calibration, gptq):
    job = Job(program, build, models["llama"], "fp8")
    assert job.with_fault("fsync", "warn", "model-00002-", ranks=2).returncode == STOPPED
    job.finish(job.unbroken())
    assert report_of(job.output)["resumed"]["files"] >= 1

    environment = fault(build, "pread", "warn", ".safetensors")
    converted = program.fresh_path("converted")
    for command in [
        ["eval", gptq, "--data", calibration],
        ["verify", gptq],
        ["convert", gptq, converted, "--to", "hf"],
    ]:
        assert program.run(*command, environment=environment).returncode == STOPPED, command
    assert_nothing_loadable(converted)
