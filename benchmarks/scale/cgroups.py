"""Puts each rank under a hard memory limit, in a child of this process's own cgroup."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from measure import BenchmarkError

JOIN = 'echo $$ >"$0$OMPI_COMM_WORLD_RANK/cgroup.procs" && exec "$@"'


def own_cgroup(memberships: str, mounts: str) -> tuple[Path, int]:
    """Returns the memory cgroup's folder and version, given /proc/self/cgroup and mountinfo."""
    paths: dict[str, Path] = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    version, controller, kind = (1, "memory", "cgroup") if "memory" in paths else (2, "", "cgroup2")
    for line in mounts.splitlines():
        _, _, _, root, place, *_, mounted_kind, _, options = line.split()
        fits = mounted_kind == kind and (version == 2 or "memory" in options.split(","))
        if fits and controller in paths and paths[controller].is_relative_to(root):
            return place / paths[controller].relative_to(root), version
    raise FileNotFoundError("no memory controller is mounted")


def make_child(folder: Path, undo: ExitStack) -> Path:
    folder.mkdir()
    undo.callback(folder.rmdir)
    return folder


def enable_for_children(parent: Path, undo: ExitStack) -> None:
    """Version 2 limits a group's children only if the group itself holds no process."""
    control = parent / "cgroup.subtree_control"
    if "memory" in control.read_text().split():
        return
    pid = str(os.getpid())
    (make_child(parent / f"bench-scale-{pid}", undo) / "cgroup.procs").write_text(pid)
    undo.callback((parent / "cgroup.procs").write_text, pid)
    control.write_text("+memory")
    undo.callback(control.write_text, "-memory")


def set_limit(group: Path, version: int, limit: int) -> None:
    (group / ("memory.limit_in_bytes" if version == 1 else "memory.max")).write_text(str(limit))
    # Swap would soften the limit. The first version counts it together with memory.
    name, value = ("memory.memsw.limit_in_bytes", limit) if version == 1 else ("memory.swap.max", 0)
    if (group / name).exists():
        (group / name).write_text(str(value))


@contextmanager
def capped_ranks(ranks: int, limit: int) -> Iterator[list[str]]:
    """Yields the words to put before each rank's command."""
    with ExitStack() as undo:
        try:
            texts = (Path("/proc/self", name).read_text() for name in ("cgroup", "mountinfo"))
            parent, version = own_cgroup(*texts)
            if version == 2:
                enable_for_children(parent, undo)
            prefix = parent / f"bench-scale-{os.getpid()}-rank-"
            for rank in range(ranks):
                set_limit(make_child(Path(f"{prefix}{rank}"), undo), version, limit)
        except OSError as error:
            raise BenchmarkError(
                f"cannot make memory cgroups ({error}), so no run had a hard limit; with cgroup v1 "
                "run this as root, and with v2 under `systemd-run --user --scope -p Delegate=yes`"
            ) from None
        yield ["sh", "-c", JOIN, str(prefix)]
