"""Holds a job at a chosen file until the test has acted, however fast or busy the machine is."""

from pathlib import Path


class Hold:
    def __init__(self, marker: Path) -> None:
        self._marker = marker
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()

    def is_reached(self) -> bool:
        return self._marker.stat().st_size > 0

    def release(self) -> None:
        self._marker.unlink()


class Holds:
    """Sets holds for jobs that have `environment`; tests/interop/io_faults.cpp does the holding."""

    def __init__(self, build: Path, folder: Path) -> None:
        self._folder = folder
        self.environment = {
            "LD_PRELOAD": str(build / "test-bin/libio_faults.so"),
            "IO_HOLDS": str(folder),
        }

    def at(self, file: Path, restarts: int = 0) -> Hold:
        """Holds whoever reads or commits the file, in the run after that many Slurm restarts."""
        return Hold(self._folder / str(restarts) / file.resolve().relative_to("/"))

    def at_block(self, output: Path, block: int, blocks: int, restarts: int = 0) -> Hold:
        """Holds a calibrated job as it commits a block, from 1. The next block cannot finish."""
        shard = f"model-{block + 1:05}-of-{blocks + 1:05}.safetensors"
        return self.at(output / "shardpress/unfinished" / shard, restarts)
