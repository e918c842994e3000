"""The budget holds, what does not fit goes to disk, and what cannot work is refused at once."""

import re
import sys
from pathlib import Path

import pytest

import mixtures
from budgets import (
    ONE_THREAD,
    assert_only_headers_read,
    logging_reads,
    plan,
    plan_command,
    remedy_bytes,
    with_own_disk,
)
from mixtures import GPTQ, QWEN3_MOE, STATIC
from program import assert_same_checkpoint, files_in, report_of, succeeded, the_error
from tiny_models import decoder_config, random_rows, write_json, write_rows

# Wide for their work, so that activations outweigh all else and yet are soon computed.
LIGHT = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
CONFIGS = {
    "dense": decoder_config(**LIGHT, intermediate_size=32),
    "mixture": QWEN3_MOE | LIGHT | {"moe_intermediate_size": 16},
}
# About 25,000 tensors.
MANY_TENSORS = QWEN3_MOE | {
    "num_experts": 256,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 32,
}
SAMPLES, LENGTH = 1536, 32
JOB = GPTQ | {"calibration": {"samples": SAMPLES}}
TOO_LITTLE = ["--memory", "20MB"]
MIB = 2**20


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    return {name: mixtures.write_released(folder / name, each) for name, each in CONFIGS.items()}


@pytest.fixture(scope="module")
def plenty(tmp_path_factory):
    """25 MB of activations in float32."""
    rows = random_rows([LENGTH] * SAMPLES)
    return write_rows(tmp_path_factory.mktemp("memory") / "ids.jsonl", rows)


def least(program, source, job, data, flags=(), **options):
    """The budget that the refusal of a smaller one suggests."""
    flags = [*flags, *ONE_THREAD, *TOO_LITTLE]
    return remedy_bytes(program.refusal(source, job, data, flags, **options))


def within(budget, *flags):
    return [*flags, *ONE_THREAD, "--memory", f"{budget // 10**6}MB"]


def assert_kept(output, budget):
    for rank in report_of(output)["ranks"]:
        assert rank["memory_budget_bytes"] == budget
        assert 0 < rank["peak_memory_bytes"] <= budget


def spilled(output):
    return [rank["scratch_bytes"] > 0 for rank in report_of(output)["ranks"]]


@pytest.mark.parametrize(("model", "ranks"), [("dense", 1), ("mixture", 2)])
def test_the_least_budget_gives_the_same_bytes(program, sources, plenty, tmp_path, model, ranks):
    source, flags = sources[model], ["--scratch", tmp_path] if ranks > 1 else []
    budget = least(program, source, JOB, plenty, flags, ranks=ranks)

    tight = program.compress(source, JOB, plenty, within(budget, *flags), ranks=ranks)

    loose = program.compress(source, JOB, plenty, ["--memory", 10**9])
    assert_same_checkpoint(tight, loose)
    assert_kept(tight, budget)
    assert_kept(loose, 10**9)
    assert (spilled(tight), spilled(loose)) == ([True] * ranks, [False])
    assert not list(tmp_path.iterdir())
    left, right = ({path.relative_to(each) for path in each.rglob("*")} for each in (tight, loose))
    assert left == right


def test_every_refinement_in_groups_within_the_least_budget(program, sources, calibration):
    source, job, flags = sources["mixture"], mixtures.EVERY_REFINEMENT, ["--groups", 2]
    budget = least(program, source, job, calibration, flags, ranks=2)
    tight = program.compress(source, job, calibration, within(budget, *flags), ranks=2)
    assert_kept(tight, budget)
    assert_same_checkpoint(tight, program.compress(source, job, calibration))


# Several streams with n-grams or with pooled keys; shared KV, per-layer inputs and late sites;
# shared selections; and latent experts.
CARRYING = [
    "qwen4_exp",
    "deepseek_v4",
    "gemma4_text+shared",
    "glm_moe_dsa+shared",
    "nemotron_h+latent",
]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [*CARRYING, pytest.param("glm5_next+other", marks=pytest.mark.slow)]
)
def test_every_kind_of_value_can_spill(program, family, tmp_path, name, ranks):
    rows = random_rows([100, 70, 1, 90, 60, 80, 75, 65] * 12 + [9] * 120)
    data = write_rows(tmp_path / "ids.jsonl", rows)
    job = STATIC | {"smooth": {"method": "smoothquant"}, "correct": {}, "engine": "any"}
    budget = least(program, family(name), job, data, ranks=ranks)

    tight = program.compress(family(name), job, data, within(budget), ranks=ranks)

    assert_kept(tight, budget)
    assert spilled(tight) == [True] * ranks
    assert_same_checkpoint(tight, program.compress(family(name), job, data))


