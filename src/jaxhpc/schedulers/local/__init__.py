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

SUFFIX = ".sh"
SUBMIT = "bash"
DIRECTIVES = ()
directive_name = str
