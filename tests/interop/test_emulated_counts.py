"""What the CUDA back end asks of the GPU, by the emulation's own counts."""

import pytest

from generator import checkpoint
from program import succeeded
from tiny_models import (
    decoder_config,
    linear_names,
    random_rows,
    read_json,
    read_tensors,
    write_json,
    write_model,
    write_rows,
)

GPTQ = {"quantize": {"scheme": "W4A16", "method": "gptq"}}
LLAMA_405B = decoder_config(
    hidden_size=16384,
    intermediate_size=53248,
    num_attention_heads=128,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=131072,
    dtype="bfloat16",
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("counts") / "ids.jsonl", random_rows([32] * 4))


def counts_of_one_block(emulated, folder, data, job, ranks=1, **sizes):
    """The counts of all ranks for three blocks less those for two, and a block's weights."""
    totals = []
    for blocks in (2, 3):
        model = write_model(folder / str(blocks), decoder_config(num_hidden_layers=blocks, **sizes))
        prefix = folder / f"counts-{blocks}"
        emulated.compress(
            model, job, data, ranks=ranks, environment={"EMULATION_COUNTS": str(prefix)}
        )
        counts = [read_json(f"{prefix}.{rank}.json") for rank in range(ranks)]
        totals.append({key: sum(each[key] for each in counts) for key in counts[0]})
    tensors = read_tensors(model)
    weights = sum(tensors[f"{name}.weight"].numel() for name in linear_names(tensors)) // 3
    return {key: totals[1][key] - totals[0][key] for key in totals[0]}, weights


@pytest.mark.parametrize("ranks", [1, 3])
def test_emulated_weights_cross_once_and_only_results_come_back(emulated, data, tmp_path, ranks):
    block, weights = counts_of_one_block(
        emulated, tmp_path, data, GPTQ, ranks, hidden_size=128, intermediate_size=256
    )
    # Besides the weights, a statistic of each input in each of eight parts, and three sums for each
    # output, go up as zeros and come back. Each rank sends norms, a verdict for each Hessian, and
    # an order, a diagonal and a ridge for the diagonal that it has read.
    inputs, outputs = 3 * 128 + 256, 3 * 128 + 2 * 64 + 2 * 256
    sums = 8 * inputs * 16 + outputs * 24
    others = block["h2d_pinned_bytes"] - 4 * weights
    assert 0 < others <= sums + ranks * (2 * 128 * 4 + 4 * 8 + inputs * 12)
    assert block["h2d_pageable_bytes"] == 0
    # Four-bit codes, and a float32 scale for 128 of them.
    assert block["d2h_pinned_bytes"] == weights // 2 + weights // 128 * 4
    assert block["d2h_pageable_bytes"] <= sums + ranks * (inputs * 4 + 512)
    assert block["pinned_allocations"] == 0


