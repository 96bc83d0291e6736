"""Decides whether a task may go on from the files that it left, and carries them into a new run."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from jaxhpc.errors import BadInput
from jaxhpc.model.project import CHECKPOINT, ONLY_FOR_READERS, RESULT_FILE
from jaxhpc.model.verdict import UNFINISHED
from jaxhpc.model.work import with_arguments
from jaxhpc.runs.attempts import TaskStatus
from jaxhpc.runs.records import SubmitOptions
from jaxhpc.workdir import outputs
from jaxhpc.workdir.claims import read_list
from jaxhpc.workdir.folders import TaskFolders
from jaxhpc.workdir.lineage import is_named_like_a_checkpoint

_OF_THE_OLD_RUN = (RESULT_FILE, "result.before-*.json", "hydra-return.pkl")


def that_must_not_resume(tasks: Sequence[TaskStatus], given: SubmitOptions) -> list[TaskStatus]:
    """Finds the tasks that would meet files which they wrote with other parameters or code.

    Refuses if one has a checkpoint. Only the user knows whether it is a night's work or a wrong start.
    """
    found = []
    for task in () if given.resume else tasks:
        change = _change(task, given)
        files = _files_left(task) if change else []
        checkpoint = next(filter(CHECKPOINT.search, files), None)
        if checkpoint:
            raise BadInput(
                f"Task {task.number} left {checkpoint}, which looks like a checkpoint, and {change}. "
                "To start from step 0 and keep the old files aside, add --afresh. To go on from them, add --resume."
            )
        found += [task] if files else []
    return found


def _change(task: TaskStatus, given: SubmitOptions) -> str:
    """Says in words how the next attempt differs from the last, if it does."""
    names = [name for name, value in given.settings.items() if task.parameters.get(name) != value]
    if names:
        return f"--set changes {', '.join(names)}"
    before = task.run.variables(task.attempt.submission.number).given if task.attempt else {}
    names = [name for name, value in given.environment.items() if before.get(name, value) != value]
    if names:
        return f"--env changes {', '.join(names)}"
    options, work = (
        task.attempt.submission.options if task.attempt else SubmitOptions(),
        task.run.description.work,
    )
    if given.arguments is not None and with_arguments(work, given.arguments) != with_arguments(
        work, options.arguments
    ):
        return "the arguments have changed"
    old = options.code
    return "the code has changed" if given.code and (not old or old.digest != given.code.digest) else ""


def _files_left(task: TaskStatus) -> list[str]:
    """Lists what a task has written and could read again. Paths in its own folders are relative."""
    folders = task.run.task_folders(task.number)
    files = outputs.files_of_task(folders, last_seen(task))
    return [name for name in files if not ONLY_FOR_READERS.search(name)]


def last_seen(task: TaskStatus) -> float:
    """Returns a time after which the task wrote nothing. One that is killed has a record that is a little old."""
    ends = (start.began + start.seconds for attempt in task.attempts for start in attempt.history)
    return max(ends, default=0) + 30


def leaves_checkpoint_behind(task: TaskStatus) -> bool:
    """Says whether a plain rerun would miss its checkpoints. It does find one that lies in the project."""
    is_in_project = any(map(CHECKPOINT.search, _files_in_project(task)))
    return not is_in_project and any(map(CHECKPOINT.search, _files_left(task)))


def in_the_way(tasks: Sequence[TaskStatus], given: SubmitOptions) -> str | None:
    """Finds a checkpoint in the project that a rerun with other parameters must not read."""
    paths = (path for task in tasks if _change(task, given) for path in _files_in_project(task))
    return next(filter(is_named_like_a_checkpoint, map(os.path.relpath, paths)), None)


def refuse_if_not_resumable(task: TaskStatus) -> None:
    """Refuses a task from which a new run would start at step 0, or at another experiment's state."""
    which = f"Task {task.number} of {task.run.name}"
    if task.state in UNFINISHED:
        raise BadInput(f"{which} is {task.state}, so its files may still change. Wait for it, or cancel it.")
    in_project = _files_in_project(task)
    for path in filter(CHECKPOINT.search, in_project):
        if os.lstat(path).st_mtime > last_seen(task):
            raise BadInput(
                f"{which} wrote {path}, and that has changed since, so it may be another experiment's. "
                "To run with the project's files as they are now, leave out --resume."
            )
    if not (_files_left(task) or in_project):
        raise BadInput(f"{which} has no checkpoint to go on from. To start from step 0, leave out --resume.")


def _files_in_project(task: TaskStatus) -> list[str]:
    folders = task.run.task_folders(task.number)
    published = folders.written().kept_at.keys() - outputs.own_files(folders).keys()
    paths = [*sorted(published), *read_list(folders.claims.list_of_new_files(str(task.number)))]
    return [path for path in paths if os.path.lexists(path) and not ONLY_FOR_READERS.search(path)]


def carry_over(task: TaskStatus, new: TaskFolders) -> None:
    """Copies a task's files to a task of a new run. They are not linked, since the work may change them in place."""
    old = task.run.task_folders(task.number)
    if old.work.exists():  # it was killed
        outputs.take_down(old)
    if old.output.exists():
        shutil.copytree(old.output, new.output, symlinks=True)
    for file in (file for pattern in _OF_THE_OLD_RUN for file in new.output.glob(pattern)):
        file.unlink()
    for link in filter(Path.is_symlink, new.output.rglob("*")):
        target = link.readlink()
        if target.is_relative_to(old.output):
            link.unlink()
            link.symlink_to(new.output / target.relative_to(old.output))
        elif link == new.output / "hydra":  # of a migrated run
            link.unlink()
            shutil.copytree(target, link, symlinks=True)
    # Hydra gave the task a folder in the project, and gives a rerun one in the task's own.
    for path in outputs.made_in_project(old, float("inf")):
        if path.endswith("/.hydra/hydra.yaml"):
            shutil.copytree(Path(path).parent.parent, new.output / "hydra", symlinks=True, dirs_exist_ok=True)
    new.written_file.parent.mkdir(exist_ok=True)
    new.earlier_starts_file.write_text(json.dumps(task.start_times()))
    new.save_written(
        replace(old.written(), for_project=[], frozen={}, unseen=[], warnings=[], stays_apart=True)
    )
