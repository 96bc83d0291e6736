"""HTCondor, through its command-line tools and its job event log."""

from jaxhpc.schedulers.htcondor.inside import failed_rank, limit_was_raised, place, requeue, will_run_again
from jaxhpc.schedulers.htcondor.pool import machines, refuse_impossible
from jaxhpc.schedulers.htcondor.queue import cancel, evict, explain, largest_array, states, submit
from jaxhpc.schedulers.htcondor.submit_file import DIRECTIVES, directive_name, render

SUFFIX = ".sub"
SUBMIT = "condor_submit"
