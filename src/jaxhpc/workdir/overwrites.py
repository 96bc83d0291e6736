"""Keeps the tasks of a sweep from overwriting a file of the project where no audit hook sees it.

A shell or a C library writes straight through a link. So a task gets a copy of each file that it evidently writes in
that way, and of each small one that it may write. For the others it is found out afterwards, since following a link
sets the link's time of access.
"""

import os
import shutil
from contextlib import suppress
from typing import NamedTuple

from jaxhpc._util.files import names_in
from jaxhpc.workdir.claims import IN_PLACE, Claim
from jaxhpc.workdir.folders import TaskFolders
from jaxhpc.workdir.guard import link_in_place_of, signature, target_of

_NEVER = 0
_LARGEST_APPENDED, _MOST_WATCHED = 2**24, 500
_LARGEST_STAND_IN, _MOST_BYTES_OF_STAND_INS, _MOST_STAND_INS = 2**23, 2**25, 200


class StandIns:
    """The copies that a task has in place of links."""

    def __init__(self) -> None:
        self.signatures: dict[str, tuple[int, int]] = {}
        self._room = _MOST_BYTES_OF_STAND_INS

    def add(self, path: str, source: str, root: str, is_certain: bool) -> bool:
        """Copies a file into the mirror, if it is certain to be written or there is room. Says whether it did."""
        try:
            size = os.path.getsize(source)
        except OSError:
            return False
        is_small = size <= min(_LARGEST_STAND_IN, self._room) and len(self.signatures) < _MOST_STAND_INS
        if not ((is_small or is_certain) and os.access(source, os.R_OK | os.W_OK)):
            return False
        self.signatures[path] = signature(shutil.copy2(source, root + path))
        self._room -= size if is_small else 0
        return True

    def link_those_edited(self, folders: TaskFolders) -> None:
        """Lets the task see a file that the user has changed, such as one that steers the work."""
        for path, as_copied in self.signatures.items():
            with suppress(OSError):
                is_untouched = signature(folders.root + path) == as_copied
                if is_untouched and signature(path) != as_copied and not folders.claims.on(path):
                    link_in_place_of(folders.root + path, path)


class _AsLinked(NamedTuple):
    """A file of the project, as it was when the task got a link to it."""

    status: os.stat_result
    ending: bytes | None
    """Its last bytes, which tell an append from an overwrite."""
    is_at_risk: bool
    """The work may overwrite it."""


class LinkedFiles:
    """The files of the project to which a task of a sweep has a link."""

    def __init__(self) -> None:
        self._files: dict[str, _AsLinked] = {}

    def add(self, entry: os.DirEntry[str], link: str, is_at_risk: bool) -> None:
        has_room = len(self._files) < _MOST_WATCHED
        with suppress(OSError):
            if (has_room or is_at_risk) and entry.is_file():
                status = entry.stat()
                ending = _ending(entry.path, status.st_size) if has_room else None
                self._files[entry.path] = _AsLinked(status, ending, is_at_risk)
                # The clock is too coarse to show a use right after the link was made.
                os.utime(link, ns=(_NEVER, os.lstat(link).st_mtime_ns), follow_symlinks=False)

    def claim_overwritten(self, folders: TaskFolders) -> dict[str, bool]:
        """Claims the files that were overwritten while the task used them, so that other tasks get their own.

        For each, it says whether the task's data may have been mixed with another task's.
        """
        found = {}
        for path, linked in self._files.items():
            with suppress(OSError):
                link = folders.root + path
                if not (_was_followed(link) and target_of(link) == path):
                    continue
                now = os.stat(path)
                if now.st_mtime_ns == linked.status.st_mtime_ns or _has_grown(path, linked):
                    continue
                claim = folders.claims.take(Claim(path, str(folders.task), IN_PLACE))
                if claim.kind == IN_PLACE:  # or else the guard has seen who writes it
                    # An editor or rsync would have made a new inode.
                    is_by_a_task = linked.is_at_risk and now.st_ino == linked.status.st_ino
                    found[path] = is_by_a_task and (
                        _take_from_others(path, folders) or claim.task != str(folders.task)
                    )
        return found


def claim_for_overwriter(entry: os.DirEntry[str], folders: TaskFolders, submitted_at: float) -> bool:
    """Claims a file for a running task that has used its link to it, if the file is newer. Says whether it did."""
    with suppress(OSError):
        status = entry.stat()
        if status.st_mtime <= submitted_at or folders.claims.on(entry.path):
            return False
        for task, link in _links_of_others(entry.path, folders).items():
            if _was_followed(link) and os.lstat(link).st_mtime_ns <= status.st_mtime_ns:
                folders.claims.take(Claim(entry.path, task, IN_PLACE))
                return True
    return False


def _links_of_others(path: str, folders: TaskFolders) -> dict[str, str]:
    """Finds the link that each other running task of the run has at a path."""
    tasks = (name for name in names_in(folders.work.parent) if name.isdecimal() and int(name) != folders.task)
    links = {task: TaskFolders(folders.run, int(task)).root + path for task in tasks}
    return {task: link for task, link in links.items() if os.path.islink(link)}


def _take_from_others(path: str, folders: TaskFolders) -> bool:
    """Removes the other running tasks' links to a file, if they have not used them. Says whether any task has."""
    is_used = False
    for link in _links_of_others(path, folders).values():
        if _was_followed(link):
            is_used = True
        elif target_of(link) == path:
            with suppress(OSError):
                os.unlink(link)
    return is_used


def _was_followed(link: str) -> bool:
    try:
        return os.lstat(link).st_atime_ns != _NEVER
    except OSError:  # its task has just ended
        return False


def _ending(path: str, size: int) -> bytes:
    """Reads the bytes before a position. Those of a large file are left alone, since it may be on tape."""
    if size > _LARGEST_APPENDED:
        return b""
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), min(size, 256), max(0, size - 256))


def _has_grown(path: str, linked: _AsLinked) -> bool:
    size = linked.status.st_size
    return size < os.path.getsize(path) <= _LARGEST_APPENDED and _ending(path, size) == linked.ending
