"""Records which task of a run has written each path of the project, so that no other task uses it.

Every Python of a task loads this file beside guard.py. That Python may be old, or have no jaxhpc, so the file
imports only from the standard library, and little of that.
"""

from __future__ import annotations

import os
import time

from .links import state_of

WRITTEN = "written"
"""The task wrote it where it lies."""
OPENED = "opened"
"""The task may write it, or only read it. Others may use it until it changes. The owner is then SEVERAL."""
APPENDED = "appended"
"""Tasks have added to its end, which overwrites nothing. The owner is SEVERAL if more than one has."""
PUBLISHED = "published"
"""It was moved into the project when the task completed."""
MERGED = "merged"
"""The same, for a folder to which other tasks have added files of their own."""
CONTESTED = "contested"
"""Several tasks wrote it, so each keeps its own, and the project's is as it was."""
SEVERAL = "several"


class Claim:
    def __init__(self, path: str, task: str, kind: str, detail: str = "") -> None:
        self.path, self.task, self.kind = path, task, kind
        self.detail = detail
        """Where in the task's folder a published path came from, or the state of one when it was opened."""

    def is_only_opened(self) -> bool:
        """Says whether the path has been opened for update, and has not changed since."""
        return self.kind == OPENED and self.detail == state_of(self.path)


class Claims:
    """A folder with a small file for each claim. Making a file is atomic on every file system."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _file(self, path: str) -> str:
        import hashlib

        return os.path.join(self.folder, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])

    def exist(self) -> bool:
        return os.path.isdir(self.folder)

    def on(self, path: str) -> Claim | None:
        for _ in range(50):  # it is empty for an instant, while another process makes it
            try:
                with open(self._file(path), "rb") as file:
                    fields = os.fsdecode(file.read())
            except (FileNotFoundError, PermissionError):  # another user's run keeps its claims to itself
                return None
            if fields:
                return Claim(path, *fields.split("\0"))
            time.sleep(0.02)
        return Claim(path, SEVERAL, WRITTEN)

    def nearest(self, path: str) -> Claim | None:
        """Finds the claim on a path, or else on the nearest folder above it."""
        while path != "/":
            claim = self.on(path)
            if claim:
                return claim
            path = os.path.dirname(path)
        return None

    def take(self, claim: Claim) -> Claim:
        """Records a claim, unless its path has one. Returns the one that holds."""
        try:
            self._write(claim, "xb")
        except FileExistsError:
            return self.on(claim.path) or claim
        return claim

    def replace(self, claim: Claim) -> None:
        self._write(claim, "wb")

    def release(self, path: str) -> None:
        os.unlink(self._file(path))

    def _write(self, claim: Claim, mode: str) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        with open(self._file(claim.path), mode) as file:
            file.write(os.fsencode("\0".join([claim.task, claim.kind, claim.detail])))

    def original(self, path: str) -> str:
        """Says where the project's own file is kept, if a task's has replaced it. The run's other tasks read that."""
        return self._file(path) + ".original"

    def list_of_new_files(self, task: str) -> str:
        """Returns the file that lists what a task has created in the project, for `retry --afresh`."""
        return os.path.join(self.folder, f"made-by-{task}")

    def list_of_event_files(self, task: str) -> str:
        """Returns the file that lists a task's TensorBoard files outside its run, for its curves."""
        return os.path.join(self.folder, f"events-of-{task}")


def add_to_list(file: str, path: str) -> None:
    os.makedirs(os.path.dirname(file), 0o700, exist_ok=True)
    with open(file, "ab") as opened:
        opened.write(os.fsencode(path) + b"\0")


def read_list(file: str) -> list[str]:
    try:
        with open(file, "rb") as opened:
            return os.fsdecode(opened.read()).split("\0")[:-1]
    except FileNotFoundError:
        return []
