"""Has every program of a task load the library in native/, and answers its questions from a thread of the supervisor.

Unlike seccomp or ptrace, this works on any kernel, and leaves debuggers and setuid programs alone.
"""

import os
import re
import selectors
import socket
import struct
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder

from jaxhpc._util.environment import PRELOAD
from jaxhpc.workdir.edits import CODE_SUFFIXES
from jaxhpc.workdir.guard import read_settings
from jaxhpc.workdir.lineage import FIRST_WORDS, MARKS
from jaxhpc.workdir.links import is_within, real_path
from jaxhpc.workdir.native_guard import NativeGuard, Stopped

# As in native/questions.c.
_OPEN, _RENAME, _REMOVE, _SYMLINK, _START, _CROSS_DISKS, _LOOK, _MKDIR, _LIST = range(9)
_GO_ON, _STOP, _YES = range(3)
_QUESTION = struct.Struct("4i")
_CURRENT_FOLDER = -100

_LONGEST_QUESTION, _SECONDS_FOR_THE_LAST_ANSWER = 2**16, 30


def find_library() -> str | None:
    found = PathFinder.find_spec("_jaxhpc_preload")
    return found.origin if found else None


class Preload:
    """Answers the library's questions for one rank of a task."""

    def __init__(self, settings_file: str, library: str) -> None:
        self._settings = read_settings(settings_file)
        self._guard, self._library = NativeGuard(self._settings), library
        self._has_ended = threading.Event()
        self._name = f"jaxhpc-{os.urandom(12).hex()}"

    @property
    def reason_to_stop(self) -> str | None:
        return self._guard.reason

    def reason_to_doubt(self) -> str | None:
        return self._guard.reason_to_doubt()

    @property
    def warnings(self) -> list[str]:
        return self._guard.twins.warnings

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
                self._has_ended.set()
                listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread
                thread.join(_SECONDS_FOR_THE_LAST_ANSWER)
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
        # AddressSanitizer would refuse to start after another library.
        for_sanitizer = ["verify_asan_link_order=0", os.environ.get("ASAN_OPTIONS")]
        return {
            PRELOAD: "\t".join([self._name, library, *self._settings_of_library()]),
            "LD_PRELOAD": ":".join(filter(None, [os.environ.get("LD_PRELOAD"), library])),
            "ASAN_OPTIONS": ":".join(filter(None, for_sanitizer)),
        }

    def _settings_of_library(self) -> list[str]:
        """Lists them in the order in which native/questions.c reads them."""
        settings = self._settings
        words = [] if settings["trusted_runs"] is None else [*MARKS, *(f"^{word}" for word in FIRST_WORDS)]
        temporary = settings["temporary"][0]
        holds_ours = any(is_within(path, [temporary]) for path in [*settings["guarded"], settings["root"]])
        return [
            str(settings["run_began"]),
            str(int(settings["waited"][0]) if settings["waited"] else 0),
            ",".join(words),
            "".join(f"{suffix}," for suffix in CODE_SUFFIXES) if settings["waited"] else "",
            "" if holds_ours else f"{temporary}/",
            settings["claims"] if settings["is_sweep"] else "",
            os.path.join(settings["root"], ""),
        ]

    def before_start(self, folder: str, words: Sequence[str], search_path: str) -> None:
        """Does for the task's own command what the library does for the programs that this starts."""
        with suppress(Stopped, OSError, struct.error):
            self._guard.on_start(folder, words[0], search_path, words[1:])

    def _serve(self, listener: socket.socket) -> None:
        """Answers one question at a time. A program that is paused before it has asked holds up no other."""
        with selectors.DefaultSelector() as waiting:
            waiting.register(listener, selectors.EVENT_READ, listener)
            while not self._has_ended.is_set():
                for key, _ in waiting.select():
                    try:
                        if key.data is listener:
                            line, _ = listener.accept()
                            waiting.register(line, selectors.EVENT_READ, line)
                        else:
                            waiting.unregister(key.data)
                            with key.data:
                                self._answer(key.data)
                    except OSError:  # the program has gone, or there are no descriptors for the moment
                        self._has_ended.wait(0.01)

    def _answer(self, line: socket.socket) -> None:
        process, user, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        question = line.recv(_LONGEST_QUESTION)
        if user != os.getuid() or not question:
            return
        answer = _GO_ON
        try:
            answer = _YES if self._ask_guard(process, question) else _GO_ON
        except (Stopped, OSError):
            pass  # the call itself will meet a fault in its path, and say so in its own words
        except Exception:  # every program of the task would wait for ever if this thread ended
            sys.excepthook(*sys.exc_info())
        line.send(bytes([_STOP if self._guard.reason else answer]), socket.MSG_NOSIGNAL)

    def _ask_guard(self, process: int, question: bytes) -> bool:
        """Says whether the answer is yes. Most questions need none."""
        action, flags, *descriptors = _QUESTION.unpack_from(question)
        texts = os.fsdecode(question[_QUESTION.size :]).split("\0")[:-1]

        def path(position: int) -> str:
            name = texts[position]
            return name if name[0] == "/" else os.path.join(_folder_of(process, descriptors[position]), name)

        if action == _OPEN:
            is_replaced = not flags & (os.O_WRONLY | os.O_RDWR) and self._guard.has_been_replaced(path(0))
            self._guard.on_open(path(0), flags)  # which then leads the path to the original
            return is_replaced
        if action == _RENAME:
            self._guard.on_rename(path(0), path(1), flags)
        elif action == _REMOVE:
            self._guard.on_remove(path(0), is_by_rm=bool(flags))
        elif action == _SYMLINK:
            self._guard.on_symlink(path(0))
        elif action == _START:
            self._guard.on_start(_folder_of(process, _CURRENT_FOLDER), texts[0], texts[1], texts[2:])
        elif action == _LOOK:
            self._guard.on_look(path(0))
        elif action == _MKDIR:
            self._guard.on_mkdir(path(0))
        elif action == _CROSS_DISKS:
            return self._guard.on_other_disk(path(0), path(1), bool(flags))
        elif action == _LIST:
            return self._guard.twins.lists_more(real_path(path(0)))
        return False


def _folder_of(process: int, descriptor: int) -> str:
    return os.readlink(f"/proc/{process}/" + ("cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}"))
