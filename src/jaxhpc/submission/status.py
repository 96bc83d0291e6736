"""Puts together what each task says of itself and what the scheduler says of it."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.files import is_locked, names_in, read_tail
from jaxhpc.records import Outcome, Run, Submission, read_record, write_record
from jaxhpc.schedulers import scheduler_named
from jaxhpc.schedulers.job import fill
from jaxhpc.schedulers.states import ACTIVE, UNFINISHED, Batch, BatchStates, State, TaskState
from jaxhpc.schedulers.tools import SchedulerError
from jaxhpc.submission.advice import with_next_step

SUBMITTING = ".submitting"
_LARGEST_RESULT = 2**20
Ask = Callable[[str, Sequence[Batch]], dict[str, BatchStates]]


@dataclass(frozen=True)
class Attempt:
    """A task's latest try."""

    submission: Submission
    index: int
    batch: Batch | None
    outcomes: dict[int, Outcome]
    """By rank."""
    cancelled: bool = False
    """It was cancelled alone, and not with its run."""

    def own_ending(self) -> tuple[int, Outcome] | None:
        """The rank and outcome that settle the task without the scheduler's word."""
        failed = [(rank, o) for rank, o in self.outcomes.items() if o.state == "failed" and not o.signalled]
        if failed:
            return min(failed, key=lambda pair: pair[1].failed_rank is not None)
        ranks = self.submission.request.nodes or 1
        return (
            (0, self.outcomes[0]) if sum(o.ran_to_its_end for o in self.outcomes.values()) == ranks else None
        )

    def log(self, run: Run, rank: int) -> Path | None:
        return fill(run.log_pattern(self.submission), self.batch.id, self.index, rank) if self.batch else None


@dataclass(frozen=True)
class TaskStatus:
    number: int
    state: State
    reason: str
    parameters: dict[str, str]
    attempt: Attempt | None = None
    exit_code: int | None = None
    result: Any = None
    seconds: float | None = None
    peak_mb: int | None = None

    @property
    def seconds_so_far(self) -> float | None:
        outcome = self.attempt.outcomes.get(0) if self.attempt else None
        if outcome and outcome.state == self.state == "running":
            return max(1, round(time.time() - outcome.started))
        return self.seconds


def chosen_tasks(run: Run, tasks: list[TaskStatus], numbers: Collection[int]) -> list[TaskStatus]:
    """Those that --task names, or else all."""
    for number in numbers:
        if not 0 <= number < len(tasks):
            raise BadInput(f"{run.name} has no task {number}. Its tasks are 0 to {len(tasks) - 1}.")
    return [tasks[number] for number in sorted(set(numbers))] or tasks


def run_state(tasks: Iterable[TaskStatus]) -> State:
    present = {task.state for task in tasks}
    order: tuple[State, ...] = ("running", "pending", "held", "failed", "cancelled")
    return next((state for state in order if state in present), "completed")


def ask_now(scheduler: str, batches: Sequence[Batch]) -> dict[str, BatchStates]:
    return scheduler_named(scheduler).states(batches, ask=True)


