"""Looks at a run, once or until it has ended: its states, or its logs."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from jaxhpc.records import Run
from jaxhpc.schedulers.job import fill
from jaxhpc.schedulers.states import ACTIVE, Batch, BatchStates
from jaxhpc.schedulers.tools import SchedulerError
from jaxhpc.submission.status import TaskStatus, Tracker, ask_now, chosen_tasks
from jaxhpc.submission.watcher import Watcher

_CHUNK = 2**20


class Glance:
    """Reads runs' tasks once. A scheduler that does not answer is reported, and waited for, only the first time."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned = False
        self._silent: dict[str, SchedulerError] = {}

    def at(self, run: Run) -> list[TaskStatus]:
        tasks = (tracker := Tracker(run, self._ask)).refresh()
        if tracker.silence and not self._warned:
            self._warn(tracker.silence)
            self._warned = True
        return tasks

    def _ask(self, scheduler: str, batches: Sequence[Batch]) -> dict[str, BatchStates]:
        if scheduler not in self._silent:
            try:
                return ask_now(scheduler, batches)
            except SchedulerError as error:
                self._silent[scheduler] = error
        raise self._silent[scheduler]


def watch(run: Run, warn: Callable[[str], None]) -> Iterator[list[TaskStatus]]:
    """Yields the tasks again and again, for the last time when none is pending or running."""
    watchers: dict[str, Watcher] = {}

    def ask(scheduler: str, batches: Sequence[Batch]) -> dict[str, BatchStates]:
        watcher = watchers.setdefault(scheduler, Watcher(scheduler, ask_at_once=True))
        watcher.add(batches)
        return {batch.id: watcher.states(batch) for batch in batches}

    tracker, began = Tracker(run, ask), time.monotonic()
    while True:
        before, was_silent = time.monotonic(), tracker.silence
        tasks = tracker.refresh()
        if tracker.silence and not was_silent:
            warn(f"{tracker.silence}\nStill waiting.")
        work = time.monotonic() - before
        yield tasks
        if not any(task.state in ACTIVE for task in tasks):
            return
        # A login node is shared, so a long wait or a large sweep is looked at less often.
        time.sleep(max(0.3, min(5, (before - began) / 30), min(30, 3 * work)))


def read_logs(
    run: Run, looks: Iterable[list[TaskStatus]], numbers: Collection[int], earlier: bool, tail: int | None
) -> Iterator[tuple[str, bytes]]:
    """Yields pieces of the logs, each with a label that says whose it is. It holds a megabyte at a time.

    At each of the `looks` at the tasks, it yields what is new. `tail` is how many lines to go back at first.
    """
    offsets: dict[Path, int] = {}
    for tasks in looks:
        chosen = chosen_tasks(run, tasks, numbers)
        for label, path in [*(_earlier_logs(run, chosen) if earlier else ()), *_latest_logs(run, chosen)]:
            try:
                with path.open("rb") as file:
                    if path not in offsets:
                        offsets[path] = 0 if tail is None else _start_of_last_lines(file, tail)
                    file.seek(offsets[path])
                    while piece := file.read(_CHUNK):
                        offsets[path] = file.tell()
                        yield label, piece
            except FileNotFoundError:
                continue
        if not any(task.state in ACTIVE for task in chosen):
            return


def _start_of_last_lines(file: IO[bytes], lines: int) -> int:
    end = file.seek(0, os.SEEK_END)
    if not lines:
        return end
    end -= 1  # the last line's own newline does not count
    while end > 0:
        start = file.seek(max(0, end - _CHUNK))
        first, *rest = file.read(end - start).rsplit(b"\n", lines)
        if len(rest) == lines:
            return start + len(first) + 1
        end, lines = start, lines - len(rest)
    return 0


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
