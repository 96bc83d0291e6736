"""Freezes a project's code, so that editing it does not change a job that is waiting.

Python files are copied. Everything beside them is linked, so that paths built from __file__ still reach the data.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from jaxhpc.errors import BadInput
from jaxhpc.files import read_saved_text, runs_folder
from jaxhpc.records import Code

MOST_BYTES, MOST_FILES = 100 * 2**20, 10_000
_MOST_ENTRIES = 500_000
_MOST_LINKS = 1_000  # in one folder
IGNORE_FILE = ".jaxhpcignore"
_PACKAGE_MARKS = ("pyproject.toml", "setup.py")
_NOT_CODE = ("__pycache__", "node_modules", "site-packages")


@dataclass
class Snapshot:
    root: Path
    target: Path
    start: Path
    """The folder in which the job starts."""
    files: list[Path] = field(default_factory=list)
    neighbours: dict[Path, list[str]] = field(default_factory=dict)

    def write(self, run_folder: Path, name: str) -> Code:
        def frozen(path: Path) -> Path:
            return Path(name, path.relative_to(self.root))

        folders = {
            parent for file in self.files for parent in file.parents if parent.is_relative_to(self.root)
        }
        for folder in folders:
            (run_folder / frozen(folder)).mkdir(parents=True, exist_ok=True)
        for file in self.files:
            shutil.copy(file, run_folder / frozen(file))
        for folder in folders:
            others = [
                entry
                for entry in self.neighbours.get(folder, ())
                if not (run_folder / frozen(folder / entry)).exists()
            ]
            for entry in others if len(others) <= _MOST_LINKS else ():
                (run_folder / frozen(folder / entry)).symlink_to(folder / entry)
        paths = dict.fromkeys(path for path in self._import_paths() if path in folders)
        return Code(str(frozen(self.target)), [str(frozen(path)) for path in paths])

    def _import_paths(self) -> list[Path]:
        """Where imports would find the project's live files: PYTHONPATH, an editable install, a kernel's folder."""
        # Python put the launcher's folder first; the job has no such entry.
        own_folder = not sys.flags.safe_path
        paths = [Path(path).resolve() for path in sys.path[own_folder:]]
        if self.target.suffix == ".ipynb":
            paths.append(self.start)
        if any((self.root / mark).exists() for mark in _PACKAGE_MARKS):
            paths += [self.root, self.root / "src"]
        return paths


def plan_snapshot(target: Path, start: Path) -> Snapshot:
    """Finds the files, and refuses too many of them before any is copied."""
    target = target.absolute().parent.resolve() / target.name
    if not target.is_file():
        raise BadInput(
            f"{target} is no longer there, so there is no code to take. Put it back, or submit afresh."
        )
    root = _project_root(target, start)
    snapshot, size, seen = Snapshot(root, target, start, [target]), target.stat().st_size, 0
    patterns, ignored, runs = _ignore_patterns(root), _ignored_by_git(root), runs_folder().resolve()

    def wanted(path: Path) -> bool:
        relative = str(path.relative_to(root))
        return not any(fnmatch(path.name, pattern) or fnmatch(relative, pattern) for pattern in patterns)

    def holds_code(folder: Path) -> bool:
        if folder in target.parents:
            return True
        if folder.name.startswith(".") or folder.name in _NOT_CODE or folder in ignored or folder == runs:
            return False
        marks = ("pyvenv.cfg", "conda-meta", "submissions/1.json")  # environments, and runs kept elsewhere
        return wanted(folder) and not any(os.path.exists(folder / mark) for mark in marks)  # noqa: PTH110

    for parent, folders, names in os.walk(root):
        here = Path(parent)
        snapshot.neighbours[here] = [e for e in (*folders, *names) if e != "__pycache__" and here / e != runs]
        seen += len(folders) + len(names)
        folders[:] = [folder for folder in folders if holds_code(here / folder)]
        for file in (here / name for name in names if name.endswith(".py")):
            if file != target and wanted(file) and file.is_file() and os.access(file, os.R_OK):
                snapshot.files.append(file)
                size += file.stat().st_size
        if size > MOST_BYTES or len(snapshot.files) > MOST_FILES or seen > _MOST_ENTRIES:
            raise BadInput(
                f"{root} is too large to freeze: the limit is {MOST_BYTES // 2**20} MB in {MOST_FILES:,} Python files, "
                f"among {_MOST_ENTRIES:,} files of any kind, and it was passed in {here}. Submit from the project's "
                f"own folder, or list what is not your code in {root / IGNORE_FILE}, one name a line."
            )
    return snapshot


def _project_root(target: Path, start: Path) -> Path:
    if target.is_relative_to(Path(sys.prefix).resolve()):  # a tutorial in the installed package
        return target.parent
    start = start if target.is_relative_to(start) else target.parent
    for folder in (start, *start.parents):
        if folder == Path.home():
            break
        if any((folder / mark).exists() for mark in (".git", *_PACKAGE_MARKS)):
            return folder
    return start


def _ignore_patterns(root: Path) -> list[str]:
    lines = read_saved_text(root / IGNORE_FILE).splitlines() if (root / IGNORE_FILE).exists() else ()
    return [
        line.strip().removeprefix("./").strip("/")
        for line in lines
        if line.strip() and not line.startswith("#")
    ]


def _ignored_by_git(root: Path) -> set[Path]:
    listing = git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {root / entry for entry in (listing or "").split("\0") if entry.endswith("/")}


def git(folder: Path, *arguments: str) -> str | None:
    """None where there is no git, or no repository."""
    command: Sequence[str] = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=20, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
