"""Starts a run, or runs its unfinished tasks again."""

import fcntl
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from jaxhpc.doctor import cache_check
from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.files import new_run_folder, runs_folder, write_atomically
from jaxhpc.processes import interrupts_deferred
from jaxhpc.records import Code, Description, Run, Submission
from jaxhpc.schedulers import scheduler_named
from jaxhpc.schedulers.job import Job, Request, Site
from jaxhpc.schedulers.tools import NoAnswer, SchedulerError
from jaxhpc.submission.arrays import split_array
from jaxhpc.submission.fitting import fit
from jaxhpc.submission.request import complete_request
from jaxhpc.submission.sites import find_site
from jaxhpc.submission.snapshot import git, plan_snapshot
from jaxhpc.submission.status import SUBMITTING, Tracker, chosen_tasks
from jaxhpc.submission.sweeps import Sweep
from jaxhpc.targets import PROGRAMS, Target
from jaxhpc.versions import installed_versions


@dataclass(frozen=True)
class Choices:
    """The options that `submit` and `retry` share. What is None was not given."""

    site: str | None = None
    request: Request = field(default_factory=Request)
    name: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    max_running: int | None = None
    cache: bool = False


def submit(
    target: Target, choices: Choices, sweep: Sweep, arguments: Sequence[str], warn: Callable[[str], None]
) -> Run:
    site = find_site(choices.site)
    choices = replace(
        choices, request=complete_request(choices.request, site, target), name=choices.name or target.name
    )
    for parameters in (choices.settings, *sweep.values()):
        target.check(parameters, arguments)
    _check_syntax(target, site, warn)
    snapshot = None if target.module else plan_snapshot(target.path, Path.cwd())
    job = _fitted_job(target, choices, site, Path.cwd(), warn)
    parts = list(split_array(job, len(sweep.rows)))

    run = Run(new_run_folder(job.name))
    where = target.name if target.module else str(target.path.absolute())
    description = Description(job.name, where, list(arguments), str(Path.cwd()), len(sweep.rows), time.time())
    with _locked(run):
        try:
            code = snapshot.write(run.folder, "code") if snapshot else None
            run.create(description, sweep.names, sweep.rows)
            planned = _plan(run, parts, range(description.tasks), choices, code)
        except BaseException:
            shutil.rmtree(run.folder, ignore_errors=True)  # nothing has reached the scheduler
            raise
        _send(run, planned)
    return run


def retry(
    run: Run,
    numbers: Collection[int],
    choices: Choices,
    fresh_code: bool,
    afresh: bool,
    warn: Callable[[str], None],
) -> list[int]:
    """Returns the tasks that it submitted: those of `numbers`, or of all, that failed, were cancelled or are held."""
    with _locked(run):
        tracker, description = Tracker(run, submitting=False), run.description
        chosen = chosen_tasks(run, tracker.refresh(), numbers)
        tasks = [task for task in chosen if task.state in ("failed", "cancelled", "held")]
        if tracker.silence:
            raise SchedulerError(
                f"Nothing was retried, since it is not known what still runs. {tracker.silence}"
            )
        if not tasks:
            return []
        if not (earlier := run.submissions()):
            raise JaxhpcError(f"{run.folder} does not say what was requested. Submit it afresh.")
        own = {task.attempt.submission.number for task in tasks if task.attempt}
        last = next((submission for submission in reversed(earlier) if submission.number in own), earlier[-1])
        if swept := choices.settings.keys() & run.parameters(0, None).keys():
            raise BadInput(
                f"{', '.join(sorted(swept))} is swept in this run, so --set cannot change it. Submit a new run."
            )
        changed = [name for name, value in choices.settings.items() if last.settings.get(name) != value]
        if (
            changed
            and not afresh
            and any((run.output(task.number) / "checkpoints").is_dir() for task in tasks)
        ):
            warn(
                f"The new {', '.join(changed)} will go on from checkpoints that were made with the old. "
                "To start from step 0, cancel, and retry with --afresh."
            )
        site = find_site(choices.site or last.site)
        choices = Choices(
            request=choices.request.over(last.request),
            name=choices.name or description.name,
            cache=choices.cache or last.cache,
            settings=last.settings | choices.settings,
            max_running=choices.max_running
            or next(filter(None, (s.max_running for s in reversed(earlier))), None),
        )
        code = last.code
        if code and fresh_code:
            code = plan_snapshot(Path(description.target), Path(description.folder)).write(
                run.folder, _new_code_folder(run)
            )
        target = Target(description.name, run.folder / code.target) if code else PROGRAMS[description.target]
        if code and not target.path.is_file():
            raise JaxhpcError(
                f"The frozen code, {target.path}, is missing. To take today's, add --fresh-code."
            )
        target.check(choices.settings, description.arguments)
        if fresh_code:
            _check_syntax(target, site, warn)
        job = _fitted_job(target, choices, site, Path(description.folder), warn)
        parts, retried = list(split_array(job, len(tasks))), [task.number for task in tasks]
        # Released later, a held task would run beside its replacement.
        for attempt in (task.attempt for task in tasks if task.state == "held"):
            if attempt and attempt.batch:
                scheduler_named(attempt.submission.scheduler).cancel(attempt.batch, attempt.index)
                if attempt.batch.max_running and not tracker.is_active(attempt.batch):
                    scheduler_named(attempt.submission.scheduler).cancel(attempt.batch)
        run.make_folders()
        planned = _plan(run, parts, retried, choices, code)
        for output in filter(Path.exists, map(run.output, retried if afresh else ())):
            output.rename(f"{output}.before-{planned[0][0].number}")
        _send(run, planned)
        return retried


