"""Split experts and packed W4A8 have the same bytes on both back ends and any number of ranks."""

import pytest

from program import assert_same_checkpoint
from swept import scheme, tiny

JOBS = {
    "parallel experts": ("granitemoe", scheme("W4A16", engine="vllm")),
    "interleaved experts": ("gpt_oss", scheme("W4A16", engine="any")),
    "experts that stay fused": ("gpt_oss", {"prune": {"method": "magnitude"}}),
    "packed W4A8": ("llama", scheme("W4A8")),
}


@pytest.mark.parametrize(("name", "job"), JOBS.values(), ids=JOBS)
def test_the_bytes_depend_on_neither_ranks_nor_back_end(program, emulated, name, job):
    source = tiny(program, name)
    expected = program.compress(source, job)
    for runner, ranks in [(program, 2), (program, 3), (emulated, 1), (emulated, 2), (emulated, 3)]:
        assert_same_checkpoint(expected, runner.compress(source, job, ranks=ranks))
