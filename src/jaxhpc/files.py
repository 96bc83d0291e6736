"""Reading and writing files that other processes, or other programs, also touch."""

import codecs
import errno
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from jaxhpc.errors import BadInput


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields a draft to write. Readers see the old file or the new, even after a kill or on a full disk."""
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}")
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


def read_saved_text(path: Path) -> str:
    """Reads a file as editors and spreadsheets save it: UTF-8, UTF-16 or Windows-1252, any line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise BadInput(f"{path} is not a text file. Save it as plain UTF-8 text (from a spreadsheet, as CSV).")


def typed_path(text: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on an unknown user)


def runs_folder(start: str = "") -> Path:
    """`start` is the folder that a job was submitted from, if that is not this one."""
    return Path(start, typed_path(os.environ.get("JAXHPC_RUNS") or "runs")).absolute()


def plain_name(name: str) -> str:
    """A form of `name` that needs no quoting in a path or a command."""
    kept = "".join(c if c.isascii() and (c.isalnum() or c in "_-") else "-" for c in name)
    return kept.strip("-")[:60] or "run"


def new_run_folder(name: str) -> Path:
    """Makes a folder that no other process has, however many start at once."""
    parent = runs_folder()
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
            return folder


def read_tail(path: Path, size: int = 3000) -> str:
    """The last whole lines of a log of any length, or "" if it is not there."""
    try:
        with path.open("rb") as file:
            start = max(0, file.seek(0, os.SEEK_END) - size)
            file.seek(start)
            text = file.read(size).decode(errors="replace")
    except OSError:
        return ""
    return text.partition("\n")[2] or text if start else text


def is_locked(path: Path) -> bool:
    """Whether a living process holds the file's lock."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # locked, or a file system that cannot say
        return True
    return False


def names_in(folder: Path) -> set[str]:
    """Empty if it is not there. Listing a folder makes NFS look again; asking for a file that was absent may not."""
    try:
        return set(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return set()


def was_deleted(file: IO[Any]) -> bool:
    """Whether an open file is gone for good: not moved, replaced, or on a disk that is away for a moment."""
    if os.path.lexists(file.name):
        return False
    try:
        return os.fstat(file.fileno()).st_nlink == 0
    except OSError as error:
        return error.errno == errno.ESTALE  # deleted from another machine
