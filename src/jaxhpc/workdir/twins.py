"""Keeps a task's mirror in step with what the task does to the live project, as after `cd ~/project`.

A path's twin is the same path in the mirror. native/twins.c leads a call to a twin that is the task's own.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxhpc._util.files import are_equal, move
from jaxhpc._util.locks import in_turn
from jaxhpc.workdir.claims import add_to_list
from jaxhpc.workdir.links import is_within, link, real_path, target_of
from jaxhpc.workdir.scope import Scope


class Twins:
    """`settings` are those that settings.py writes. Every path is absolute, with no link but for its last name.

    `claim` is called before one of the task's files is put in the project. It raises if that must not be.
    """

    def __init__(self, settings: dict[str, Any], claim: Callable[[str], None]) -> None:
        self._settings, self._root, self._claim = settings, settings["root"], claim
        self._scope = Scope(settings)
        self.warnings: list[str] = []

    def _is_own(self, twin: str) -> bool:
        return os.path.exists(twin) and real_path(twin) == twin

    def lists_more(self, twin: str) -> bool:
        """Says whether a folder of outputs has files of the task's own. If so, it gets links to the project's newest."""
        live = twin.removeprefix(self._root)
        if not (self._scope.holds_outputs(live) and os.path.isdir(live)):
            return False
        ours, theirs = set(os.listdir(twin)), set(os.listdir(live))
        if not any(os.path.exists(f"{twin}/{name}") for name in ours - theirs):
            return False
        for name in theirs - ours:
            with suppress(FileExistsError):
                link(f"{live}/{name}", f"{twin}/{name}")
        return True

    def before_making(self, live: str) -> None:
        """Links a path that the task is about to make, so that its relative path leads there at once."""
        folder, settings = os.path.dirname(live), self._settings
        is_near = folder in settings["output_folders"] or is_within(
            folder, [os.path.dirname(settings["project"])]
        )
        if (
            not is_near
            or is_within(live, [self._root, settings["runs"]])
            or not self._is_own(self._root + folder)
        ):
            return
        os.makedirs(folder, exist_ok=True)  # the task may have made it by its relative path
        while folder not in settings["folders"] and not self._scope.holds_outputs(folder):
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
            if os.path.isfile(twin) and self._is_own(twin):
                self._keep_edit(live)
                self._give_up(live)
            elif self._is_own(twin):
                self._give_up_folder(live)
            link(live, twin)

    def _give_up(self, live: str) -> None:
        if are_equal(self._root + live, live):
            os.unlink(self._root + live)
        else:
            self._claim(live)
            move(self._root + live, live)

    def _give_up_folder(self, folder: str) -> None:
        """Leaves the project's version of each frozen file, unless the task has changed its own."""
        for entry in list(os.scandir(self._root + folder)):
            live = f"{folder}/{entry.name}"
            if target_of(entry.path) or are_equal(entry.path, self._frozen(live)):
                os.unlink(entry.path)
            elif entry.is_dir(follow_symlinks=False) and os.path.isdir(live):
                self._give_up_folder(live)
            else:
                self._keep_edit(live)
                self._give_up(live)
        os.rmdir(self._root + folder)

    def before_rmdir(self, live: str, is_for_good: bool) -> None:
        """Removes the twin with the project's folder. Only `rm -r` may take the task's own files with it."""
        twin = self._root + live
        if is_within(self._settings["start"], [live]) or not self._is_own(twin) or os.listdir(live):
            return
        if is_for_good or all(target_of(f"{twin}/{name}") for name in os.listdir(twin)):
            shutil.rmtree(twin)

    def _frozen(self, live: str) -> str:
        return os.path.join(self._settings["frozen"], os.path.relpath(live, self._settings["project"]))

    def _keep_edit(self, live: str) -> None:
        """Copies a frozen file that has been edited, since the task has never seen the edit."""
        name, frozen = os.path.relpath(live, self._settings["project"]), self._frozen(live)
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
        if [os.stat(folder).st_dev for folder in outside] != [os.stat(self._settings["project"]).st_dev]:
            return False
        if keeps_source:
            shutil.copy2(source, to)
        else:
            move(source, to)
        return True
