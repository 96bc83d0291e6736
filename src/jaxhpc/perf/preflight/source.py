"""Finds the user's own line among the frames behind an operation."""

import linecache
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]), "<frozen")


def is_library(file: str) -> bool:
    return "-packages/" in file or file.startswith(_LIBRARIES)


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """`frames` are files and line numbers, innermost first."""
    for file, number in frames:
        if not is_library(file):
            place = (
                f"this notebook, line {number} of a cell"
                if "ipykernel_" in file
                else f"{Path(file).name}:{number}"
            )
            return f"{place}: {linecache.getline(file, number).strip()}".removesuffix(": ")
    return ""