@pytest.mark.parametrize(
    ("job", "launches"),
    [(GPTQ, 896 // 128 + 896 // 16 // 8), ({"prune": {"method": "wanda", "scope": "matrix"}}, 0)],
    ids=["gptq", "wanda"],
)
def test_emulated_calls_do_not_grow_per_column(emulated, data, tmp_path, job, launches):
    narrow, wide = (
        counts_of_one_block(emulated, tmp_path / str(size), data, job, intermediate_size=size)[0]
        for size in (128, 1024)
    )
    for key in ("synchronizations", "allocations", "h2d_pinned_copies", "d2h_pageable_copies"):
        assert wide[key] == narrow[key], key
    # GPTQ launches a kernel for 128 columns, and one for 8 strips of the Hessian, of 16 rows each.
    assert wide["launches"] - narrow["launches"] == launches


def read_trace(path):
    return [tuple(line.split()[:2]) for line in path.read_text().splitlines()]


def test_emulated_transfers_have_streams_of_their_own(emulated, llama, data, tmp_path):
    environment = {"EMULATION_TRACE": str(tmp_path / "trace")}
    emulated.compress(llama, GPTQ, data, ranks=2, environment=environment)
    trace = read_trace(tmp_path / "trace.0.txt")

    def streams(*kinds):
        return {stream for kind, stream in trace if kind in kinds}

    computing = streams("launch", "gemm", "potrf")
    # Small uploads go in order with the kernels.
    others = [streams("h2d_pinned") - computing, streams("d2h_pinned")]
    others.append(streams("nccl_send", "nccl_receive", "nccl_broadcast", "nccl_all_gather"))
    assert [len(each) for each in others] == [1, 1, 1]
    assert len(computing.union(*others)) == len(computing) + 3

    # From a factorization's verdict on, a solve is queued without a word from the GPU.
    kinds = [kind for kind, _ in trace]
    solve = kinds[len(kinds) - kinds[::-1].index("potrf") :]
    solve = solve[solve.index("gemm") :]
    solve = solve[: solve.index("free")]  # Of its tiles.
    assert solve.count("launch") >= 384 // 128 - 1
    assert set(solve) <= {"gemm", "launch", "event_record", "event_wait"}


def test_emulated_ragged_batches_suit_tensor_cores(emulated, llama, calibration, tmp_path):
    emulated.compress(
        llama, GPTQ, calibration, environment={"EMULATION_TRACE": str(tmp_path / "t")}
    )
    calls = [
        dict(field.split("=") for field in line.split()[1:])
        for line in (tmp_path / "t.0.txt").read_text().splitlines()
        if line.startswith("gemm") and "bf16" in line
    ]
    # Whole multiples of 16 bytes, or of a depth that cuBLAS splits soundly, and what is left over.
    for key, step in (("m", 8), ("k", 128)):
        sizes = {int(call[key]) for call in calls}
        assert any(size % step for size in sizes)
        assert all(size < step or size % step == 0 for size in sizes)


@pytest.fixture(scope="module")
def llama_405b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("405b") / "model"
    checkpoint.write_model(folder, LLAMA_405B, headers_only=True, shard_bytes=10**12)
    yield folder
    (folder / "model.safetensors").unlink()


HUGE_JOBS = {
    "gptq": (1, [2048] * 16, {"quantize": {"scheme": "W4A16_ASYM", "method": "gptq"}}),
    "gptq-on-a-node": (8, [2048] * 16, GPTQ),
    "fp8-float32": (
        1,
        [2048] * 8,
        {"quantize": {"scheme": "FP8"}, "kv_cache": {"scheme": "FP8"}}
        | {"calibration": {"precision": "float32"}},
    ),
    "wanda-long": (
        1,
        [65536],
        {"prune": {"method": "wanda", "scope": "matrix"}, "calibration": {"length": 65536}},
    ),
    "every-refinement": (
        1,
        [2048] * 16,
        {"calibration": {"held_out": 0.125}, "smooth": {}, "correct": {}}
        | {"prune": {"method": "sparsegpt", "passes": 1}}
        | {"quantize": {"method": "gptq", "scales": "hessian", "passes": 1}},
    ),
    "wanda-2:4": (1, [7, 500] * 40, {"prune": {"method": "wanda", "pattern": "2:4"}}),
}


@pytest.mark.parametrize("name", HUGE_JOBS)
def test_emulated_calls_are_legal_for_a_405b_block(emulated, build, llama_405b, tmp_path, name):
    ranks, lengths, job = HUGE_JOBS[name]
    data = write_rows(tmp_path / "ids.jsonl", random_rows(lengths))
    environment = {"EMULATION_DRY_RUN": "1", "EMULATION_CAPABILITY": "90"}
    environment["EMULATION_COUNTS"] = str(tmp_path / "counts")
    if ranks == 1:  # So that one rank meets the largest extents.
        environment["EMULATION_MEMORY"] = str(10**12)
    probe = build / "test-bin" / "block_probe"
    command = [probe, llama_405b, write_json(tmp_path / "job.json", job), data]

    result = succeeded(emulated.start(command, environment, ranks=ranks))

    foreseen, used = map(int, result.stdout.split())
    counts = read_json(tmp_path / "counts.0.json")
    assert counts["peak_device_bytes"] == pytest.approx(used, rel=0.001)
    assert used <= foreseen < 2 * used
    weights = 16384 * (2 * 16384 + 2 * 1024 + 3 * 53248)
    assert counts["gemm_flops"] * ranks >= 2 * weights * sum(lengths)
