"""The links of a mirror, and the paths to which they lead.

Like guard.py, it is loaded in every Python of a task, and uses only the standard library.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

LINK_MARK = "/."
"""Stands before the absolute target of each of our links. It changes nothing, and tells them from the task's own."""
SHOWN_MARK = "../../.work/"
"""Starts the target of a link by which a running task's new file is shown in the task's folder."""


def link(target: str, name: str) -> None:
    os.symlink(LINK_MARK + target, name)


def signature(path: str) -> tuple[int, int]:
    """Returns a file's size and time, which show whether it has been written."""
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns


def state_of(path: str) -> str:
    """Returns a signature as text, which is empty if there is no such file."""
    return str(signature(path)) if os.path.lexists(path) else ""


def real_path(path: str) -> str:
    """Does what os.path.realpath does, but has the kernel do it, which is quick and follows hidden links too."""
    try:
        opened = os.open(path, os.O_PATH)
    except AttributeError:  # not Linux
        return os.path.realpath(path)
    except OSError:
        folder, name = os.path.split(path)
        is_new = folder and name not in ("", ".", "..") and not os.path.islink(path)
        if not is_new:
            return os.path.realpath(path)
        inside = os.path.join(real_path(folder), name)
        return target_of(inside) or inside
    try:
        return os.readlink(f"/proc/self/fd/{opened}")
    finally:
        os.close(opened)


def target_of(name: str, mark: str = LINK_MARK + "/") -> str | None:
    """Returns where one of our links leads, or None for anything else. `name` is absolute."""
    try:
        target = os.readlink(LINK_MARK + name)  # with the mark, native/links.c shows the link
    except OSError:
        return None
    return os.path.normpath(target) if target.startswith(mark) else None


def show_links() -> None:
    """Lets this process see the mirror's links, if it is in a task. native/links.c hides them from other programs."""
    import ctypes

    getattr(ctypes.CDLL(None), "jaxhpc_show_links", lambda: None)()


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def is_environment(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
