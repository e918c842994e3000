"""Builds the program with scripts/install.sh, and puts its installation inside the package."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class InstallHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("shardpress has no editable install; run pip install without -e")
        self.folder = tempfile.TemporaryDirectory()
        prefix = Path(self.folder.name, "prefix")
        # A build folder that is kept would remember the tools of pip's passing environment.
        variables = {"SHARDPRESS_BUILD": str(Path(self.folder.name, "build"))} | dict(os.environ)
        subprocess.run(
            ["bash", Path(self.root, "scripts/install.sh"), prefix], env=variables, check=True
        )
        build_data["force_include"][str(prefix)] = "shardpress/prefix"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
