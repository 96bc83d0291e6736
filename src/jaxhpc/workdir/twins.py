"""Keeps a task's mirror in step with what the task does to the live project, as after `cd ~/project`.

A path's twin is the same path in the mirror. native/twins.c leads a call to a twin that is the task's own.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxhpc._util.files import are_equal, move
from jaxhpc._util.locks import in_turn
from jaxhpc.workdir.claims import add_to_list
from jaxhpc.workdir.links import is_within, link, real_path, target_of


class Twins:
    """`settings` are those that settings.py writes. Every path is absolute, with no link but for its last name."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._root = settings, settings["root"]
        self._in_both = {*settings["output_folders"], settings["start"], settings["project"]}
        """Folders that are known to be real ones, both in the project and in the mirror."""
        self.warnings: list[str] = []

    def _is_own(self, twin: str) -> bool:
        return os.path.exists(twin) and real_path(twin) == twin

    def lists_all(self, twin: str) -> bool:
        """Says whether a folder of the mirror has all the project's entries. Those above it, and runs/, have only some."""
        live, settings = twin.removeprefix(self._root), self._settings
        is_inner = live in self._in_both or is_within(live, [settings["project"]])
        return is_inner and not is_within(real_path(live), [settings["runs"]])

    def before_making(self, live: str) -> None:
        """Links a path that the task is about to make, so that its relative path leads there at once."""
        folder, settings = os.path.dirname(live), self._settings
        is_near = folder in self._in_both or is_within(folder, [os.path.dirname(settings["project"])])
        if (
            not is_near
            or is_within(live, [self._root, settings["runs"]])
            or not self._is_own(self._root + folder)
        ):
            return
        os.makedirs(folder, exist_ok=True)  # the task may have made it by its relative path
        while folder not in self._in_both and not is_within(settings["start"], [folder]):
            self._in_both.add(folder)
            add_to_list(settings["expanded"], folder)  # so that the link does not pass for an output
            folder = os.path.dirname(folder)
        with suppress(FileExistsError):
            link(live, self._root + live)

    def before_removing(self, live: str) -> None:
        """Puts the task's own version in the project, and a link in its place, before it is removed or renamed there."""
        twin = self._root + live
        if is_within(self._settings["start"], [live]) or not (os.path.lexists(live) and self._is_own(twin)):
            return
        with in_turn(Path(self._settings["scratch"], "copying")):  # all ranks may come together
            if self._is_own(twin):
                self._give_up(live)
                link(live, twin)

    def _give_up(self, live: str) -> None:
        twin = self._root + live
        if target_of(twin):
            os.unlink(twin)
        elif os.path.isdir(twin) and os.path.isdir(live) and not os.path.islink(twin):
            for name in os.listdir(twin):
                self._give_up(f"{live}/{name}")
            os.rmdir(twin)
            self._in_both.discard(live)
        elif are_equal(twin, live):
            os.unlink(twin)
        else:
            self._keep_edit(live)
            move(twin, live)

    def _keep_edit(self, live: str) -> None:
        """Copies a frozen file that has been edited, since the task has never seen the edit."""
        name = os.path.relpath(live, self._settings["project"])
        frozen = os.path.join(self._settings["frozen"], name)
        if not (os.path.isfile(frozen) and os.path.isfile(live)) or are_equal(live, frozen):
            return
        kept = Path(self._settings["output"], "removed-files", name)
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(live, kept)
        self.warnings.append(
            f"The task removed or renamed {live}, which had changed since the run was submitted. "
            f"That version is kept as {kept}."
        )

    def cross_disks(self, source: str, to: str, keeps_source: bool) -> bool:
        """Does a rename or a hard link that fails only because the mirror is on another disk. Says whether it has."""
        outside = [os.path.dirname(path) for path in (source, to) if not is_within(path, [self._root])]
        disks = {os.stat(folder).st_dev for folder in [self._settings["project"], *self._in_both]}
        if len(outside) != 1 or os.stat(outside[0]).st_dev not in disks:
            return False
        if keeps_source:
            shutil.copy2(source, to)
        else:
            move(source, to)
        return True