def test_memory_does_not_grow_with_depth(program, calibration, tmp_path):
    config = QWEN3_MOE | {"num_experts": 4, "moe_intermediate_size": 1280}
    shallow, deep = (
        mixtures.write_released(tmp_path / str(blocks), config | {"num_hidden_layers": blocks})
        for blocks in (4, 32)
    )
    job = STATIC | {"calibration": {"samples": 2}}
    budget = least(program, deep, job, calibration)
    assert budget < (deep / "model.safetensors").stat().st_size

    outputs = [program.compress(each, job, calibration, within(budget)) for each in (shallow, deep)]

    assert_kept(outputs[1], budget)
    low, high = (report_of(output)["ranks"][0]["peak_memory_bytes"] for output in outputs)
    # The blocks between them have 110 MB.
    assert high < low + 10e6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "write"),
    [
        ("rtn", mixtures.write_released),
        ("gptq", mixtures.write_released),
        ("gptq", mixtures.write_fused),
    ],
)
def test_the_budget_has_room_for_the_index_and_the_report(
    program, calibration, tmp_path, method, write
):
    source = write(tmp_path / "model", MANY_TENSORS)
    job = {"quantize": {"scheme": "W4A16", "group_size": 32, "method": method}}
    budget = least(program, source, job, calibration)
    assert_kept(program.compress(source, job, calibration, within(budget)), budget)


@pytest.mark.slow
def test_the_records_of_many_tensors_count_beside_a_large_walk(program, calibration, tmp_path):
    # The last block's Hessian has 151 MB, which the host holds too, so the peak is in the walk.
    config = MANY_TENSORS | {"mlp_only_layers": [31], "intermediate_size": 6144}
    source = mixtures.write_released(tmp_path / "model", config)
    job = {"quantize": {"scheme": "W4A16", "group_size": 32}, "keep": ["hessians"]}
    budget = least(program, source, job, calibration)
    assert_kept(program.compress(source, job, calibration, within(budget)), budget)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "unknown"])
def test_the_reported_peak_covers_the_end_of_the_job(program, tmp_path, family):
    """A known family peaks as it is described for serving, and another as its report is written."""
    source = mixtures.write_released(tmp_path / "model", MANY_TENSORS)
    write_json(source / "config.json", MANY_TENSORS | {"model_type": family})
    job = {"quantize": {"scheme": "FP8_DYNAMIC"}, "engine": "any"}
    command = program.compress_command(source, tmp_path / "output", job, flags=ONE_THREAD)
    watcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    printed = succeeded(program.start([sys.executable, "-c", watcher, *command])).stdout
    (rank,) = report_of(tmp_path / "output")["ranks"]
    # The kernel sums its counts of pages only now and then.
    assert rank["peak_memory_bytes"] == pytest.approx(int(printed.split()[-1]) * 1024, abs=MIB)


def test_a_wide_last_layer_is_refused_unread(program, build, calibration, tmp_path):
    config = QWEN3_MOE | {"mlp_only_layers": [1]}
    narrow = mixtures.write_released(tmp_path / "narrow", config)
    wide = mixtures.write_released(tmp_path / "wide", config | {"intermediate_size": 8192})
    budget, log = least(program, narrow, GPTQ, calibration), tmp_path / "reads.txt"
    arguments = [GPTQ, calibration, within(budget)]

    message = program.refusal(wide, *arguments, environment=logging_reads(build, log))

    assert_only_headers_read(log)
    # Half of the last Hessian alone.
    assert remedy_bytes(message) > 8192**2 * 4 / 2
    sizes = re.findall(r"([\d.]+) ?MB", message.split("remedy:")[0])
    assert budget / 1e6 in map(float, sizes), message
    assert pytest.approx(remedy_bytes(message) / 1e6, rel=0.05) in map(float, sizes), message
    assert the_error(program.start(plan_command(program, wide, *arguments))) == message


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({"SLURM_MEM_PER_NODE": "600"}, 1),
        ({"SLURM_MEM_PER_CPU": "150", "SLURM_CPUS_ON_NODE": "4"}, 2),
    ],
    ids=["node", "cpu"],
)
def test_the_default_is_a_share_of_slurms(program, sources, calibration, environment, ranks):
    options = {"environment": environment, "ranks": ranks}
    output = program.compress(sources["dense"], GPTQ, calibration, ONE_THREAD, **options)
    budgets = [rank["memory_budget_bytes"] for rank in report_of(output)["ranks"]]
    assert budgets == pytest.approx([0.9 * 600 * MIB / ranks] * ranks, rel=1e-3)


def test_the_default_is_no_more_than_the_machine_has(program, sources, calibration):
    environment = {"SLURM_MEM_PER_NODE": str(2**30)}
    output = program.compress(sources["dense"], GPTQ, calibration, environment=environment)
    total = int(re.search(r"MemTotal: +(\d+) kB", Path("/proc/meminfo").read_text())[1]) * 1024
    assert 0 < report_of(output)["ranks"][0]["memory_budget_bytes"] <= 0.9 * total


