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
        self._is_old: dict[str, bool] = {}
        """For each folder, whether it has a file from before the submit."""

    def is_edited_code(self, path: str) -> bool:
        """Judges a file that is read. One in the project that is not frozen is new, and a job may only be copying it."""
        is_outside = not is_within(path, [self._settings["project"], self._settings["start"]])
        return path.endswith(CODE_SUFFIXES) and is_outside and self.is_edited(path)

    def is_edited(self, path: str) -> bool:
        """Says whether a file of the user's changed while the task waited, and not by the run itself.

        A later edit does not count. The task has its modules by then, and a stop would cost its work.
        """
        if not self._settings["waited"]:
            return False
        submitted, first_started = self._settings["waited"]
        status, folder = os.stat(path), os.path.dirname(path)
        if not submitted < status.st_mtime < self._settings["started"] or status.st_uid != os.getuid():
            return False
        if not self._scope.may_be_an_output(path) or is_environment(os.path.dirname(folder)):
            return False
        if status.st_mtime < first_started:
            return True
        # What a task writes has a claim, unless it has filled a new folder.
        return (
            self._settings["is_sweep"]
            and self._lies_in_an_old_folder(path)
            and not self._claims.nearest(path)
        )

    def could_pass_for_an_edit(self, path: str) -> bool:
        """Says whether a file that a task of a sweep writes needs a claim, however many it has."""
        return (
            bool(self._settings["waited"])
            and path.endswith(CODE_SUFFIXES)
            and self._lies_in_an_old_folder(path)
        )

    def _lies_in_an_old_folder(self, path: str) -> bool:
        folder, submitted = os.path.dirname(path), self._settings["waited"][0]
        if folder not in self._is_old:
            with os.scandir(folder) as entries:
                self._is_old[folder] = any(
                    entry.stat(follow_symlinks=False).st_ctime <= submitted for entry in entries
                )
        return self._is_old[folder]
