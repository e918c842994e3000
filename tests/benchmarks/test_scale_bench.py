"""The arithmetic of scripts/bench-scale.sh."""

from pathlib import Path

import pytest

from generator.families import tensors_of
from scale.cgroups import own_cgroup
from scale.planning import comparison, tight_budget
from scale.workloads import EIGHT_GIGABYTES

MOUNTS = """\
30 24 0:26 / /sys/fs/cgroup/unified rw shared:4 - cgroup2 cgroup2 rw
31 24 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu
32 24 0:28 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
"""


def test_the_capped_model_has_four_blocks_of_two_gigabytes():
    tensors = tensors_of(EIGHT_GIGABYTES.config)
    assert 8e9 <= sum(2 * tensor.size for tensor in tensors) < 8.1e9
    block = sum(2 * tensor.size for tensor in tensors if ".layers.3." in tensor.name)
    assert block == pytest.approx(2e9, rel=0.01)


def test_rounding_hides_no_miss_of_the_plan():
    planned = {"output_bytes": 10**9 + 1, "peak_memory_bytes": 10**8 - 1, "seconds": 13}
    run = {"tensor_bytes": 10**9, "rank_memory_bytes": 10**8, "reported_seconds": 10}
    row = comparison(planned, run)
    assert [cell for name, cell in row.items() if "Planned" in name] == ["+1", "-0.0%", "1.30"]


@pytest.mark.parametrize(("liked", "budget"), [(460.1e6, "161MB"), (60e6, "61MB")])
def test_a_tight_budget_is_never_below_the_least(liked, budget):
    assert tight_budget({"least_memory_bytes": 60.1e6, "peak_memory_bytes": liked}) == budget


def test_the_memory_cgroup_is_found_in_either_version():
    first = own_cgroup("4:memory:/box/job\n1:cpu:/\n0::/\n", MOUNTS)
    assert first == (Path("/sys/fs/cgroup/memory/job"), 1)
    assert own_cgroup("0::/user/job\n", MOUNTS) == (Path("/sys/fs/cgroup/unified/user/job"), 2)
    with pytest.raises(FileNotFoundError):
        own_cgroup("4:memory:/elsewhere\n", MOUNTS)