def _check_syntax(target: Target, site: Site, warn: Callable[[str], None]) -> None:
    if not (site.python or site.prefix):  # another Python may have other syntax
        for warning in target.check_syntax():
            warn(warning)


def _new_code_folder(run: Run) -> str:
    return next(name for number in count(2) if not (run.folder / (name := f"code-{number}")).exists())


def _fitted_job(
    target: Target, choices: Choices, site: Site, folder: Path, warn: Callable[[str], None]
) -> Job:
    job = Job(
        name=choices.name or target.name,
        arguments=(),
        request=choices.request,
        site=site,
        output=(),
        events=(),
        python=sys.executable,
        folder=folder,
        max_running=choices.max_running,
        environment={cache_check.VARIABLE: str(runs_folder() / ".cache")} if choices.cache else {},
        supervised=True,
    )
    scheduler_named(site.scheduler).refuse_impossible(job)
    job, warnings = fit(job, any_card=not target.checks_gpus)
    for warning in warnings:
        warn(warning)
    return job


@contextmanager
def _locked(run: Run) -> Iterator[None]:
    with (run.folder / SUBMITTING).open("ab") as lock:
        for tries_left in reversed(range(10)):  # `status` holds it for an instant
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not tries_left:
                    raise JaxhpcError(f"Another command is submitting {run.name} now. Wait for it.") from None
                time.sleep(0.1)
                continue
            except OSError:
                pass  # this file system has no locks
            break
        yield


def _provenance(site: Site, folder: Path) -> dict[str, Any]:
    commit = git(folder, "rev-parse", "HEAD")
    changed = commit and bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
    return {
        "versions": installed_versions(),
        "git_commit": commit and commit.strip(),
        "git_changes": changed,
        "profile": asdict(site),
    }


def _plan(
    run: Run, parts: Sequence[tuple[Job, range]], tasks: Sequence[int], choices: Choices, code: Code | None
) -> list[tuple[Submission, Job]]:
    """Records every submission before the first is made, so that no job can exist unknown to the folder."""
    site, planned = parts[0][0].site, []
    first = max((submission.number for submission in run.submissions()), default=0) + 1
    provenance = _provenance(site, Path(run.description.folder))
    for number, (job, part) in enumerate(parts, first):
        submission = Submission(
            number=number,
            tasks=[tasks[index] for index in part],
            array=bool(job.array),
            site=site.source,
            scheduler=site.scheduler,
            request=choices.request,
            settings=choices.settings,
            code=code,
            max_running=job.max_running,
            submitted=time.time(),
            provenance=provenance,
            cache=choices.cache,
        )
        scheduler = scheduler_named(site.scheduler)
        job = replace(
            job,
            arguments=["-P", "-m", "jaxhpc.node.task", str(run.folder), str(number)],
            output=run.log_pattern(submission),
            events=run.events_pattern(submission),
            comments=[f"Part of the run {run.name}. To run it again by hand: {scheduler.SUBMIT} FILE"],
        )
        scheduler.render(job)  # text that the scheduler cannot carry is refused here
        planned.append((submission, job))
    for submission, _ in planned:
        run.save_submission(submission)
    return planned


def _send(run: Run, planned: Sequence[tuple[Submission, Job]]) -> None:
    previous = None
    for submission, job in planned:
        scheduler = scheduler_named(submission.scheduler)
        suffix = "" if submission.number == 1 else f"-{submission.number}"
        job_file = run.folder / f"job{suffix}{scheduler.SUFFIX}"
        # Each part waits for the one before, so that the cap holds for the whole sweep.
        write_atomically(
            job_file, scheduler.render(replace(job, after=previous if job.max_running else None))
        )
        with interrupts_deferred():
            try:
                previous = scheduler.submit(job_file)
            except SchedulerError as error:
                run.save_submission(replace(submission, error=str(error)))
                hint = f"The job file is {job_file}. A site profile can add or drop any of its lines. "
                raise SchedulerError(
                    f"{error}\n{'' if isinstance(error, NoAnswer) else hint}"
                    f"To submit what is left, with other options if need be: jaxhpc retry {run.name}"
                ) from None
            try:
                run.save_submission(replace(submission, job=previous))
            except OSError:
                scheduler.cancel(run.batch(submission, previous))
                raise
