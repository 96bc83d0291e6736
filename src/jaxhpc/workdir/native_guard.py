"""Applies the guard's rules to what no audit hook sees: a shell, a compiled program, or a C library inside Python."""

import os
import re
import shutil
import struct
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from jaxhpc._util.locks import in_turn
from jaxhpc.model.project import CHECKPOINT, DATA_FOLDER
from jaxhpc.workdir.claims import APPENDED, OPENED, PUBLISHED, SEVERAL, WRITTEN, Claim, add_to_list, read_list
from jaxhpc.workdir.edits import Edits
from jaxhpc.workdir.guard import Guard
from jaxhpc.workdir.lineage import is_named_like_a_checkpoint
from jaxhpc.workdir.links import is_within, real_path, state_of, target_of
from jaxhpc.workdir.scope import is_a_download
from jaxhpc.workdir.twins import Twins

_LARGEST_COPY_IN_DOUBT = 2**23
_MOST_CLAIMS_ELSEWHERE, _MOST_IN_ONE_FOLDER = 200, 20
"""Each is a file in the run folder, and a task may be unpacking a data set."""
_NO_REPLACE = 1
_DATABASE, _BESIDE_A_DATABASE = re.compile(r"\.(db|sqlite3?)$"), re.compile(r"-(journal|wal|shm)$")
_START_OTHERS = ("uv", "uvx", "pixi", "micromamba")
"""These may be statically linked, but their arguments are those of another program."""
_CLEAN_CONTAINER = {"--cleanenv", "-e", "--containall", "-C", "--compat"}
_HDF5, _ELF, _NAMES_A_LOADER = b"\x89HDF", b"\x7fELF\x02\x01", 3


class Stopped(Exception):
    pass


