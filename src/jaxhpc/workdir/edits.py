"""Finds an edit of the user's code that could not be frozen, such as a library beside the project or a compiled program."""

import os
from typing import Any

from jaxhpc.workdir.claims import Claims
from jaxhpc.workdir.links import is_environment, is_within
from jaxhpc.workdir.scope import Scope

CODE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".gin")


class Edits:
    """`settings` are those that settings.py writes. Every path is a real one."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._scope, self._claims = settings, Scope(settings), Claims(settings["claims"])

    def is_edited_code(self, path: str) -> bool:
        """Judges a file that is read. One in the project that is not frozen is new, and a job may only be copying it."""
        is_outside = not is_within(path, [self._settings["project"], self._settings["start"]])
        return path.endswith(CODE_SUFFIXES) and is_outside and self.is_edited(path)

    def is_edited(self, path: str) -> bool:
        """Says whether a file of the user's has changed since the submit, and not by the run itself."""
        if not self._settings["waited"]:
            return False
        submitted, first_started = self._settings["waited"]
        status, folder = os.stat(path), os.path.dirname(path)
        if status.st_mtime <= submitted or status.st_uid != os.getuid():
            return False
        if not self._scope.may_be_an_output(path) or is_environment(os.path.dirname(folder)):
            return False
        if status.st_mtime < first_started:
            return True
        # What a task writes has a claim, unless it has filled a new folder.
        is_old_folder = any(entry.stat().st_mtime <= submitted for entry in os.scandir(folder))
        return self._settings["is_sweep"] and is_old_folder and not self._claims.nearest(path)
