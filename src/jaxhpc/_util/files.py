"""Reading and writing files that other processes, or other programs, also touch."""

import errno
import filecmp
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from jaxhpc.errors import BadInput

CODE_STORE = ".code"
"""In the folder of runs."""


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields a draft to write. Readers see the old file or the new, even after a kill or on a full disk."""
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}")
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
        yield draft
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, text: str, private: bool = False) -> None:
    with replacing(path, private) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


def link_or_copy(file: str, copy: str) -> None:
    try:
        os.link(file, copy)
    except OSError:
        shutil.copy2(file, copy)


def move(source: str | Path, to: str | Path) -> None:
    """Moves a file or folder, also to another disk. A reader never finds it half there."""
    source, to = Path(source), Path(to)
    to.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(to)
    except OSError:
        draft = to.with_name(f".jaxhpc-{os.urandom(4).hex()}")
        try:
            if _is_a_real_folder(source):
                shutil.copytree(source, draft, symlinks=True)
            else:
                shutil.copy2(source, draft, follow_symlinks=False)
            draft.replace(to)
        finally:
            _remove(draft)
        _remove(source)


def _is_a_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _remove(path: Path) -> None:
    if _is_a_real_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def are_equal(one: str, other: str) -> bool:
    """Says whether two paths are files with the same content."""
    filecmp.clear_cache()
    return Path(one).is_file() and Path(other).is_file() and filecmp.cmp(one, other, shallow=False)


def read_saved_text(path: Path, largest_mb: int, if_larger: str) -> str:
    """Reads a file as editors and spreadsheets save it: UTF-8, UTF-16 or Windows-1252, any line ending."""
    from bs4 import UnicodeDammit  # slow to import, and most commands read no such file

    try:
        if path.stat().st_size > largest_mb * 2**20:
            raise BadInput(f"{path} is over {largest_mb} MB, which is the limit. {if_larger}")
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise BadInput(
            f"{path} is not a text file. Save it as plain UTF-8 text (from a spreadsheet, as CSV)."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def typed_path(text: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on an unknown user)


def runs_folder(start: str = "") -> Path:
    """Returns the folder that holds the runs.

    `start` is the folder that a job was submitted from, if that is not this one.
    """
    return Path(start, typed_path(os.environ.get("JAXHPC_RUNS") or "runs")).absolute()


def plain_name(name: str) -> str:
    """Returns a form of `name` that needs no quoting in a path or a command."""
    kept = "".join(c if c.isascii() and (c.isalnum() or c in "_-") else "-" for c in name)
    return kept.strip("-")[:60] or "run"


def audience(path: Path, group: int | None = None) -> int:
    """Returns the permission bits of those who can read a file, or enter a folder, by its whole path.

    The group's bits are for `group`, which is by default this process's.
    """
    path, bits = path.resolve(), 0o777
    for part in (path, *path.parents):
        status = part.stat()
        needed = 0o1 if stat.S_ISDIR(status.st_mode) else 0o4
        is_same_group = status.st_gid == (os.getegid() if group is None else group)
        if not status.st_mode & needed:
            bits &= 0o770
        if not status.st_mode & (needed << 3 if is_same_group else needed):
            bits &= 0o700
    return bits


def keep_as_private_as(source: Path, folder: Path) -> None:
    """Closes a new folder to those who cannot enter `source`."""
    status = folder.stat()
    mode = stat.S_IMODE(status.st_mode)
    allowed = mode & (audience(source, status.st_gid) | 0o7000)
    if allowed != mode:
        folder.chmod(allowed)


def new_run_folder(name: str, parent: Path, source: Path) -> Path:
    """Makes a folder that no other process has, however many start at once. It is as private as `source`."""
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{plain_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    numbers = count(2)
    folder = parent / stem
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = parent / f"{stem}-{next(numbers)}"
        else:
            keep_as_private_as(source, folder)
            return folder


def read_tail(path: Path, size: int = 3000) -> str:
    """Returns the last whole lines of a log of any length, or "" if it is not there."""
    try:
        with path.open("rb") as file:
            start = max(0, file.seek(0, os.SEEK_END) - size)
            file.seek(start)
            text = file.read(size).decode(errors="replace")
    except OSError:
        return ""
    return text.partition("\n")[2] or text if start else text


def names_in(folder: Path) -> set[str]:
    """Lists a folder, or nothing if it is not there. A listing makes NFS look again; asking for an absent file may not."""
    try:
        return set(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return set()


def regular_files(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth, without bytecode and links."""
    left = [str(folder)]
    while left:
        with suppress(OSError):
            for entry in list(os.scandir(left.pop())):
                if entry.is_file(follow_symlinks=False):
                    yield Path(entry.path)
                elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                    left.append(entry.path)


def is_listed(path: Path) -> bool:
    """Says whether a file's folder lists it.

    Ask this before opening a file that another machine has yet to write. NFS remembers a miss for a minute.
    """
    return path.name in names_in(path.parent)


def was_deleted(file: IO[Any]) -> bool:
    """Says whether an open file is gone for good: not moved, replaced, or on a disk that is away for a moment."""
    if os.path.lexists(file.name):
        return False
    try:
        return os.fstat(file.fileno()).st_nlink == 0
    except OSError as error:
        return error.errno == errno.ESTALE  # deleted from another machine
