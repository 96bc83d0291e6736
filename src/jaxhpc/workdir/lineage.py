"""Records which experiment wrote each checkpoint in the project's own folders, so that no other one resumes from it.

Claims keep apart the tasks of one run. This keeps apart the runs of one program. Like claims.py, it is loaded in every
Python of a task, and uses only the standard library.
"""

from __future__ import annotations

import os

from .claims import add_to_list, read_list

_LONGEST_ENTRY = 8192
MARKS, FIRST_WORDS = ("ckpt", "checkpoint", "snapshot"), ("state", "model", "weights", "params")


def is_named_like_a_checkpoint(path: str) -> bool:
    """Judges by the name and not by the suffix, since a .npy file is as often a cache that all runs may use."""
    path = path.lower()
    return any(mark in path for mark in MARKS) or os.path.basename(path).startswith(FIRST_WORDS)


class Lineage:
    """A list for each program, to which its tasks add what they write. The last entry for a path holds."""

    def __init__(self, file: str, experiment: str, run: str) -> None:
        self._file, self._experiment, self._run = file, experiment, run

    def add(self, path: str) -> None:
        """Notes that this task has written a file or a folder."""
        entry = "/".join([self._experiment, self._run, path])
        if self._last_entry() != entry:  # a script may save at every step, and two guards see each save
            add_to_list(self._file, entry)

    def _last_entry(self) -> str:
        try:
            with open(self._file, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _LONGEST_ENTRY))
                return os.fsdecode(file.read()[:-1].rpartition(b"\0")[2])
        except FileNotFoundError:
            return ""

    def other_author(self, path: str, trusted_runs: list[str]) -> str | None:
        """Names the run that wrote a file with other arguments or code, unless that run is trusted."""
        for entry in reversed(read_list(self._file)):
            experiment, run, written = entry.split("/", 2)
            if path == written or path.startswith(written + "/"):
                is_own = experiment == self._experiment or run in (self._run, *trusted_runs)
                return None if is_own or _is_a_checkpointers(path) else run
        return None


def _is_a_checkpointers(path: str) -> bool:
    """Says whether a file lies in the folder of a Checkpointer, which makes a finer check of its own."""
    while path != "/":
        path = os.path.dirname(path)
        if os.access(path, os.R_OK) and any(name.startswith("writer-") for name in os.listdir(path)):
            return True
    return False
