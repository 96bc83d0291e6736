"""Starts a run, and adds to one. Every way in comes to `submit`."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from jaxhpc._util.files import new_run_folder, runs_folder
from jaxhpc.errors import BadInput
from jaxhpc.model.site import Site
from jaxhpc.model.verdict import UNFINISHED
from jaxhpc.model.work import Code, File, Work
from jaxhpc.runs.attempts import Attempt
from jaxhpc.runs.folder import Run
from jaxhpc.runs.records import Description, SubmitOptions, SweepTable
from jaxhpc.runs.tracker import Tracker
from jaxhpc.submission.dependencies import find_dependencies
from jaxhpc.submission.freezing import check_startable, plan_freeze, warn_of_likely_mistakes, work_of
from jaxhpc.submission.plan import Part, Warn, make_parts, plan
from jaxhpc.submission.request import complete_request, declared_request
from jaxhpc.submission.retry import send_deferred
from jaxhpc.submission.send import add_attempts
from jaxhpc.submission.sites import find_site
from jaxhpc.submission.sweeps import with_sizes
from jaxhpc.targets import commands
from jaxhpc.targets.target import Target
from jaxhpc.workdir.folders import mirror_of, unmirrored
from jaxhpc.workdir.outputs import show_new_files

StoreCode = Callable[[Run], Code | None]
"""Puts what is to run into a new run's folder."""


def submit_target(
    target: Target,
    arguments: Sequence[str],
    given: SubmitOptions,
    sweep: SweepTable,
    warn: Warn,
    grows: bool = False,
) -> Run:
    """Checks a script, a notebook or a command, and submits it with its project frozen."""
    site = find_site(given.site, given.overrides)
    if target.missing_packages and site.uses_our_python:
        raise BadInput(target.missing_packages)
    target = target.as_job()
    sweep, work = with_sizes(sweep, given.sizes, given.settings), work_of(target, arguments)
    passed = sweep.passed_to(work)
    target.check(given.settings, arguments, passed.values())
    check_startable(target, site, warn)
    parameters = [] if sweep.words else [*passed.names, *given.settings]
    warn_of_likely_mistakes(target, parameters, warn)
    if set(parameters) & set(commands.placeholders(arguments)):
        warn(
            f"a script gets its arguments as typed. To fill placeholders, write: -- python {target.path} ..."
        )
    freeze = plan_freeze(work, Path.cwd(), [given.settings, *sweep.values()], warn)
    if isinstance(work, File):
        work = File(str(unmirrored(Path(work.path))), work.arguments)
    options = msgspec.structs.replace(
        given, request=given.request.over(declared_request(target)), name=given.name or target.name
    )
    return submit(work, options, site, sweep, lambda run: freeze(run.folder, "code"), warn, grows=grows)


def submit(
    work: Work,
    given: SubmitOptions,
    site: Site,
    sweep: SweepTable,
    store_code: StoreCode,
    warn: Warn,
    name: str | None = None,
    parent: Path | None = None,
    grows: bool = False,
) -> Run:
    """Makes a run with a task for each row of `sweep`, and sends its jobs.

    `name` is the run's, if not the job's. `parent` is where its folder goes, if not with the other runs.
    A run that `grows` may get more tasks.
    """
    options = msgspec.structs.replace(
        given,
        site=site.source,
        request=complete_request(given.request, site),
        isolate=site.isolate if given.isolate is None else given.isolate,
    )
    tasks, (here, submitted_by) = range(len(sweep.rows)), _origin()
    parts = make_parts(work, sweep, tasks, options, site, here, warn)
    description = Description(
        name or parts[0].job.name,
        work,
        str(here),
        len(tasks),
        time.time(),
        options.after,
        grows,
        submitted_by,
    )
    return create_run(description, parts, sweep, store_code, warn, parent)


def _origin() -> tuple[Path, tuple[str, int] | None]:
    """Returns the folder that a run is submitted from, and the task in whose working folder this process is.

    That task's folder goes when the task ends. So the new run starts from the project, and finds the task's new files.
    """
    here = Path.cwd()
    task = mirror_of(here)
    layout = task.layout() if task else None
    if not (task and layout):
        return here, None
    show_new_files(task, layout)
    return unmirrored(here) if unmirrored(here).is_dir() else Path(layout.start), (str(task.run), task.task)


def create_run(
    description: Description,
    parts: Sequence[Part],
    sweep: SweepTable,
    store_code: StoreCode,
    warn: Warn,
    parent: Path | None = None,
) -> Run:
    """Makes a run's folder, and its first attempts. Code that `store_code` returns is that of all the parts."""
    dependencies = find_dependencies(description.after)
    run = Run(new_run_folder(description.name, parent or runs_folder(), Path(description.folder)))
    try:
        with run.submitting():
            if description.grows:
                run.keep_growing()
            code = store_code(run)
            if code:
                parts = [replace(p, options=msgspec.structs.replace(p.options, code=code)) for p in parts]
            planned = plan(run, description, parts, 1, dependencies=dependencies)
            add_attempts(run, description, sweep, planned, warn)
    except BaseException:
        if not (run.folder / "run.json").exists():  # nothing has reached the scheduler
            shutil.rmtree(run.folder, ignore_errors=True)
        raise
    for failed in dependencies.failed:
        warn(
            f"{failed.name} has not completed, so {run.name} will start only after: jaxhpc retry {failed.name}"
        )
    if dependencies.growing:  # it may have stopped growing before it knew of this run
        send_deferred(run, warn)
    return run


def add_tasks(run: Run, rows: SweepTable, warn: Warn) -> Run:
    """Gives a run more tasks, with its first submission's options and code. Returns it as it is afterwards."""
    with run.submitting():
        sweep, submissions = run.sweep.joined(rows), run.submissions()
        description = msgspec.structs.replace(run.description, tasks=len(sweep.rows))
        first, tasks = submissions[0], range(run.description.tasks, description.tasks)
        parts = make_parts(
            description.work,
            sweep,
            tasks,
            run.options(first),
            run.site(first),
            Path(description.folder),
            warn,
        )
        unfinished = _unfinished_attempts(run) if first.options.max_running else []
        dependencies = find_dependencies(description.after)
        planned = plan(run, description, parts, submissions[-1].number + 1, unfinished, dependencies)
        add_attempts(Run(run.folder), description, sweep, planned, warn)
    return Run(run.folder)


def _unfinished_attempts(run: Run) -> list[Attempt]:
    tracker = Tracker(run)
    tasks = tracker.refresh(holding_lock=True)
    tracker.require_answer(f"No task was added to {run.name}")
    return [task.attempt for task in tasks if task.attempt and task.state in UNFINISHED]