class NativeGuard(Guard):
    """The guard as it runs in the supervisor. Every path that it is given is absolute."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.reason: str | None = None
        """Why the task must stop, if it must."""
        self.twins, self._edits = Twins(settings, self._before_publishing), Edits(settings)
        self._in_doubt: dict[str, str] = {}
        """The state of each path that the task has opened in place, and may or may not write."""
        self._claims_elsewhere = Counter[str]()
        """By folder."""
        self._folders_with_links: set[str] = set()
        self._found: dict[str, str] = {}
        """The other tasks' files that this one knows to be there, each with its writer."""

    def on_open(self, path: str, flags: int) -> None:
        path = self._locate(path)
        if flags & os.O_CREAT and not os.path.lexists(path):
            self.twins.before_making(path)
        may_only_read = flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)
        if may_only_read and self._is_of_a_database(path):
            return
        if may_only_read and os.path.isfile(path):  # as Fortran and HDF5 open any file
            self._before_any_use(path)
            return
        self._on_open(path, None, flags)
        if not flags & (os.O_WRONLY | os.O_RDWR):
            real = real_path(path)
            self._before_reading_code(real)
            self._before_reading_elsewhere(real)
        elif self._settings["is_sweep"] and not flags & os.O_APPEND and not self._cannot_write(path, flags):
            self._claim_elsewhere(real_path(path))

    def has_been_replaced(self, path: str) -> bool:
        """Says whether another task has put its own in the place of a file of the project, even for a moment."""
        real = real_path(path)
        return os.path.exists(self._claims.original(real)) and bool(self._claims.on(real))

    def on_look(self, path: str) -> None:
        """Notes that the task has found another's file, without opening it."""
        real = real_path(path)
        claim = self._claims.on(real) if self._scope.is_guarded(real) else None
        if claim and claim.task != self._task and not os.path.exists(self._claims.original(real)):
            is_file = os.path.isfile(real)  # a published folder may be one that all tasks add to
            if claim.kind == WRITTEN or (claim.kind == PUBLISHED and is_file):
                self._found[real] = claim.task
        if real.endswith(".py") and os.path.isdir(f"{os.path.dirname(real)}/__pycache__"):
            self._before_reading_code(real)  # an import reads only the bytecode, if that is up to date

    def on_mkdir(self, path: str) -> None:
        self.twins.before_making(self._locate(path))

    def on_rename(self, source: str, to: str, flags: int) -> None:
        if not (flags & _NO_REPLACE and os.path.lexists(to)):  # mv tries that first, also on a folder
            self._make_way(self._locate(to))
            self._on_rename(source, to)
            if self._settings["is_sweep"] and not os.path.isdir(to) and not is_a_download(source):
                self._claim_elsewhere(self._locate(to))
            self.twins.before_removing(self._locate(source))

    def on_remove(self, path: str, is_by_rm: bool) -> None:
        self._on_remove(path)
        path = self._locate(path)
        if os.path.isdir(path) and not os.path.islink(path):
            self.twins.before_rmdir(path, is_for_good=is_by_rm)
        else:
            self.twins.before_removing(path)

    def _before_publishing(self, real: str) -> None:
        if self._scope.is_guarded(real):
            self._claim(real, WRITTEN)

    def on_other_disk(self, source: str, to: str, keeps_source: bool) -> bool:
        return self.twins.cross_disks(self._locate(source), self._locate(to), keeps_source)

    def on_symlink(self, path: str) -> None:
        """Notes a new link. One into the mirror, as `ln -s "$PWD/a" b` makes, would lead nowhere after the task."""
        self._folders_with_links.add(os.path.dirname(self._locate(path)))  # ln renames the link at once
        self._make_way(self._locate(path))

    def _make_way(self, path: str) -> None:
        if target_of(path) and not os.path.exists(path):  # our link has outlived its file, and is in the way
            os.unlink(path)
        self.twins.before_making(path)

    def on_start(self, folder: str, program: str, search_path: str, arguments: Sequence[str]) -> None:
        """Checks a program for an edit. If it will not load the library, guards each path among its arguments."""
        file = os.path.join(folder, program) if "/" in program else shutil.which(program, path=search_path)
        if file and self._edits.is_edited(real_path(file)):
            self._stop_for_edit(real_path(file))
        if not (file and _lacks_the_library(file, arguments)):
            return
        for word in (word for word in arguments if "=" in word or not word.startswith("-")):
            with suppress(OSError):
                path = self._locate(os.path.join(folder, word.rpartition("=")[2]))
                if os.path.isdir(path):
                    self._before_reading(path)
                else:
                    self._before_any_use(path)

    def _is_of_a_database(self, path: str) -> bool:
        database = _BESIDE_A_DATABASE.sub("", real_path(path))
        return bool(_DATABASE.search(database)) or database in read_list(self._settings["databases"])

    def _before_reading_code(self, real: str) -> None:
        if self._edits.is_edited_code(real):
            self._stop_for_edit(real)

    def _before_reading_elsewhere(self, real: str) -> None:
        """Stops the task before it reads an array or a pickle that another task has saved outside the project."""
        *folders, name = self._scope.own_part(real).split("/")
        is_a_result = CHECKPOINT.search(name) and not any(map(DATA_FOLDER.fullmatch, folders))
        if self._scope.is_guarded(real) or not (is_a_result and self._scope.may_be_an_output(real)):
            return
        claim = self._claims.on(real)
        if claim and claim.task != self._task:
            self._stop(real, claim)

    def _stop_for_edit(self, real: str) -> NoReturn:
        self._end_task(
            f"It was stopped before it could use {real}, which is not frozen, and has changed since the task was "
            "submitted. That could change its result. Undo the change before a retry, or retry at once to take it."
        )

    def _claim_elsewhere(self, real: str) -> None:
        """Stops the task before it overwrites another's file in any folder outside the project, whatever its name."""
        if self._scope.is_guarded(real) or not self._scope.may_be_an_output(real):
            return
        folder, counts = os.path.dirname(real), self._claims_elsewhere
        claim = self._claims.on(real) if os.path.isfile(real) else None
        has_room = counts[folder] < _MOST_IN_ONE_FOLDER and counts.total() < _MOST_CLAIMS_ELSEWHERE
        if not claim and (has_room or self._edits.could_pass_for_an_edit(real)):
            counts[folder] += 1
            earlier = self._claims.on(real)  # of a file that is gone, or is on another node's disk
            if earlier and earlier.task != self._task and not os.path.isfile(real):
                self._claims.release(real)
            claim = self._claims.take(Claim(real, self._task, WRITTEN))
        if claim and claim.task != self._task:
            self._stop(real, claim)

    def _before_any_use(self, path: str) -> None:
        """Lets tasks use one file while none of them changes it. A linked one is copied, if that costs little."""
        real, target, is_sweep = real_path(path), target_of(path), self._settings["is_sweep"]
        exists = os.path.exists(real)
        if exists and not _starts_with(real, _HDF5):  # HDF5 also opens a file in this way to replace it
            self._on_open(path, None, os.O_RDONLY)
        if exists and not os.access(real, os.W_OK):
            return
        is_anothers = target and target != path[len(self._root) :]
        if is_anothers or (target and is_sweep and os.path.getsize(real) <= _LARGEST_COPY_IN_DOUBT):
            self._before_writing(path, os.O_RDWR)
        elif self._scope.is_guarded(real):
            self._in_doubt.setdefault(real, state_of(real))
            if is_sweep:
                self._before_reading(path)
                claim = self._claims.take(Claim(real, self._task, OPENED, state_of(real)))
                if claim.kind == OPENED and claim.task != self._task:
                    self._claims.replace(Claim(real, SEVERAL, OPENED, claim.detail))

    def _copy_for_the_task(self, path: str, target: str, flags: int) -> None:
        with in_turn(Path(self._settings["scratch"], "copying")):  # all ranks may open one file together
            if target_of(path):
                super()._copy_for_the_task(path, target, flags)

    def at_end(self) -> None:
        """Corrects links into the mirror, and fails the task if a path has changed that another task had open too."""
        for folder in self._folders_with_links:
            with suppress(OSError):
                for entry in list(os.scandir(folder)):
                    if entry.is_symlink() and is_within(os.readlink(entry.path), [self._root]):
                        self._make_lasting(entry.path)
        for real, state in self._in_doubt.items():
            with suppress(Stopped, OSError):
                self._settle(real, state)

    def reason_to_doubt(self) -> str | None:
        """Says why a task that has completed may have skipped its work, since it took another's file for its own.

        One that adds a file to the same folder was only choosing a free name, or sorting out its own.
        """
        made = read_list(self._claims.list_of_new_files(self._task)) if self._found else []
        for real, writer in self._found.items():
            claim = self._claims.on(real)
            has_added = any(is_within(path, [os.path.dirname(real)]) for path in made)
            if not has_added and claim and claim.kind != APPENDED:
                return (
                    f"It found {real}, which task {writer} of this run wrote, and wrote nothing beside it. So it may "
                    f"have skipped its own work. {self._remedy(real)}"
                )
        return None

    def _make_lasting(self, name: str) -> None:
        """Leads a link to where its target will lie when the mirror is gone."""
        target, start = real_path(name), self._root + self._settings["start"]
        if is_within(target, [self._root]) and is_within(name, [self._root]):
            target = os.path.relpath(target, os.path.dirname(name))
        elif is_within(target, [start]):
            target = os.path.join(self._output, os.path.relpath(target, start))
        os.unlink(name)
        os.symlink(target.removeprefix(self._root), name)

    def _settle(self, real: str, state: str) -> None:
        claim = self._claims.on(real)
        if state_of(real) == state:
            if claim and (claim.kind, claim.task) == (OPENED, self._task):
                self._claims.release(real)
            return
        if not state:
            add_to_list(self._claims.list_of_new_files(self._task), real)
        if is_named_like_a_checkpoint(self._scope.own_part(real)):
            self._lineage.add(real)
        if claim and claim.task != self._task:
            self._end_task(
                f"It opened {real} for update, as another task did, and the file has changed. So its result may be "
                f"wrong. {self._remedy(real)}"
            )

    def _end_task(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise Stopped


def _starts_with(file: str, start: bytes) -> bool:
    if not os.path.isfile(file):  # reading a pipe would wait
        return False
    with open(file, "rb", buffering=0) as opened:
        return opened.read(len(start)) == start


def _lacks_the_library(program: str, arguments: Sequence[str]) -> bool:
    name = os.path.basename(program)
    if name in ("apptainer", "singularity"):
        return not _CLEAN_CONTAINER.isdisjoint(arguments)
    return name in ("docker", "podman") or (name not in _START_OTHERS and _is_static(program))


def _is_static(program: str) -> bool:
    """Says whether a file is a 64-bit program whose header names no loader."""
    if not _starts_with(program, _ELF):
        return False
    with open(program, "rb") as file:
        table, size, count = struct.unpack("<32xQ14xHH", file.read(58))
        file.seek(table)
        return all(file.read(size)[:4] != struct.pack("<I", _NAMES_A_LOADER) for _ in range(count))
