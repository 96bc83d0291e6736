"""HTCondor, through its command-line tools and its job event log."""

from jaxhpc.schedulers.htcondor.inside import failed_rank, limit_was_raised, place, requeue, will_run_again
from jaxhpc.schedulers.htcondor.pool import machines, refuse_impossible
from jaxhpc.schedulers.htcondor.queue import cancel, evict, explain, largest_array, states, submit
from jaxhpc.schedulers.htcondor.submit_file import render

__all__ = [
    "cancel", "evict", "explain", "failed_rank", "largest_array", "limit_was_raised", "machines", "place",
    "refuse_impossible", "render", "requeue", "states", "submit", "will_run_again",
]  # fmt: skip

SUFFIX = ".sub"
SUBMIT = "condor_submit"
