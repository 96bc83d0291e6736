"""Splits many tasks into arrays that the site accepts."""

from collections.abc import Iterator
from dataclasses import replace

from jaxhpc.errors import BadInput
from jaxhpc.schedulers import scheduler_named
from jaxhpc.schedulers.job import Job


def split_array(job: Job, tasks: int, force_array: bool = False) -> Iterator[tuple[Job, range]]:
    """Yields each job to submit, and which of the tasks it runs."""
    if job.max_running and job.max_running >= tasks:
        job = replace(job, max_running=None)
    no_arrays = job.site.scheduler == "htcondor" and job.request.spans_nodes
    if no_arrays and job.max_running:
        raise BadInput(
            "HTCondor cannot cap how many multi-node jobs run at once. Leave the cap out, or submit fewer."
        )
    largest = scheduler_named(job.site.scheduler).largest_array(job) if tasks > 1 else 1
    for first in range(0, tasks, largest):
        part = range(first, min(first + largest, tasks))
        is_array = (largest > 1 or force_array) and not no_arrays
        yield replace(job, array=len(part) if is_array else None), part
