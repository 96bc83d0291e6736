"""Applies the guard's rules to what no audit hook sees: a shell, a compiled program, or a C library inside Python.

Every program of a task loads the library that is built from preload.c. That sends each question to a thread of the
supervisor, and waits. Unlike seccomp or ptrace, this works on any kernel, and leaves debuggers and setuid programs alone.
"""

import os
import re
import shutil
import socket
import struct
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from typing import Any, NoReturn

from jaxhpc._util.environment import PRELOAD
from jaxhpc.workdir.claims import OPENED, SEVERAL, Claim, add_to_list, read_list
from jaxhpc.workdir.guard import Guard, read_settings, real_path, state_of, target_of
from jaxhpc.workdir.lineage import FIRST_WORDS, MARKS, is_named_like_a_checkpoint

# As in preload.c.
_OPEN, _RENAME, _REMOVE, _START = range(4)
_QUESTION = struct.Struct("4i")
_CURRENT_FOLDER = -100

_LONGEST_QUESTION, _SECONDS_FOR_A_QUESTION = 2**16, 30
_LARGEST_COPY_IN_DOUBT = 2**23
_LOCK = re.compile(r"(?i)(^|[._-])(lock|lck)(\.\w+)?$")
_DATABASE, _BESIDE_A_DATABASE = re.compile(r"\.(db|sqlite3?)$"), re.compile(r"-(journal|wal|shm)$")
_START_OTHERS = ("uv", "uvx", "pixi", "micromamba")
"""These may be statically linked, but their arguments are those of another program."""
_CLEAN_CONTAINER = {"--cleanenv", "-e", "--containall", "-C", "--compat"}
_HDF5, _ELF, _NAMES_A_LOADER = b"\x89HDF", b"\x7fELF\x02\x01", 3


class _Stopped(Exception):
    pass


