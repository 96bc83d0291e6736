"""The layout of the files that travel with a job, and how a task gets its own from them.

The folder that the scheduler makes for the job stands in for the run folder. Its `tasks/` and `attempts/` go back.
Under `home/`, the frozen code and the inputs have the paths that they have at home. That becomes the task's mirror.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from jaxhpc.runs.folder import RETURNED, Run
from jaxhpc.runs.records import Order
from jaxhpc.workdir.folders import TaskFolders
from jaxhpc.workdir.links import link

IMAGE, _EARLIER, _HOME = "image.sif", "earlier", "home"
OWN_NAMES = (IMAGE, _EARLIER, _HOME, *RETURNED, "orders", "submissions", "calls", "code", "tmp", "var")
"""A file that comes from a URL lands beside these."""


def mirrored(top: Path, path_at_home: str | Path) -> Path:
    return top / _HOME / Path(path_at_home).relative_to("/")


def earlier_attempts(top: Path, task: int) -> TaskFolders:
    """Says where the files of a task's earlier attempts travel."""
    return TaskFolders(top / _EARLIER, task)


def unpack(run: Run, order: Order, folders: TaskFolders) -> None:
    """Makes a task's mirror of what has been sent, and gives the task what its earlier attempts left."""
    top, earlier = run.folder, earlier_attempts(run.folder, folders.task)
    if not folders.work.exists():  # it is still there after a restart on this machine
        mirrored(top, order.folder).mkdir(parents=True, exist_ok=True)
        folders.work.mkdir(parents=True)
        (shutil.move if order.pack == 1 else shutil.copytree)(top / _HOME, folders.root)
    fetched = [path for path in top.iterdir() if not path.name.startswith((".", "_condor", "code-"))]
    for path in fetched:
        if path.name not in OWN_NAMES and path.suffix != ".sif":
            with suppress(FileExistsError):
                link(str(path), f"{folders.root}{order.folder}/{path.name}")
    if order.code and order.code.top:  # a function's records name its files by this path
        (top / order.code.top).unlink(missing_ok=True)
        (top / order.code.top).symlink_to(folders.root + (order.code.project or order.folder))
    # After an eviction, the task's folder is newer than that of the earlier attempt.
    if earlier.output.exists() and not folders.output.exists():
        earlier.output.rename(folders.output)
        with suppress(FileNotFoundError):
            earlier.written_file.rename(folders.written_file)
    shutil.rmtree(earlier.output, ignore_errors=True)
