"""Finds the TensorBoard event files that one task has written, and none of another task's."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from jaxhpc._util.files import regular_files
from jaxhpc.errors import JaxhpcError
from jaxhpc.workdir import outputs
from jaxhpc.workdir.claims import CONTESTED, add_to_list, read_list
from jaxhpc.workdir.folders import TaskFolders
from jaxhpc.workdir.guard import EVENT_FILE
from jaxhpc.workdir.links import is_within


def of_task(folders: TaskFolders) -> list[Path]:
    """Lists its files, wherever they lie."""
    found = list(regular_files(folders.output))
    with suppress(JaxhpcError, OSError):  # the working folder may be taken down at this moment
        found += outputs.still_in_mirror(folders).values()
    with suppress(OSError):  # another user's run keeps this list to itself
        for path in read_list(folders.claims.list_of_event_files(str(folders.task))):
            claim = folders.claims.nearest(path)
            if not (claim and claim.kind == CONTESTED):  # then it is back in the task's folder
                found.append(Path(path))
    real = {Path(os.path.realpath(file)) for file in found if EVENT_FILE in file.name}
    return sorted(file for file in real if os.path.isfile(file))


class OpenFileWatch:
    """Notes the event files that a task holds open outside its run. Under --no-isolate, no guard sees them opened."""

    def __init__(self, folders: TaskFolders) -> None:
        self._run = os.path.realpath(folders.run)
        self._list = folders.claims.list_of_event_files(str(folders.task))
        self._noted: set[str] = set()

    def look_at(self, pid: int) -> None:
        with suppress(OSError):  # it may have ended
            for entry in list(os.scandir(f"/proc/{pid}/fd")):
                with suppress(OSError):
                    self._note(entry)

    def _note(self, entry: os.DirEntry[str]) -> None:
        path = os.readlink(entry.path)
        if EVENT_FILE not in os.path.basename(path) or path in self._noted or is_within(path, [self._run]):
            return
        if entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:  # it is open for writing
            add_to_list(self._list, path)
            self._noted.add(path)
