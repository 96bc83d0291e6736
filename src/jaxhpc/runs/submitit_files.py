"""The files that submitit's users expect of a function's job, under submitit's own names."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from jaxhpc._util import pickles
from jaxhpc._util.files import keep_as_private_as, replacing, runs_folder, write_atomically
from jaxhpc.model.queue import fill
from jaxhpc.model.work import Function
from jaxhpc.private_apis.of_submitit import JobPaths
from jaxhpc.runs.folder import Run
from jaxhpc.runs.records import Submission


def private_folder(folder: str | Path) -> Path:
    """Holds no job id in its path, so that it can be made before a submission and found after it."""
    return JobPaths.get_first_id_independent_folder(folder) / ".jaxhpc"


def make_folder(folder: str | Path) -> None:
    """Makes an executor's folder. Our default one holds logs and calls, so it is kept as private as the project."""
    private_folder(folder).mkdir(parents=True, exist_ok=True)
    if Path(folder) == runs_folder() / "submitit" and Path(folder).stat().st_uid == os.getuid():
        keep_as_private_as(Path.cwd(), Path(folder))


def job_id(job: str, index: int, array: bool) -> str:
    return f"{job}_{index}" if array else job


def run_pointer(folder: str | Path, scheduler: str, job: str) -> Path:
    """Holds the path of the job's run, for a Job that is made from its id alone."""
    return private_folder(folder) / f"{scheduler}-{job}.run"


def add_names(run: Run, work: Function, submission: Submission, job_file: Path) -> None:
    """Gives a job's files the names that hold its id, now that the id is known."""
    make_folder(work.folder)  # it may have been deleted before a retry
    job = str(submission.job)
    ranks = range(submission.options.ranks if "%t" in work.folder else 1)
    for index, task in enumerate(submission.tasks):
        for rank in ranks:
            paths = JobPaths(work.folder, job_id(job, index, submission.array), rank)
            if work.folder_holds_id:
                paths.folder.mkdir(parents=True, exist_ok=True)
            link(run.call_file(task), paths.submitted_pickle)
            if not submission.shared_disk:
                _point_into_run(paths, run, work, submission, task)
    link(job_file, JobPaths(work.folder, job_id(job, 0, submission.array), 0).submission_file)
    write_atomically(run_pointer(work.folder, submission.scheduler, job), str(run.folder))


def _point_into_run(paths: JobPaths, run: Run, work: Function, submission: Submission, task: int) -> None:
    """Links submitit's files to those in the run folder.

    Where no disk is shared, the logs and the result arrive in the run folder.
    """
    logs = JobPaths(run.folder / "logs", paths.job_id, 0)
    result = JobPaths(run.submitit_folder(task, submission.number), paths.job_id, 0).result_pickle
    streams = [logs.stdout, logs.stderr]
    if submission.pack > 1:
        streams = [
            fill(log, "", 0, 0) for log in run.packed_log_patterns(work, submission.number, task, 1, False)
        ]
    errors = {paths.stderr: streams[1]} if work.separate_errors else {}
    for name, target in {paths.stdout: streams[0], paths.result_pickle: result, **errors}.items():
        name.unlink(missing_ok=True)
        name.symlink_to(target)


def link(source: Path, name: Path) -> None:
    """Replaces what is there, since ids come round again and folders are reused."""
    with replacing(name) as draft:
        draft.unlink()
        try:
            os.link(source, draft)
        except OSError:  # on another disk
            shutil.copy(source, draft)


def traceback_file(paths: JobPaths) -> Path:
    return paths.result_pickle.with_suffix(".traceback")


def dump_atomically(value: object, path: Path, shared_names: Collection[str] | None = None) -> None:
    # Not submitit's own way, which fails for ever once a kill has left its temporary file behind.
    with replacing(path) as draft:
        pickles.dump(value, draft, shared_names)


def publish_result(
    paths: JobPaths,
    outcome: Literal["success", "error"],
    value: object,
    shared_names: Collection[str] | None = None,
) -> None:
    paths.folder.mkdir(parents=True, exist_ok=True)
    dump_atomically((outcome, value), paths.result_pickle, shared_names)


def succeeded(paths: JobPaths) -> bool | None:
    """Says whether a function has returned, or None while it has no result. It reads only the pickle's first word."""
    try:
        with paths.result_pickle.open("rb") as file:
            return b"\x07success" in file.read(24)
    except FileNotFoundError:
        return None