def test_the_default_keeps_to_the_cgroup(program, sources, calibration, tmp_path):
    """The program sees a made-up tree of cgroups, in which its own has a limit."""
    steps = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            folder = f"'/sys/fs/cgroup/{controllers}{path}'"
            steps.append(f"mkdir -p {folder} && echo {500 * MIB} >{folder}/{file}")
    if not steps:
        pytest.skip("this process is in no cgroup that could limit memory")
    output = tmp_path / "output"
    command = program.compress_command(sources["dense"], output, GPTQ, calibration, ONE_THREAD)
    command = with_own_disk("/sys/fs/cgroup", "1m", command, " && ".join(steps))
    succeeded(program.start(command, {"SLURM_MEM_PER_NODE": "600"}))
    budget = report_of(output)["ranks"][0]["memory_budget_bytes"]
    assert budget == pytest.approx(0.9 * 500 * MIB, rel=1e-3)


@pytest.mark.parametrize("job", [GPTQ, "fp8"], ids=["calibrated", "without-data"])
def test_an_output_disk_that_is_too_small(program, llama, calibration, tmp_path, job):
    output = tmp_path / "output"
    commands = [
        program.compress_command(llama, output, job, calibration),
        plan_command(program, llama, job, calibration, output=output),
    ]
    compress, dry_run = (
        the_error(program.start(with_own_disk(tmp_path, "64k", c))) for c in commands
    )
    assert str(tmp_path) in compress
    assert dry_run == compress


def test_a_scratch_disk_that_is_too_small(program, build, sources, plenty, tmp_path):
    source, output, scratch = sources["dense"], tmp_path / "output", tmp_path / "scratch"
    scratch.mkdir()
    flags = within(least(program, source, JOB, plenty), "--scratch", scratch)
    command = with_own_disk(
        scratch, "1m", program.compress_command(source, output, JOB, plenty, flags)
    )
    log = tmp_path / "reads.txt"
    assert str(scratch) in the_error(program.start(command, logging_reads(build, log)))
    assert_only_headers_read(log)
    assert not (output / "config.json").exists()


def test_a_missing_scratch_folder(program, sources, calibration, tmp_path):
    flags = ["--scratch", tmp_path / "absent"]
    assert str(flags[1]) in program.refusal(sources["dense"], GPTQ, calibration, flags, ranks=2)
    assert not flags[1].exists()


@pytest.mark.parametrize("size", ["plenty", "0", "-5MB"])
def test_a_budget_that_is_no_size(program, sources, calibration, size):
    assert "memory" in program.refusal(sources["dense"], GPTQ, calibration, [f"--memory={size}"])


def test_eval_scores_alike_within_the_least_budget(program, sources, plenty, tmp_path):
    source, flags = sources["mixture"], ["--scratch", tmp_path]
    arguments = ["eval", source, "--data", plenty, "--device", "cpu", *flags, *ONE_THREAD]
    budget = remedy_bytes(the_error(program.run(*arguments, *TOO_LITTLE)))
    tight = program.evaluate(source, plenty, *within(budget, *flags))
    assert tight == program.evaluate(source, plenty)
    assert not files_in(tmp_path)


def test_emulated_activations_go_to_the_host_and_then_to_disk(emulated, plenty, tmp_path):
    # One block and Wanda, since the emulation is slow.
    config = CONFIGS["dense"] | {"num_hidden_layers": 1}
    source = mixtures.write_released(tmp_path / "model", config)
    job = {"prune": {}, "calibration": JOB["calibration"]}
    refusal = emulated.refusal(source, job, plenty, ["--device-memory", "1MB"])
    device = ["--device-memory", remedy_bytes(refusal, "--device-memory")]
    budget = least(emulated, source, job, plenty, device)

    on_disk = emulated.compress(source, job, plenty, within(budget, *device))

    on_the_host = emulated.compress(source, job, plenty, device)
    assert_same_checkpoint(on_disk, on_the_host)
    assert (spilled(on_disk), spilled(on_the_host)) == ([True], [False])
    for output in (on_disk, on_the_host):
        (rank,) = report_of(output)["ranks"]
        assert rank["spilled_bytes"] > 0
        assert rank["peak_device_bytes"] <= device[1]


def test_a_read_only_output_is_refused_by_plan_too(program, llama, tmp_path):
    output, setup = tmp_path / "output", 'mount -o remount,ro "$0"'
    for command in (
        program.compress_command(llama, output, "fp8"),
        plan_command(program, llama, "fp8", output=output),
    ):
        assert "Read-only" in the_error(
            program.start(with_own_disk(tmp_path, "9m", command, setup))
        )


def test_a_router_with_favourites_keeps_to_the_forecast(program, tmp_path):
    """All tokens are the same, so two experts of 32 get them all."""
    source = mixtures.write_released(tmp_path / "model", CONFIGS["mixture"] | {"num_experts": 32})
    data = write_rows(tmp_path / "ids.jsonl", [[5] * LENGTH] * 512)
    arguments = [source, STATIC | {"calibration": {"samples": 512}}, data, ONE_THREAD]
    foretold = plan(program, *arguments)

    (rank,) = report_of(program.compress(*arguments))["ranks"]

    assert rank["peak_memory_bytes"] <= foretold["peak_memory_bytes"]
    assert 0 < rank["scratch_bytes"] <= foretold["most_scratch_bytes"]
