"""This machine, for when there is no cluster. Each job file runs its own small scheduler."""

from jaxhpc.schedulers.local.inside import failed_rank, limit_was_raised, place, requeue, will_run_again
from jaxhpc.schedulers.local.queue import (
    cancel,
    evict,
    explain,
    largest_array,
    machines,
    refuse_impossible,
    states,
    submit,
)
from jaxhpc.schedulers.local.script import render

__all__ = [
    "cancel", "evict", "explain", "failed_rank", "largest_array", "limit_was_raised", "machines", "place",
    "refuse_impossible", "render", "requeue", "states", "submit", "will_run_again",
]  # fmt: skip

SUFFIX = ".sh"
SUBMIT = "bash"
