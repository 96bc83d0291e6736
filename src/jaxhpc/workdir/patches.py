"""Changes how a task's Python opens files, where an audit hook is not enough. guard.py loads it, under the same rules."""

from __future__ import annotations

import os
import sys

from .links import real_path, target_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any


class _OpenFrozen:
    """Takes the place of `open`, so that an absolute path to a frozen file leads to the task's copy.

    It is not a function, since one that a class keeps as an attribute would be called with `self`.
    """

    def __init__(self, root: str, frozen: Iterable[str]) -> None:
        self._root, self._frozen, self.__wrapped__ = root, set(frozen), open
        self._names = {os.path.basename(path) for path in self._frozen}
        self.__name__ = self.__qualname__ = "open"
        self.__module__ = "io"

    def __reduce__(self) -> str:
        return "open"

    def copy_of(self, file: Any) -> str | None:
        if isinstance(file, (str, os.PathLike)) and os.path.basename(file) in self._names:
            real = real_path(os.fsdecode(file))
            return self._root + real if real in self._frozen else None
        return None

    def __call__(self, file: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return self.__wrapped__(self.copy_of(file) or file, *arguments, **options)
        except OSError as error:
            error.__traceback__ = None  # this frame would only puzzle the reader
            raise


def redirect_absolute_paths(root: str, frozen: Sequence[str]) -> None:
    """Leads imports, `open` and the main script from the project's frozen files to the task's copies."""
    opener, folders = _OpenFrozen(root, frozen), {os.path.dirname(path) for path in frozen}
    script, words = sys.argv[0], list(getattr(sys, "orig_argv", ()))
    live = os.path.realpath(script)
    if live in frozen and script in words and os.path.exists(root + live):  # as after `cd ~/project`
        words[words.index(script)] = root + live
        os.execv(sys.executable, [sys.executable, *words[1:]])
    for module in ("builtins", "io", "_io"):
        __import__(module).open = opener  # type: ignore[attr-defined]
    find_in_folder = sys.path_hooks[-1]

    def find_in_copy(entry: str) -> Any:
        if os.path.realpath(entry) not in folders:
            raise ImportError
        return find_in_folder(root + os.path.realpath(entry))

    sys.path_hooks.insert(0, find_in_copy)


class PatchLibraries:
    """Applies each of `_PATCHES` when its library is imported."""

    _is_finding = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name not in _PATCHES or self._is_finding:
            return None
        from importlib.util import find_spec

        self._is_finding = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            run_module = spec.loader.exec_module

            def run_and_patch(module: Any) -> None:
                run_module(module)
                _PATCHES[name](module)

            spec.loader.exec_module = run_and_patch
        return spec


def _audit_h5py(h5py: Any) -> None:
    """Raises the audit event of `open`, to tell a resume from a new save. HDF5 begins both in the same way."""
    from functools import wraps

    open_file = h5py.File.__init__

    @wraps(open_file)
    def open_audited(self: Any, name: Any, mode: str = "r", *arguments: Any, **options: Any) -> None:
        if isinstance(name, (str, bytes, os.PathLike)):
            flags = {"r": os.O_RDONLY, "w": os.O_RDWR | os.O_TRUNC}.get(mode, os.O_RDWR)
            sys.audit("open", os.fspath(name), mode, flags)
        open_file(self, name, mode, *arguments, **options)

    h5py.File.__init__ = open_audited


def _audit_safetensors(safetensors: Any) -> None:
    """Raises the same for a save. That ends in a bare system call, which our C library cannot see."""
    from functools import wraps

    save = safetensors.serialize_file

    @wraps(save)
    def save_audited(tensor_dict: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
        sys.audit("open", os.fspath(filename), "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        return save(tensor_dict, filename, *arguments, **options)

    safetensors.serialize_file = save_audited


def _connect_to_the_target(sqlite3: Any) -> None:
    """Gives SQLite a linked database's real path, so that its journal lies where other tasks look for it."""
    from functools import wraps

    connect = sqlite3.connect

    @wraps(connect)
    def connect_to_target(database: Any, *arguments: Any, **options: Any) -> Any:
        target = target_of(os.path.abspath(os.fsdecode(database)))
        return connect(target or database, *arguments, **options)

    sqlite3.connect = sqlite3.dbapi2.connect = connect_to_target


_PATCHES = {"h5py": _audit_h5py, "safetensors": _audit_safetensors, "sqlite3": _connect_to_the_target}
