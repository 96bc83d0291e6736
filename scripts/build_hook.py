"""Compiles workdir/preload.c as jaxhpc is installed. Hatchling loads this file."""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "_jaxhpc_preload.so"
SOURCE = "src/jaxhpc/workdir/preload.c"
# Programs do pass NULL where the headers forbid it, so the tests for NULL must stay.
_OPTIONS = ["-shared", "-fPIC", "-O2", "-s", "-fno-stack-protector", "-fno-delete-null-pointer-checks"]


def _compiler() -> list[str]:
    """Returns a command whose library loads with any glibc, since a node or a container may have an older one."""
    if shutil.which("cc"):
        return ["cc", "-nostdlib", "-Wl,--no-as-needed", "-l:libdl.so.2"]
    return [sys.executable, "-m", "ziglang", "cc", f"--target={platform.machine()}-linux-gnu.2.17", "-ldl"]


class BuildHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return ["ziglang"] if sys.platform == "linux" and not shutil.which("cc") else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if sys.platform == "linux":
            library = str(Path(self._folder.name, LIBRARY))
            subprocess.run([*_compiler(), *_OPTIONS, "-o", library, SOURCE], cwd=self.root, check=True)
            # Beside the package, where an editable install has it too.
            build_data["force_include"][library] = LIBRARY
            build_data.update(pure_python=False, tag=f"py3-none-linux_{platform.machine()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
