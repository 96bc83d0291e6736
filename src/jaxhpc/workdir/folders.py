"""Where a task's files lie while it runs and afterwards, and the records that say so.

The work does not start in JAXHPC_OUTPUT itself. There, `output / "config.yaml"` would be the project's own config,
and `..` would be the run's other tasks. It starts in a mirror, in which each file has its absolute path below `root`.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from jaxhpc._util.environment import MIRROR
from jaxhpc._util.files import is_listed, write_atomically
from jaxhpc.errors import JaxhpcError
from jaxhpc.model.work import Code
from jaxhpc.workdir.claims import Claims

WORK = ".work"
"""In a run folder. It is hidden, so that a glob over the runs does not follow its links."""
_MIRRORED = re.compile(rf"(.*)/{re.escape(WORK)}/(\d+)/root(/.*)", re.DOTALL)
Record = TypeVar("Record")


class Author(Struct, frozen=True):
    """The two digests by which a task's checkpoints are known."""

    program: str
    experiment: str


class Layout(Struct, frozen=True):
    """What a mirror held when the work started. Every path is one of the project, and not of the mirror."""

    start: str
    project: str
    is_sweep: bool
    folders: list[str]
    """Those that are real folders in the mirror."""
    output_folders: list[str]
    """Those of `folders` whose new files belong in the project."""
    copies: dict[str, tuple[int, int]]
    """The size and time of each file that is a copy."""
    frozen: dict[str, str]
    """For the copies of frozen files: where each came from, in the run folder."""
    linked: list[str] = field(default_factory=list)
    """The project's files and folders for which it had a link."""
    names: dict[str, str] = field(default_factory=dict)
    """For a mirrored folder outside the project, the user's link that leads there."""
    sees_project: bool = True
    """If not, the mirror has only what was sent to the node."""
    author: Author | None = None


class Written(Struct, frozen=True, omit_defaults=True):
    """What a task wrote by relative paths."""

    kept_at: dict[str, str] = field(default_factory=dict)
    """For the path that each file or folder would have had by hand, its place in the task's folder."""
    for_project: list[str] = field(default_factory=list)
    """Those paths that have yet to be moved into the project."""
    frozen: dict[str, str] = field(default_factory=dict)
    """As in Layout, for those that the task rewrote."""
    unseen: list[str] = field(default_factory=list)
    """Those of `for_project` where the task could not have seen a file of the project's."""
    is_sweep: bool = False
    author: Author | None = None
    warnings: list[str] = field(default_factory=list)
    """Of a move into the project that the login node made."""
    stays_apart: bool = False
    """The task goes on from another run's files, so none of its own may take their place in the project."""
    removed: list[str] = field(default_factory=list)
    """What such a task has removed, as it does its old checkpoints. The project keeps them, but they must stay hidden."""


