"""Follows a run until it has ended: its states, or its logs."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxhpc.errors import BadInput
from jaxhpc.records import Run
from jaxhpc.schedulers.job import fill
from jaxhpc.schedulers.states import ACTIVE, Batch, BatchStates
from jaxhpc.submission.status import TaskStatus, Tracker
from jaxhpc.submission.watcher import Watcher

_CHUNK = 2**20


def watch(run: Run) -> Iterator[list[TaskStatus]]:
    """Yields the tasks again and again, for the last time when none is pending or running."""
    watchers: dict[str, Watcher] = {}

    def ask(scheduler: str, batches: Sequence[Batch]) -> dict[str, BatchStates]:
        watcher = watchers.setdefault(scheduler, Watcher(scheduler))
        watcher.add(batches)
        return {batch.id: watcher.states(batch) for batch in batches}

    tracker, began = Tracker(run, ask), time.monotonic()
    while True:
        before = time.monotonic()
        tasks = tracker.refresh()
        work = time.monotonic() - before
        yield tasks
        if not any(task.state in ACTIVE for task in tasks):
            return
        # A login node is shared, so a long wait or a large sweep is looked at less often.
        time.sleep(max(0.3, min(5, (before - began) / 30), min(30, 3 * work)))


def read_logs(run: Run, number: int | None, follow: bool, earlier: bool) -> Iterator[tuple[str, bytes]]:
    """Yields pieces of the logs, each with a label that says whose it is. It holds a megabyte at a time."""
    if number is not None and not 0 <= number < run.description.tasks:
        raise BadInput(f"{run.name} has no task {number}. Its tasks are 0 to {run.description.tasks - 1}.")
    offsets: dict[Path, int] = {}
    for tasks in watch(run) if follow else [Tracker(run).refresh()]:
        chosen = tasks if number is None else [tasks[number]]
        for label, path in [*(_earlier_logs(run, chosen) if earlier else ()), *_latest_logs(run, chosen)]:
            try:
                with path.open("rb") as file:
                    file.seek(offsets.get(path, 0))
                    while piece := file.read(_CHUNK):
                        offsets[path] = file.tell()
                        yield label, piece
            except FileNotFoundError:
                continue
        if not any(task.state in ACTIVE for task in chosen):
            return


def _latest_logs(run: Run, tasks: Sequence[TaskStatus]) -> Iterator[tuple[str, Path]]:
    for task in tasks:
        ranks = (task.attempt.submission.request.nodes or 1) if task.attempt else 0
        for rank in range(ranks):
            if task.attempt and (path := task.attempt.log(run, rank)):
                yield f"task {task.number}" + (f", rank {rank}" if ranks > 1 else ""), path


def _earlier_logs(run: Run, tasks: Sequence[TaskStatus]) -> Iterator[tuple[str, Path]]:
    latest = {task.number: task.attempt.batch for task in tasks if task.attempt}
    for submission in run.submissions():
        for index, number in enumerate(submission.tasks):
            if (
                submission.job
                and number in latest
                and latest[number] != run.batch(submission, submission.job)
            ):
                for rank in range(submission.request.nodes or 1):
                    path = fill(run.log_pattern(submission), submission.job, index, rank)
                    yield f"task {number}, earlier ({path.name})", path
