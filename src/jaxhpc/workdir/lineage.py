"""Records which experiment wrote each checkpoint in the project's own folders, so that no other one resumes from it.

Claims keep apart the tasks of one run. This keeps apart the runs of one program. Like claims.py, it is loaded in every
Python of a task, and uses only the standard library.
"""

from __future__ import annotations

import os

from .claims import add_to_list

MARKS = ("ckpt", "checkpoint", "snapshot", "restart")
FIRST_WORDS = ("state", "model", "weights", "params", "last", "latest", "best")
_OF_A_BUILD = (".o", ".a", ".so", ".d", ".mod", ".c", ".cc", ".cpp", ".cu", ".h", ".f90", ".py", ".pyc")


def is_named_like_a_checkpoint(path: str) -> bool:
    """Judges by the name and not by the suffix, since a .npy file is as often a cache that all runs may use."""
    path = path.lower()
    has_word = any(mark in path for mark in MARKS) or os.path.basename(path).startswith(FIRST_WORDS)
    return has_word and not path.endswith(_OF_A_BUILD)


class Lineage:
    """A list for each program, to which its tasks add what they write. The last entry for a path holds."""

    def __init__(self, file: str, experiment: str, run: str) -> None:
        self._file, self._experiment, self._run = file, experiment, run
        self._authors: dict[str, tuple[int, str, str]] = {}
        """For each path: where its last entry ends in the list, and that entry's experiment and run."""
        self._bytes_read = 0

    def add(self, path: str) -> None:
        """Notes that this task has written a file or a folder. A script may well do that at every step."""
        if self._author_of(path) != (self._experiment, self._run):
            add_to_list(self._file, "/".join([self._experiment, self._run, path]))

    def other_author(self, path: str, trusted_runs: list[str]) -> str | None:
        """Names the run that wrote a file with other arguments or code, unless that run is trusted."""
        experiment, run = self._author_of(path)
        is_own = experiment == self._experiment or run in ("", self._run, *trusted_runs)
        return None if is_own or _is_a_checkpointers(path) else run

    def _author_of(self, path: str) -> tuple[str, str]:
        """Returns the experiment and run that last wrote a path, or a folder above it."""
        self._read_new_entries()
        found = (0, "", "")
        while path != "/":
            found, path = max(found, self._authors.get(path, found)), os.path.dirname(path)
        return found[1:]

    def _read_new_entries(self) -> None:
        end = self._bytes_read  # a copy, since another thread may be reading the same entries
        try:
            with open(self._file, "rb") as file:
                file.seek(end)
                entries = file.read().split(b"\0")[:-1]
        except FileNotFoundError:
            return
        for entry in entries:
            end += len(entry) + 1
            experiment, run, written = os.fsdecode(entry).split("/", 2)
            self._authors[written] = (end, experiment, run)
        self._bytes_read = end


def _is_a_checkpointers(path: str) -> bool:
    """Says whether a file lies in the folder of a Checkpointer, which makes a finer check of its own."""
    while path != "/":
        path = os.path.dirname(path)
        if os.access(path, os.R_OK) and any(name.startswith("writer-") for name in os.listdir(path)):
            return True
    return False
