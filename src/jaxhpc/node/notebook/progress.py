"""A notebook's progress, in a log or a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


class LogProgress:
    """For a job's log: a line a cell, and what the cell prints."""

    def cell(self, number: int, total: int, source: str) -> None:
        self.output(f"[{number}/{total}] {source.strip().splitlines()[0][:80]}\n")

    def output(self, text: str) -> None:
        with suppress(OSError):  # a full disk, or a reader that has left, must not stop the work
            print(text, end="", flush=True)


class _Bar(LogProgress):
    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=None)

    def cell(self, number: int, total: int, source: str) -> None:
        first_line = source.strip().splitlines()[0][:50]
        self._bar.update(self._task, completed=number, total=total, description=first_line)

    def output(self, text: str) -> None:
        pass  # it is in the report


@contextmanager
def cell_progress() -> Iterator[LogProgress]:
    if not sys.stdout.isatty():
        yield LogProgress()
        return
    description = TextColumn("{task.description}", markup=False)
    with Progress(
        BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), description, transient=True
    ) as bar:
        yield _Bar(bar)