@dataclass(frozen=True)
class TaskFolders:
    run: Path
    task: int

    @cached_property
    def output(self) -> Path:
        return self.run / "tasks" / str(self.task)

    @cached_property
    def work(self) -> Path:
        """Is there only while the task runs."""
        return self.run / WORK / str(self.task)

    @cached_property
    def root(self) -> str:
        return str(self.work / "root")

    @property
    def claims(self) -> Claims:
        return Claims(str(self.run / "claims"))

    def first_start(self, submission: int | None = None) -> float:
        """Returns when any task of the run, or of one submission, first asked this, by the disk's own clock."""
        mark = self.run / (f".first-start-{submission}" if submission else ".first-start")
        with suppress(FileExistsError):
            mark.touch(exist_ok=False)
        return mark.stat().st_mtime

    def lineage_arguments(self, author: Author) -> tuple[str, str, str]:
        """Returns the arguments of the task's Lineage. They are plain, so that the guard can be given them."""
        file = self.run.parent / f".checkpoints-{os.getuid()}" / author.program
        return str(file), author.experiment, self.run.name

    @property
    def owner_file(self) -> Path:
        return self.work / "owner"

    def owner(self) -> str | None:
        """Names the start that made the mirror, if there is one."""
        return self.owner_file.read_text() if is_listed(self.owner_file) else None

    @property
    def layout_file(self) -> Path:
        return self.work / "layout.json"

    @property
    def written_file(self) -> Path:
        return self.run / "attempts" / f"{self.task}.files.json"

    @property
    def earlier_starts_file(self) -> Path:
        return self.run / "attempts" / f"{self.task}.earlier-starts.json"

    def earlier_starts(self) -> list[float]:
        """Lists when each start began in the runs whose files this task was given."""
        with suppress(OSError, ValueError):
            return msgspec.json.decode(self.earlier_starts_file.read_bytes(), type=list[float])
        return []

    def layout(self) -> Layout | None:
        return _read(self.layout_file, Layout) if is_listed(self.layout_file) else None

    def save_layout(self, layout: Layout) -> None:
        write_atomically(self.layout_file, json.dumps(msgspec.to_builtins(layout)))

    def written(self) -> Written:
        return _read(self.written_file, Written) if self.written_file.exists() else Written()

    def save_written(self, written: Written) -> None:
        if written.kept_at or written.stays_apart or self.written_file.exists():
            write_atomically(self.written_file, json.dumps({"format": 2, **msgspec.to_builtins(written)}))


class Plan(Struct, frozen=True):
    """What a mirror is made from. Paths are absolute."""

    code: Code
    author: Author
    start: str
    runs: str
    """The folder of runs."""
    is_sweep: bool = False
    run_began: float = 0
    """No task of the run has written a file that is older."""
    waited: tuple[float, float] | None = None
    """When the task was submitted, and when any task of that submission first started. None if edits are expected."""
    shared: Sequence[str] = ()
    unguarded: Sequence[str] = ()
    """Folders that jaxhpc itself writes from inside the work."""
    earlier: Sequence[TaskFolders] = ()
    """The tasks whose new files this one finds. Of two, the later wins."""
    earlier_runs: Sequence[Path] = ()
    arguments: str = ""
    hidden: Sequence[str] = ()
    resumes: bool = False
    """It may read the checkpoints of any experiment."""

    @property
    def project(self) -> str:
        return str(self.code.project)


def _read(path: Path, kind: type[Record]) -> Record:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (ValueError, msgspec.ValidationError):
        raise JaxhpcError(
            f"{path} is damaged, so it is not known which files the task wrote. To start it again: retry --afresh"
        ) from None


def owner_of(submission: int, job: str, start: str) -> str:
    """Names one start of a task, by all of its ranks."""
    return f"{submission} {job} {start}"


def mirror_of(path: Path) -> TaskFolders | None:
    """Finds the task in whose mirror a path lies."""
    found = _MIRRORED.fullmatch(str(path))
    return TaskFolders(Path(found[1]), int(found[2])) if found else None


def unmirrored(path: Path) -> Path:
    """Returns the path that a path in a task's mirror stands for. Any other is returned as it is."""
    found = _MIRRORED.fullmatch(str(path))
    return Path(found[3]) if found else path


def with_project_paths(text: str) -> str:
    """Shortens the quoted paths in a traceback to those of the project. The mirror is gone when it is read."""
    return re.sub(rf"""(?<=["'])/[^"'\n]*/{re.escape(WORK)}/\d+/root(?=/)""", "", text)


def own_copy(run_folder: Path, frozen: str) -> str:
    """Returns a task's own copy of a frozen file, inside that task.

    Its data lies beside that, and not in the run's code/.
    """
    root, project = json.loads(os.environ.get(MIRROR) or '["", ""]')
    top, _, name = frozen.partition("/")
    is_of_this_task = root.startswith(f"{run_folder}/") and top
    return (
        root + Code(None, (), top, project).original_of(name) if is_of_this_task else str(run_folder / frozen)
    )
