"""Watches what a task's Python does with the links in its working folder, through an audit hook.

A link is transparent to a read, but not to a write, a move or a deletion. Before each of these, the guard gives the
task a copy of its own. Where it cannot, and another task has written the same path, it stops the task. It also stops
a task before it reads the checkpoint of another experiment.

sitecustomize loads this file in every Python of a task, and native_guard.py extends it to other programs. Like claims.py,
it uses only the standard library.
"""

from __future__ import annotations

import marshal
import os
import sys
from _thread import get_ident

from .claims import APPENDED, CONTESTED, OPENED, SEVERAL, WRITTEN, Claim, Claims, add_to_list, read_list
from .lineage import Lineage, is_named_like_a_checkpoint
from .links import SHOWN_MARK, is_within, link, real_path, target_of
from .patches import PatchLibraries, redirect_absolute_paths
from .scope import Scope, is_a_download, is_a_lock

TYPE_CHECKING = False
if TYPE_CHECKING:  # importing these would slow the start of every Python
    from collections.abc import Callable, Sequence
    from typing import Any, NoReturn

EVENT_FILE = "tfevents"
"""TensorBoard reads the files that have this in their names."""
_TABLES = (".csv", ".tsv", ".jsonl")
"""The first task may write the header of one, to which all add rows."""
_WRITING = os.O_WRONLY | os.O_RDWR