class NativeGuard(Guard):
    """The guard as it runs in the supervisor. Every path that it is given is absolute."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.reason: str | None = None
        """Why the task must stop, if it must."""
        self._in_doubt: dict[str, str] = {}
        """The state of each path that the task has opened in place, and may or may not write."""

    def on_open(self, path: str, flags: int) -> None:
        path = self._locate(path)
        may_only_read = flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)
        if _LOCK.search(os.path.basename(path)) or (may_only_read and self._is_of_a_database(path)):
            return
        if may_only_read and os.path.isfile(path):  # as Fortran and HDF5 open any file
            self._before_any_use(path)
        else:
            self._on_open(path, None, flags)

    def on_rename(self, source: str, to: str) -> None:
        if not _LOCK.search(os.path.basename(to)):
            self._on_rename(source, to)

    def on_start(self, folder: str, program: str, search_path: str, arguments: Sequence[str]) -> None:
        """Guards each path among the arguments of a program that will not load the library."""
        file = os.path.join(folder, program) if "/" in program else shutil.which(program, path=search_path)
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

    def _before_any_use(self, path: str) -> None:
        """Lets tasks use one file while none of them changes it. A linked one is copied, if that costs little."""
        real, target = real_path(path), target_of(path)
        exists = os.path.exists(real)
        if exists and not _starts_with(real, _HDF5):  # HDF5 also opens a file in this way to replace it
            self._on_open(path, None, os.O_RDONLY)
        if exists and not os.access(real, os.W_OK):
            return
        is_anothers = target and target != path[len(self._root) :]
        if is_anothers or (target and os.path.getsize(real) <= _LARGEST_COPY_IN_DOUBT):
            self._before_writing(path, os.O_RDWR)
        elif self._is_guarded(real):
            self._in_doubt.setdefault(real, state_of(real))
            if self._settings["is_sweep"]:
                self._before_reading(path)
                claim = self._claims.take(Claim(real, self._task, OPENED, state_of(real)))
                if claim.kind == OPENED and claim.task != self._task:
                    self._claims.replace(Claim(real, SEVERAL, OPENED, claim.detail))

    def at_end(self) -> None:
        """Looks at the paths that were in doubt. The task fails if one has changed while another task had it too."""
        for real, state in self._in_doubt.items():
            if state_of(real) == state:
                continue
            if not state:
                add_to_list(self._claims.list_of_new_files(self._task), real)
            if is_named_like_a_checkpoint(self._own_part(real)):
                self._lineage.add(real)
            claim = self._claims.on(real)
            if claim and claim.task != self._task:
                self._end_task(
                    f"It had {real} open together with another task, and one of them changed it, so its result may "
                    f"be wrong. {self._remedy(real)}"
                )

    def answer(self, process: int, question: bytes) -> None:
        action, flags, *descriptors = _QUESTION.unpack_from(question)
        texts = os.fsdecode(question[_QUESTION.size :]).split("\0")[:-1]

        def path(position: int) -> str:
            name = texts[position]
            return name if name[0] == "/" else os.path.join(_folder_of(process, descriptors[position]), name)

        if action == _OPEN:
            self.on_open(path(0), flags)
        elif action == _RENAME:
            self.on_rename(path(0), path(1))
        elif action == _REMOVE:
            self._on_remove(path(0))
        elif action == _START:
            self.on_start(_folder_of(process, _CURRENT_FOLDER), texts[0], texts[1], texts[2:])

    def _end_task(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise _Stopped


def _folder_of(process: int, descriptor: int) -> str:
    return os.readlink(f"/proc/{process}/" + ("cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}"))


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


def find_library() -> str | None:
    found = PathFinder.find_spec("_jaxhpc_preload")
    return found.origin if found else None


class Preload:
    """Answers the library's questions for one rank of a task."""

    def __init__(self, settings_file: str, library: str) -> None:
        self._settings = read_settings(settings_file)
        self._guard, self._library = NativeGuard(self._settings), library
        self._name = f"jaxhpc-{os.urandom(12).hex()}"

    @property
    def reason_to_stop(self) -> str | None:
        return self._guard.reason

    @contextmanager
    def serving(self) -> Iterator[Mapping[str, str]]:
        """Yields the variables that make a program load the library and ask."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, self._loadable() as library:
            listener.bind(f"\0{self._name}")  # it has no file, so a container reaches it too
            listener.listen(socket.SOMAXCONN)
            thread = threading.Thread(target=self._serve, args=[listener], daemon=True)
            thread.start()
            try:
                yield self.variables(library)
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join(_SECONDS_FOR_A_QUESTION)
        with suppress(_Stopped):
            self._guard.at_end()

    @contextmanager
    def _loadable(self) -> Iterator[str]:
        """Yields a path to the library that LD_PRELOAD can hold, which splits at spaces and colons."""
        if not re.search(r"[\s:]", self._library):
            yield self._library
            return
        os.symlink(self._library, link := f"/tmp/{self._name}.so")
        try:
            yield link
        finally:
            os.unlink(link)

    def variables(self, library: str) -> dict[str, str]:
        settings = self._settings
        words = [] if settings["trusted_runs"] is None else [*MARKS, *(f"^{word}" for word in FIRST_WORDS)]
        claims = settings["claims"] if settings["is_sweep"] else ""
        # AddressSanitizer would refuse to start after another library.
        for_sanitizer = ["verify_asan_link_order=0", os.environ.get("ASAN_OPTIONS")]
        return {
            PRELOAD: " ".join([self._name, library, str(settings["run_began"]), ",".join(words), claims]),
            "LD_PRELOAD": ":".join(filter(None, [os.environ.get("LD_PRELOAD"), library])),
            "ASAN_OPTIONS": ":".join(filter(None, for_sanitizer)),
        }

    def before_start(self, folder: str, words: Sequence[str], search_path: str) -> None:
        """Does for the task's own command what the library does for the programs that this starts."""
        with suppress(_Stopped, OSError, struct.error):
            self._guard.on_start(folder, words[0], search_path, words[1:])

    def _serve(self, listener: socket.socket) -> None:
        while True:
            try:
                line, _ = listener.accept()
            except OSError:  # it has been shut down
                return
            with line, suppress(OSError):
                self._answer(line)

    def _answer(self, line: socket.socket) -> None:
        process, user, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.getuid():
            return
        line.settimeout(_SECONDS_FOR_A_QUESTION)
        question = line.recv(_LONGEST_QUESTION)
        try:
            self._guard.answer(process, question)
        except (_Stopped, OSError):
            pass  # the call itself will meet a fault in its path, and say so in its own words
        except Exception:  # every program of the task would wait for ever if this thread ended
            sys.excepthook(*sys.exc_info())
        line.send(bytes([bool(self._guard.reason)]), socket.MSG_NOSIGNAL)
