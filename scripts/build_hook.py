"""Compiles the library in workdir/native/ as jaxhpc is installed. Hatchling loads this file."""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "_jaxhpc_preload.so"
_OPTIONS = [
    *("-std=gnu11", "-shared", "-fPIC", "-O2", "-s", "-fno-stack-protector"),
    "-fno-delete-null-pointer-checks",  # programs do pass NULL where the headers forbid it
    "-Wl,-z,now",  # a signal handler's stack has no room for binding a function at its first call
]
# With either, the library loads with any glibc. A node or a container may have an older one than this machine.
_GCC = ["gcc", "-nostdlib", "-Wl,--no-as-needed", "-l:libdl.so.2"]
_ZIG = [sys.executable, "-m", "ziglang", "cc", f"--target={platform.machine()}-linux-gnu.2.17", "-ldl"]


class BuildHook(BuildHookInterface):
    def _command(self, compiler: list[str], folder: str) -> list[str | Path]:
        sources = sorted(Path(self.root, "src/jaxhpc/workdir/native").glob("*.c"))
        return [*compiler, *_OPTIONS, "-o", Path(folder, LIBRARY), *sources]

    def _build_with_gcc(self, folder: str) -> bool:
        """Says whether that worked. A machine may have no gcc, or no headers for it."""
        return bool(shutil.which("gcc")) and subprocess.run(self._command(_GCC, folder)).returncode == 0

    def dependencies(self) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            return [] if sys.platform != "linux" or self._build_with_gcc(folder) else ["ziglang"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if sys.platform != "linux":
            return
        if not self._build_with_gcc(self._folder.name):
            subprocess.run(self._command(_ZIG, self._folder.name), check=True)
        # Beside the package, where an editable install has it too.
        build_data["force_include"][str(Path(self._folder.name, LIBRARY))] = LIBRARY
        build_data.update(pure_python=False, tag=f"py3-none-linux_{platform.machine()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
