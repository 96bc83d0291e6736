"""Commands for a run that has been submitted: status, logs, wait, cancel and evict."""

import json
import sys
from collections.abc import Callable
from itertools import islice
from typing import Annotated

import typer

from jaxhpc.cli import options
from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.wording import counted

_RUNS_LISTED = 20


def each_change() -> Callable[[str], None]:
    """Prints a line to stderr, unless it is the one before."""
    last = None

    def show(line: str) -> None:
        nonlocal last
        if line != last:
            print(last := line, file=sys.stderr, flush=True)

    return show


def status(
    word: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Without one, the latest runs are listed.")
    ] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the run's table as CSV.")] = False,
) -> None:
    """Show each task's state, parameters and result, and what to do about a failure."""
    from jaxhpc.cli import tables
    from jaxhpc.records import find_run
    from jaxhpc.submission.status import Tracker

    if as_csv and (as_json or word is None):
        raise BadInput("--csv takes one run, and no --json: jaxhpc status RUN --csv")
    if word is None:
        _list_runs(as_json)
        return
    tracker = Tracker(run := find_run(word))
    tasks = tracker.refresh()
    if tracker.silence:
        print(f"jaxhpc: warning: {tracker.silence}", file=sys.stderr)
    if as_json:
        print(json.dumps(tables.as_json(run, tasks)))
    elif as_csv:
        tables.print_csv(tasks)
    else:
        tables.print_status(run, tasks)


def _list_runs(as_json: bool) -> None:
    from jaxhpc.cli import tables
    from jaxhpc.files import runs_folder
    from jaxhpc.records import all_runs
    from jaxhpc.submission.status import Tracker, run_state

    runs, listed = all_runs(), []
    for run in islice(runs, None if as_json else _RUNS_LISTED):
        try:
            tasks = Tracker(run).refresh()
        except (JaxhpcError, OSError) as error:
            print(f"jaxhpc: warning: {error}", file=sys.stderr)
        else:
            listed.append(
                {
                    "run": run.name,
                    "folder": str(run.folder),
                    "state": run_state(tasks),
                    "summary": tables.summary(tasks),
                }
            )
    if as_json:
        print(json.dumps({"runs": listed}))
    elif listed:
        tables.print_table([["run", "tasks"], *([entry["run"], entry["summary"]] for entry in listed)])
        if older := len(list(runs)):
            print(f"and {counted(older, 'older run')} in {runs_folder()}")
    else:
        print(f"There are no runs in {runs_folder()}. Start one with: jaxhpc submit")


def logs(
    word: options.RunWord,
    task: Annotated[
        int | None, typer.Option(metavar="N", help="Only this task. They are numbered from 0.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until it has ended.")] = False,
    earlier: Annotated[bool, typer.Option("--earlier", help="Also the logs from before a retry.")] = False,
) -> None:
    """Print what a run's tasks have printed."""
    from jaxhpc.records import find_run
    from jaxhpc.submission.following import read_logs

    run, last = find_run(word), None
    several = earlier or (task is None and run.description.tasks > 1)
    for label, piece in read_logs(run, task, follow, earlier):
        if label != last and (several or "rank" in label):
            sys.stdout.buffer.write(f"{'' if last is None else chr(10)}==> {label} <==\n".encode())
        last = label
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()
    if last is None:
        print(f"jaxhpc: there is no log yet. To see why: jaxhpc status {run.name}", file=sys.stderr)


def wait(word: options.RunWord, as_json: options.Json = False) -> None:
    """Wait until no task is pending or running. The status is 0 only if every task completed."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from jaxhpc.cli import tables
    from jaxhpc.records import find_run
    from jaxhpc.schedulers.states import ACTIVE
    from jaxhpc.submission.following import watch
    from jaxhpc.submission.status import run_state

    run, console, show = find_run(word), Console(stderr=True), each_change()
    columns = (
        BarColumn(30),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    try:
        with Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty()) as bar:
            line = bar.add_task("", total=run.description.tasks)
            for tasks in watch(run):
                bar.update(
                    line,
                    completed=sum(task.state not in ACTIVE for task in tasks),
                    description=tables.summary(tasks),
                )
                if not sys.stderr.isatty() and run_state(tasks) in ACTIVE:
                    show(tables.summary(tasks))
    except KeyboardInterrupt:
        print(f"jaxhpc: the run goes on. To stop it: jaxhpc cancel {run.name}", file=sys.stderr)
        raise
    if as_json:
        print(json.dumps(tables.as_json(run, tasks)))
    elif len(tasks) <= 50:
        tables.print_status(run, tasks)
    else:
        print(f"{run.name}: {tables.summary(tasks)}")
        tables.print_reasons(tasks)
    raise typer.Exit(0 if run_state(tasks) == "completed" else 1)


def cancel(word: options.RunWord) -> None:
    """Cancel the tasks that have not ended. Their logs and outputs stay."""
    from jaxhpc.records import find_run
    from jaxhpc.submission import submit as submission

    run = find_run(word)
    stopped = submission.cancel(run)
    print(
        f"Cancelled {counted(stopped, 'task')} of {run.name}."
        if stopped
        else f"{run.name} had already ended."
    )


def evict(word: options.RunWord) -> None:
    """Evict a run's running tasks, to see that they resume."""
    from jaxhpc.records import find_run
    from jaxhpc.submission import submit as submission

    run = find_run(word)
    if not (evicted := submission.evict(run)):
        raise JaxhpcError(f"No task of {run.name} is running, so none was evicted.")
    print(f"Evicted {counted(evicted, 'task')} of {run.name}, to run again.")
