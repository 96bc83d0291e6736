"""What is installed, found without importing it."""

import platform
from importlib import metadata

_PACKAGES = ("jaxhpc", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "numpy")


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