class Guard:
    """`settings` are those that settings.py writes."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._root, self._task, self._output = settings["root"], settings["task"], settings["output"]
        self._claims, self._scope = Claims(settings["claims"]), Scope(settings)
        self._lineage = Lineage(*settings["lineage"])
        self._busy: set[int] = set()
        self._leaves_reads_to_library = False
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": self._on_rename,
            "os.remove": self._on_remove,
            "os.truncate": lambda path, _: self._on_open(path, None, os.O_RDWR),
            "sqlite3.connect": self._on_database,
            "os.mkdir": lambda path, *_: self._stop_showing(path),
            "shutil.copyfile": lambda _, to: self._stop_showing(to),
            "shutil.move": self._on_move,
            "shutil.rmtree": self._on_rmtree,
        }
        if not os.environ.get("JAXHPC_PRELOAD"):  # as on macOS. Elsewhere native/links.c hides the links.
            from .walks import Walks

            self._handlers.update(Walks(settings, self._end_task).handlers())

    def install(self) -> None:
        handlers, busy = self._handlers, self._busy
        self._leaves_reads_to_library = self._settings["is_sweep"] and _has_the_library()

        def hook(event: str, arguments: Sequence[Any]) -> None:
            if event not in handlers or get_ident() in busy:
                return
            busy.add(get_ident())  # a handler's own calls are audited too
            try:
                handlers[event](*arguments)
            except (OSError, TypeError, ValueError):
                pass  # the call itself will meet the same fault, and say so in its own words
            finally:
                busy.discard(get_ident())

        sys.addaudithook(hook)

    def _locate(self, path: Any) -> str:
        """Returns an absolute path with no link in it, but for its last name."""
        folder, name = os.path.split(os.fsdecode(path).rstrip("/"))
        return os.path.normpath(os.path.join(real_path(folder or "."), name))

    def _on_open(self, path: Any, _: object, flags: int) -> None:
        if isinstance(path, int):
            return
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC)
        if is_read and is_named_like_a_checkpoint(os.fsdecode(path)) and self._may_be_guarded(path):
            self._before_resuming(real_path(os.fsdecode(path)))
        if flags & _WRITING:
            self._stop_showing(path)
            self._before_writing(self._locate(path), flags)
        elif self._settings["is_sweep"] and self._may_be_guarded(path) and self._may_be_another_tasks(path):
            self._before_reading(self._locate(path))

    def _may_be_another_tasks(self, path: Any) -> bool:
        """Says whether a file needs a look at the claims. Data does not, since it is older than the run."""
        if self._leaves_reads_to_library:
            return False
        return self._claims.exist() and os.stat(path).st_ctime >= self._settings["run_began"]

    def _may_be_guarded(self, path: Any) -> bool:
        """Says whether a path may need guarding. It is quick, since every import opens a file."""
        text = os.fsdecode(path)
        if "/site-packages/" in text or text.endswith((".py", ".pyc")):
            return False
        return not text.startswith("/") or text.startswith(self._root) or self._scope.is_guarded(text)

    def _on_database(self, path: Any) -> None:
        """Lets tasks share a database.

        SQLite's own locks keep writers apart, but only if they share the file. So it gets no copy.
        """
        real = real_path(os.fsdecode(path))
        if self._scope.is_guarded(real) and real not in read_list(self._settings["databases"]):
            add_to_list(self._settings["databases"], real)
        if self._settings["is_sweep"] and self._claims.exist():
            self._before_reading(self._locate(path))

    def _before_reading(self, path: str) -> None:
        real = real_path(path)
        claim = self._claims.nearest(real) if self._scope.is_guarded(real) else None
        if not claim or claim.task == self._task or claim.kind == CONTESTED or not os.path.exists(real):
            return
        if claim.is_only_opened():
            return
        original = self._claims.original(real)
        if target_of(path) and os.path.exists(original):
            os.unlink(path)
            link(original, path)
        else:
            self._stop(real, claim)

    def _before_resuming(self, real: str) -> None:
        trusted_runs = self._settings["trusted_runs"]  # None stands for all
        is_checkpoint = self._scope.is_guarded(real) and is_named_like_a_checkpoint(
            self._scope.own_part(real)
        )
        if trusted_runs is None or not (is_checkpoint and os.path.isfile(real)):
            return
        run = self._lineage.other_author(real, trusted_runs)
        if run:
            self._end_task(
                f"It was stopped before it could read {real}, which looks like a checkpoint. The run {run} wrote "
                "that with other arguments or code. To start from step 0, move the checkpoint away, or give each "
                "experiment a path of its own, such as {output}. To go on from it, retry with --resume, or add: "
                f"--share {self._as_typed(real)}"
            )

    def _before_writing(self, path: str, flags: int) -> None:
        if self._cannot_write(path, flags):
            return
        appends = bool(flags & os.O_APPEND) and not flags & os.O_RDWR
        target, live = target_of(path), path[len(self._root) :]
        if target and not is_within(real_path(target), self._settings["shared"]):
            is_projects = target == live
            if not is_projects or (self._settings["is_sweep"] and not (appends or is_a_lock(path))):
                self._copy_for_the_task(path, target, flags)
                return
        elif appends and self._is_new_in_a_project_folder(path):
            link(live, path)  # as by hand, the tasks' lines meet in one file
        real = real_path(path)
        is_new_event_file = EVENT_FILE in os.path.basename(real) and not os.path.exists(real)
        if is_new_event_file and not is_within(real, [real_path(os.path.dirname(self._claims.folder))]):
            add_to_list(self._claims.list_of_event_files(self._task), real)
        if self._scope.is_guarded(real):
            self._claim(real, APPENDED if appends else WRITTEN)
            if not appends and is_named_like_a_checkpoint(self._scope.own_part(real)):
                self._lineage.add(real)

    def _cannot_write(self, path: str, flags: int) -> bool:
        """Says whether the call will fail, as many do that only try a path. Then it must claim nothing."""
        if flags & os.O_EXCL and os.path.isfile(path) and self._settings["is_sweep"]:
            self._before_reading(path)  # the program will take the file for its own
        if flags & os.O_EXCL:
            return os.path.lexists(path)
        return os.path.isdir(path) or not (flags & os.O_CREAT or os.path.exists(path))

    def _is_new_in_a_project_folder(self, path: str) -> bool:
        """Says whether a path is new to the task, and either new to the project or a file that tasks append to."""
        live = path[len(self._root) :]
        is_ours = is_within(path, [self._root]) and os.path.dirname(live) in self._settings["output_folders"]
        if not is_ours or os.path.lexists(path):
            return False
        is_new = not os.path.lexists(live)  # first, since a claim is made before its file
        claim = self._claims.on(live)
        return is_new or bool(claim and claim.kind == APPENDED)

    def _copy_for_the_task(self, path: str, target: str, flags: int) -> None:
        """Puts a file of the task's own in the place of a link, before that is opened with these flags."""
        if os.path.isfile(target) and not flags & os.O_TRUNC:
            self._put_copy_for_link(path, target)
        elif os.path.isfile(target) or not os.path.exists(target):
            os.unlink(path)
            if not flags & os.O_CREAT:
                os.close(os.open(path, os.O_CREAT, os.stat(target).st_mode & 0o777))

    def _put_copy_for_link(self, path: str, target: str) -> None:
        import shutil

        self._before_reading(path)
        draft = f"{path}.{os.getpid()}.copy"
        try:
            if os.path.isdir(path):
                shutil.copytree(path, draft, symlinks=True)
                os.unlink(path)
            else:
                shutil.copy2(path, draft)
            os.replace(draft, path)
        except PermissionError:
            raise
        except OSError as error:  # the call would reach the project's
            shutil.rmtree(draft, ignore_errors=True)
            if os.path.isfile(draft):
                os.unlink(draft)
            self._end_task(
                f"It needs a copy of {target}, which could not be made: {error}. {self._remedy(target)}"
            )

    def _claim(self, real: str, kind: str) -> None:
        exists = os.path.lexists(real)
        if self._settings["is_sweep"]:
            claim = self._claims.nearest(real) if exists else None
            if not claim or claim.task == self._task:
                claim = self._claims.take(Claim(real, self._task, kind))
            has_header = claim.kind == WRITTEN and claim.path == real and real.endswith(_TABLES)
            if kind == APPENDED and (claim.kind == APPENDED or has_header):
                if claim.task not in (self._task, SEVERAL):
                    self._claims.replace(Claim(real, SEVERAL, APPENDED))
                return
            if claim.task != self._task:
                self._stop(real, claim)
            if claim.kind == OPENED:
                self._claims.replace(Claim(real, self._task, kind))
        if not exists:
            add_to_list(self._claims.list_of_new_files(self._task), real)

    def _on_rename(self, source: Any, to: Any, source_folder: int = -1, to_folder: int = -1) -> None:
        will_fail = not os.path.lexists(source) or (os.path.isdir(to) and not os.path.isdir(source))
        if source_folder == to_folder == -1 and not will_fail:
            self._stop_showing(to)
            self._on_remove(source)
            self._before_moving(self._locate(source))
            real = self._locate(to)
            is_for_own_copy = real_path(real) == self._root + real  # native/twins.c sees to that
            if self._scope.is_guarded(real) and not (is_for_own_copy or is_a_download(os.fsdecode(source))):
                self._claim(real, WRITTEN)
                if os.path.isdir(source) or is_named_like_a_checkpoint(self._scope.own_part(real)):
                    self._lineage.add(real)

    def _before_moving(self, path: str) -> None:
        """Puts copies in the place of links. A moved link would pass for a backup, and keep nothing."""
        target = target_of(path)
        if target and os.path.exists(target):
            self._put_copy_for_link(path, target)
        elif path.startswith(self._root) and self._scope.holds_outputs(path[len(self._root) :]):
            for name in os.listdir(path):
                self._before_moving(os.path.join(path, name))

    def _on_remove(self, path: Any, folder: int = -1) -> None:
        if folder != -1 or not self._settings["is_sweep"]:
            return
        real = self._locate(path)
        claim = self._claims.nearest(real) if self._scope.is_guarded(real) else None
        if claim and claim.task != self._task and os.path.lexists(path):
            self._stop(real, claim)

    def _on_rmtree(self, path: Any, *_: object) -> None:
        """Replaces a link that is to be deleted by an empty folder.

        The task gets the empty start that it wants, and the project keeps its files.
        """
        folder = self._locate(path)
        if target_of(folder) and os.path.isdir(folder):
            os.unlink(folder)
            os.mkdir(folder)
        elif is_within(folder, [self._root]):
            self._remove_links_in(folder)
        else:
            self._before_clearing(folder)

    def _before_clearing(self, folder: str) -> None:
        """Checks a folder outside the mirror that is to be deleted, and deletes the task's own files in its twin."""
        if self._settings["is_sweep"] and self._scope.is_guarded(folder) and self._claims.exist():
            for parent, folders, files in os.walk(folder):
                for name in [".", *folders, *files]:
                    self._on_remove(os.path.join(parent, name))
        twin = self._root + folder
        if self._scope.holds_outputs(folder) and real_path(twin) == twin and real_path(folder) == folder:
            import shutil

            self._remove_links_in(twin)
            shutil.rmtree(twin)

    def _remove_links_in(self, folder: str) -> None:
        for entry in list(os.scandir(folder)):
            if target_of(entry.path):
                os.unlink(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                self._remove_links_in(entry.path)

    def _on_move(self, source: Any, to: Any) -> None:
        self._stop_showing(to)
        self._stop_showing(os.path.join(os.fsdecode(to), os.path.basename(os.fsdecode(source))))

    def _stop_showing(self, path: Any) -> None:
        """Makes way for the task to write into JAXHPC_OUTPUT a name that it has also written by a relative path."""
        inside = os.path.abspath(os.fsdecode(path))
        if os.path.dirname(inside) == self._output and target_of(inside, SHOWN_MARK):
            os.unlink(inside)

    def _stop(self, path: str, claim: Claim) -> NoReturn:
        writer = "other tasks" if claim.task == SEVERAL else f"task {claim.task}"
        verb = "may write" if claim.is_only_opened() else "wrote"
        self._end_task(
            f"It was stopped before it could use {path}, which {writer} of this run {verb}. "
            f"{self._remedy(claim.path)}"
        )

    def _remedy(self, path: str) -> str:
        start = self._settings["start"]
        own_path = "such as a new folder or {output}"
        if os.path.dirname(path) == start and not os.path.lexists(self._root + path):
            own_path = f"such as a relative path with no `cd {start}` before it"
        return (
            f"Give each task a path of its own, {own_path}. If the tasks are meant to use it together, add: "
            f"--share {self._as_typed(path)}"
        )

    def _as_typed(self, path: str) -> str:
        relative = os.path.relpath(path, self._settings["start"])
        return path if relative.startswith("../../") else relative

    def _end_task(self, reason: str) -> NoReturn:
        """Exits at once. A script may well catch an exception, and go on as if it had the file."""
        try:
            add_to_list(self._settings["stopped"], reason)
        finally:
            os._exit(1)


def _has_the_library() -> bool:
    """Says whether this process has loaded native/. One in a container may have been unable to."""
    if not (os.environ.get("JAXHPC_PRELOAD") and os.path.exists("/proc/self/maps")):
        return False
    with open("/proc/self/maps", "rb") as maps:
        return b"_jaxhpc_preload" in maps.read()


def read_settings(file: str) -> dict[str, Any]:
    with open(file, "rb") as opened:
        settings: dict[str, Any] = marshal.loads(opened.read())
    return settings


def install(settings_file: str) -> None:
    settings = read_settings(settings_file)
    if settings["redirected"]:
        redirect_absolute_paths(settings["root"], settings["redirected"])
    sys.meta_path.insert(0, PatchLibraries())
    Guard(settings).install()
