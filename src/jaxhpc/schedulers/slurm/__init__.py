"""Slurm, through its command-line tools."""

from jaxhpc.schedulers.slurm.batch_script import DIRECTIVES, directive_name, render
from jaxhpc.schedulers.slurm.inside import failed_rank, limit_was_raised, place, requeue, will_run_again
from jaxhpc.schedulers.slurm.pool import machines, refuse_impossible
from jaxhpc.schedulers.slurm.queue import cancel, evict, explain, largest_array, states, submit

SUFFIX = ".sbatch"
SUBMIT = "sbatch"