class Tracker:
    def __init__(self, run: Run, ask: Ask = ask_now, submitting: bool | None = None) -> None:
        self.run, self._ask, self._submitting = run, ask, submitting
        self.silence = ""
        """Why the scheduler could not be asked, the last time."""
        self._tasks: dict[int, TaskStatus] = {}

    def is_active(self, batch: Batch) -> bool:
        tasks = self._tasks.values()
        return any(t.attempt and t.attempt.batch == batch and t.state in ACTIVE for t in tasks)

    def refresh(self) -> list[TaskStatus]:
        run = self.run
        submitting = is_locked(run.folder / SUBMITTING) if self._submitting is None else self._submitting
        submissions = run.submissions()
        latest = {task: (s, index) for s in submissions for index, task in enumerate(s.tasks)}
        open_tasks = [
            n
            for n in range(run.description.tasks)
            if n not in self._tasks or self._tasks[n].state != "completed"
        ]
        recorded = names_in(run.folder / "outcomes")
        attempts = {n: self._attempt(n, *latest[n], submissions, recorded) for n in open_tasks if n in latest}
        heard = self._hear(
            {a.batch: a.submission for a in attempts.values() if a.batch and not a.own_ending()}
        )

        recorded = names_in(run.folder / "outcomes")
        for number in open_tasks:
            attempt = attempts.get(number)
            told = heard[attempt.batch][attempt.index] if attempt and attempt.batch in heard else None
            # It may have ended since its outcome was read.
            if attempt and told and told.state not in UNFINISHED:
                attempt = self._attempt(number, *latest[number], submissions, recorded)
            self._tasks[number] = self._status(number, attempt, told, submitting)
        return list(self._tasks.values())

    def _attempt(
        self, task: int, submission: Submission, index: int, submissions: list[Submission], recorded: set[str]
    ) -> Attempt:
        run, job = self.run, submission.job
        first = run.outcome(task, 0) if run.outcome_name(task, 0) in recorded else None
        # A job file that was submitted by hand is known only by the outcomes that it writes.
        if first and (source := next((s for s in submissions if s.number == first.submission), None)):
            by_hand = first.job != source.job and (
                source is submission or first.started > submission.submitted
            )
            if by_hand and task in source.tasks:
                index = index if source is submission else source.tasks.index(task)
                submission, job = source, first.job
        others = range(1, submission.request.nodes or 1)
        found = {0: first} | {
            rank: run.outcome(task, rank) for rank in others if run.outcome_name(task, rank) in recorded
        }
        outcomes = {
            rank: o for rank, o in found.items() if o and (o.submission, o.job) == (submission.number, job)
        }
        cancelled = job == submission.job and run.cancel_marker_name(task, submission) in recorded
        return Attempt(submission, index, run.batch(submission, job) if job else None, outcomes, cancelled)

    def _hear(self, batches: dict[Batch, Submission]) -> dict[Batch | None, BatchStates]:
        by_scheduler = defaultdict(list)
        for batch, submission in batches.items():
            by_scheduler[submission.scheduler].append(batch)
        heard: dict[Batch | None, BatchStates] = {}
        self.silence = ""
        for scheduler, group in by_scheduler.items():
            try:
                answers = self._ask(scheduler, group)
            except SchedulerError as error:
                self.silence, answers = str(error), {}
            self.silence = next((a.silence for a in answers.values() if a.silence), self.silence)
            for batch in group:
                heard[batch] = _with_memory(batch, answers.get(batch.id))
        return heard

    def _status(
        self, number: int, attempt: Attempt | None, told: TaskState | None, submitting: bool
    ) -> TaskStatus:
        run = self.run
        parameters = run.parameters(number, attempt.submission if attempt else None)
        if attempt is None or attempt.batch is None:
            if submitting:
                return TaskStatus(number, "pending", "It is being submitted.", parameters)
            cause = (attempt and attempt.submission.error) or "Its submission was cut short, or never made."
            return TaskStatus(
                number,
                "failed",
                f"{cause}\nTo submit it, with other options if need be: jaxhpc retry {run.name}",
                parameters,
                attempt,
            )

        outcomes, rank = list(attempt.outcomes.values()), 0
        if own := attempt.own_ending():
            rank, outcome = own
            rank = rank if outcome.failed_rank is None else outcome.failed_rank
            blame = (
                f"Rank {rank} failed: "
                if attempt.submission.request.spans_nodes and outcome.failed_rank is None
                else ""
            )
            task = TaskState(
                outcome.state, outcome.reason and blame + outcome.reason, outcome.exit_code, outcome.cause
            )
        else:
            task = _scheduler_view(attempt, told)
        if task.state in ("failed", "held"):
            log = read_tail(attempt.log(run, rank) or Path())
            task = scheduler_named(attempt.submission.scheduler).explain(task, log)
            task = with_next_step(task, log, attempt.submission.request, run.name, run.description.folder)
        result, problem = _read_result(run.output(number)) if outcomes else (None, "")
        ended = task.state not in ACTIVE
        seconds = max((o.seconds for o in outcomes if o.seconds is not None), default=None)
        if seconds is None and ended and outcomes:  # killed outright, so its log is the last sign of it
            with suppress(OSError):
                seconds = max(0, (attempt.log(run, 0) or Path()).stat().st_mtime - outcomes[0].started)
        peak_mb = max((o.peak_mb for o in outcomes if o.peak_mb), default=task.peak_mb)
        reason = " ".join(filter(None, [task.reason, problem]))
        return TaskStatus(
            number,
            task.state,
            reason,
            parameters,
            attempt,
            task.exit_code,
            result,
            seconds if ended else None,
            peak_mb,
        )


_SILENT = TaskState("pending", "The scheduler did not answer, so this is the last that is known.")


def _scheduler_view(attempt: Attempt, told: TaskState | None) -> TaskState:
    submission = attempt.submission
    ended_first = told is not None and told.state in ("completed", "failed") and not told.forgotten
    with_its_run = submission.cancelled and attempt.batch and attempt.batch.id == submission.job
    if attempt.cancelled or (with_its_run and not ended_first):
        return TaskState("cancelled", "It was cancelled.")
    if told is None or told is _SILENT:
        running = any(outcome.state == "running" for outcome in attempt.outcomes.values())
        return replace(_SILENT, state="running" if running else "pending")
    completed = sum(outcome.state == "completed" for outcome in attempt.outcomes.values())
    if told.forgotten and completed == (submission.request.nodes or 1):
        return TaskState("completed", exit_code=0)
    stopped = next((outcome for outcome in attempt.outcomes.values() if outcome.state == "failed"), None)
    if stopped and told.state == "failed" and not told.cause:
        return replace(told, reason=stopped.reason, exit_code=stopped.exit_code)
    return told


def _with_memory(batch: Batch, states: BatchStates | None) -> BatchStates:
    """Notes the endings that the scheduler reports, and recalls them once it has forgotten, or is silent."""
    path = batch.events.with_suffix(".endings")
    try:
        known = {int(index): TaskState(**ending) for index, ending in read_record(path)["endings"].items()}
    except (OSError, JaxhpcError, AttributeError, LookupError, TypeError, ValueError):
        known = {}
    if states is None:
        return BatchStates(known, _SILENT)
    fresh = {
        i: task
        for i, task in states.tasks.items()
        if task.state in ("failed", "cancelled") and not task.forgotten
    }
    if not fresh.items() <= known.items():
        with suppress(OSError):
            write_record(path, {"endings": {index: asdict(task) for index, task in (known | fresh).items()}})
    recalled = {index: task for index, task in known.items() if states[index].forgotten}
    return BatchStates(states.tasks | recalled, states.others)


def _read_result(output: Path) -> tuple[Any, str]:
    try:
        with (output / "result.json").open("rb") as file:
            data = file.read(_LARGEST_RESULT + 1)
    except OSError:
        return None, ""
    if len(data) > _LARGEST_RESULT:
        return None, "Its result.json is over 1 MB, so it is not shown."
    try:
        return json.loads(data, parse_constant=str), ""  # NaN is not JSON, so it becomes text
    except (ValueError, RecursionError) as error:
        return None, f"Its result.json is not JSON: {error}."
