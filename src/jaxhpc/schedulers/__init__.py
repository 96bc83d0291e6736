"""Each scheduler's directives, quoting and states, behind one interface."""

import shutil
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from jaxhpc.environment import scheduler_of_job
from jaxhpc.schedulers.job import Job, Site
from jaxhpc.schedulers.pool import Machine
from jaxhpc.schedulers.states import Batch, BatchStates, Place, TaskState
from jaxhpc.schedulers.tools import SchedulerError, run_tool

NAMES = ("local", "htcondor", "slurm")


class Scheduler(Protocol):
    """What each scheduler's package provides. A call that gets no answer raises SchedulerError."""

    SUFFIX: str
    """The ending of its job files."""
    SUBMIT: str
    """The command that submits one by hand."""
    DIRECTIVES: Sequence[str]
    """Those that `render` may write, which a site may drop."""

    def directive_name(self, typed: str) -> str:
        """The same for every spelling of a directive."""

    def render(self, job: Job) -> str: ...

    def machines(self, site: Site, with_gpus: bool) -> list[Machine]:
        """The machines that the site's rules allow."""

    def refuse_impossible(self, job: Job) -> None:
        """Raises if the scheduler would accept the job and then never run it."""

    def largest_array(self, job: Job) -> int: ...

    def submit(self, job_file: Path) -> str:
        """Returns the job's id."""

    def states(self, batches: Sequence[Batch], ask: bool) -> dict[str, BatchStates]:
        """By job id, in at most two calls to the scheduler. Without `ask`, in none if it keeps an event log."""

    def explain(self, ended: TaskState, log: str) -> TaskState:
        """Sharpens an ending by what the scheduler wrote at the end of the job's log."""

    def cancel(self, batch: Batch, index: int | None = None) -> None:
        """Cancels one task, or all. A job that has already ended is no error."""

    def evict(self, batch: Batch, index: int) -> None:
        """Does to a running task what a job of higher priority would."""

    # The rest are called inside a job.

    def place(self) -> Place: ...

    def requeue(self, evicted: bool) -> None:
        """Called before the process exits with the status REQUEUE, at the scheduler's bidding or its own wish."""

    def will_run_again(self, signal_number: int) -> bool:
        """Whether this signal means an eviction, and not the end of the job."""

    def limit_was_raised(self, seconds: float) -> bool:
        """Whether the job may now run for longer than it asked, as an administrator can allow."""

    def failed_rank(self) -> int | None:
        """A process of this job that has died, where the scheduler would leave the others running."""


def scheduler_named(name: str) -> Scheduler:
    return cast(Scheduler, import_module(f"jaxhpc.schedulers.{name}"))


def this_place() -> Place:
    name = scheduler_of_job()
    return scheduler_named(name).place() if name else Place()


def detect() -> str:
    """The scheduler on PATH. With both, Slurm if it answers: a Slurm site may keep HTCondor to reach a grid."""
    if not shutil.which("condor_submit"):
        return "slurm" if shutil.which("sbatch") else "local"
    try:
        run_tool("sinfo", "--noheader", seconds=10)
    except SchedulerError:
        return "htcondor"
    return "slurm"
