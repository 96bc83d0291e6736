"""Packs the packages that the checks can use beyond JAX, and unpacks them on a machine with no network."""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from gpu_checks import ROOT

FOLDER = ROOT / ".wheels"
# The course extra and SciPy are left out. They would double the size, for three lessons.
_WANTED = (
    "cloudpickle", "etils[epath]", "flatbuffers", "msgspec", "nvidia-ml-py", "optax", "orbax-checkpoint",
    "pathspec", "psutil", "rich", "threadpoolctl", "typer", "xxhash",
)  # fmt: skip
_LIBRARY = "_jaxhpc_preload.so"
_COME_WITH_JAX = ("jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "scipy")


def _package_in(wheel: Path) -> str:
    return wheel.name.partition("-")[0]


def pack(python: str) -> None:
    """Downloads the wheels for a version of Python, in place of any earlier ones."""
    pip = [sys.executable, "-m", "pip"] if find_spec("pip") else [shutil.which("pip3") or ""]
    if not pip[0]:
        sys.exit("Packing needs pip. To get it: python -m ensurepip")
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
        if subprocess.run([*pip, "download", *options, *_WANTED]).returncode:
            sys.exit("pip could not download the wheels. Pack them on a machine that has a network.")
        FOLDER.mkdir(exist_ok=True)
        for wheel in FOLDER.glob("*.whl"):
            wheel.unlink()
        for wheel in Path(folder).iterdir():
            if _package_in(wheel) not in _COME_WITH_JAX:
                shutil.move(wheel, FOLDER)
        _pack_library(pip, folder)
    size = sum(wheel.stat().st_size for wheel in FOLDER.iterdir())
    print(f"Packed {size / 2**20:.0f} MiB for Python {python} in {FOLDER}. Copy it with the source tree.")


def _pack_library(pip: list[str], folder: str) -> None:
    """Adds the library that every task loads, which a source tree lacks."""
    subprocess.run([*pip, "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}", ROOT], check=True)
    with zipfile.ZipFile(next(Path(folder).glob("jaxhpc-*.whl"))) as archive:
        archive.extractall(FOLDER, [name for name in archive.namelist() if name == _LIBRARY])


def unpack(folder: Path) -> None:
    """Unpacks the packed wheels. A package that is installed is left out, since it suits the installed JAX."""
    for library in FOLDER.glob(_LIBRARY):
        shutil.copy(library, folder)
    for wheel in FOLDER.glob("*.whl"):
        if any(metadata.distributions(name=_package_in(wheel))):
            continue
        built_for = re.search(r"-cp3(\d+)-cp3", wheel.name)
        if built_for and int(built_for[1]) != sys.version_info.minor:
            sys.exit(f"{wheel} is for another Python. Pack again with: --pack 3.{sys.version_info.minor}")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
