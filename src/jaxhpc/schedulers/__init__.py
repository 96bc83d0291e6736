"""Each scheduler's directives, quoting and states."""

from importlib import import_module
from typing import Protocol, cast

from jaxhpc.schedulers.job import Job

NAMES = ("local", "htcondor", "slurm")


class Scheduler(Protocol):
    """What each scheduler's package provides."""

    SUFFIX: str
    """The ending of its job files."""
    SUBMIT: str
    """The command that submits one by hand."""

    def render(self, job: Job) -> str: ...


def scheduler_named(name: str) -> Scheduler:
    return cast(Scheduler, import_module(f"jaxhpc.schedulers.{name}"))
