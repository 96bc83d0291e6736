"""What is installed, found without importing it."""

import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_PACKAGES = (
    "jaxhpc",
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "nvidia-cudnn-cu12",
    "numpy",
)
_programs_prefix = ContextVar[Path | None]("programs_prefix", default=None)


@contextmanager
def for_environment(prefixes: Sequence[str]) -> Iterator[None]:
    """In this block, questions about the installed JAX are about the last of these environments that has one."""
    with_jax = [Path(prefix) for prefix in prefixes if "jax" in packages_in(Path(prefix))]
    token = _programs_prefix.set(with_jax[-1] if with_jax else None)
    try:
        yield
    finally:
        _programs_prefix.reset(token)


def programs_prefix() -> Path | None:
    """Returns the environment whose JAX the user's program will import, if that is not this Python's."""
    return _programs_prefix.get()


def installed_versions(*also: str) -> dict[str, str]:
    if prefix := programs_prefix():
        return main_versions(packages_in(prefix))
    from importlib import metadata  # slow to import, and a task on the CPU never asks

    versions = {"python": platform.python_version()}
    for package in (*_PACKAGES, *also):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def main_versions(packages: Mapping[str, str]) -> dict[str, str]:
    return {name: packages[name] for name in ("python", *_PACKAGES) if name in packages}


def installed_packages() -> dict[str, str]:
    """Returns the version of every package that this Python can import."""
    return {**_packages_among(filter(None, sys.path)), "python": platform.python_version()}


def site_folders(prefix: Path) -> list[Path]:
    """Lists where an environment has its packages. conda has a link beside it, such as python3.1."""
    return [site for site in sorted(prefix.glob("lib/python*/site-packages")) if not site.parent.is_symlink()]


def packages_in(prefix: Path) -> dict[str, str]:
    """Returns the version of every package in an environment, with those of conda."""
    found = _packages_among(site_folders(prefix))
    for record in prefix.glob("conda-meta/*-*-*.json"):
        name, version, _ = record.stem.rsplit("-", 2)
        found.setdefault(name, version)
    with suppress(OSError):
        python = re.search(r"(?m)^version(?:_info)? = (\d+(\.\d+)*)", (prefix / "pyvenv.cfg").read_text())
        if python and (prefix / "bin/python").exists():
            found["python"] = python[1]
    return found


def package_name(as_written: str) -> str:
    return re.sub(r"[_.]+", "-", as_written).lower()


def _packages_among(folders: Iterable[str | Path]) -> dict[str, str]:
    """Goes by the names of the folders that installers leave. Reading each would take seconds."""
    found: dict[str, str] = {}
    for folder in folders:
        with suppress(OSError):
            for entry in sorted(os.listdir(folder)):  # noqa: PTH208
                if named := re.fullmatch(r"([\w.]+)-(\d[^-]*)(-py.*)?\.(dist|egg)-info", entry):
                    found.setdefault(package_name(named[1]), named[2])
    return found


def how_to_get(extra: str) -> str:
    """Names the extra's own packages: that works with no clone, and cannot fetch a stranger's `jaxhpc`."""
    from importlib import metadata

    try:
        lines = metadata.requires("jaxhpc") or ()
    except metadata.PackageNotFoundError:  # a source tree that was not installed
        return f"in jaxhpc[{extra}]."
    packages = [line.partition(";")[0].strip() for line in lines if re.search(f"extra == .{extra}.$", line)]
    return f"in jaxhpc[{extra}]. To add it: pip install {shlex.join(packages)}"
