"""Submits, watches and removes HTCondor jobs."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxhpc.schedulers.htcondor.events import held, job_log
from jaxhpc.schedulers.job import Job
from jaxhpc.schedulers.states import FORGOTTEN, UNFINISHED, Batch, BatchStates, TaskState
from jaxhpc.schedulers.tools import SchedulerError, run_tool

_IDLE, _RUNNING, _HELD = "1", "2", "5"
_LOG_DELAY = 60  # how long a network file system may take to show the last event


def submit(job_file: Path) -> str:
    answer = run_tool("condor_submit", "-terse", job_file.absolute(), seconds=600)
    if not (found := re.search(r"^(\d+)\.\d+ - ", answer, re.MULTILINE)):
        raise SchedulerError(
            f"condor_submit named no job. Check condor_q before you try again. It said:\n{answer}"
        )
    return found[1]


def largest_array(job: Job) -> int:
    if job.request.spans_nodes:
        return 1  # the parallel universe would merge an array into one job
    if job.max_running:
        return 2**31 - 1  # only that many are in the queue at a time
    try:
        return int(run_tool("condor_config_val", "MAX_JOBS_PER_SUBMISSION"))
    except (SchedulerError, ValueError):
        return 20_000


def states(batches: Sequence[Batch], ask: bool) -> dict[str, BatchStates]:
    found = {batch.id: _logged(batch) for batch in batches}
    unfinished = [batch for batch in batches if _unfinished(batch, found[batch.id])]
    if ask and unfinished:
        try:
            _compare_with_queue(unfinished, found)
        except SchedulerError as error:  # the log is the main source, and stands without the schedd
            for batch in unfinished:
                found[batch.id].silence = str(error)
    return found


def _logged(batch: Batch) -> BatchStates:
    logged = job_log(batch.events).read()
    found = BatchStates(dict(logged.tasks), logged.others)
    if batch.max_running and found.others.state == "pending":
        stuck = sum(task.state == "held" for task in found.tasks.values())
        if stuck >= batch.max_running:
            reason = "Held tasks fill all of this array's places. Release or remove them, and it goes on."
            found.others = TaskState("held", reason)
        else:
            found.others = TaskState("pending", f"Only {batch.max_running} of the array may run at a time.")
    return found


def _unfinished(batch: Batch, found: BatchStates) -> list[int]:
    return [index for index in range(batch.size or 1) if found[index].state in UNFINISHED]


def _compare_with_queue(batches: Sequence[Batch], found: dict[str, BatchStates]) -> None:
    """Adds why jobs wait, and catches a log that has stopped telling the truth."""
    columns = ["ClusterId", "ProcId", "JobStatus", "LastRejMatchReason", "HoldReasonCode", "HoldReason"]
    listing = run_tool("condor_q", *(batch.id for batch in batches), "-af:t", *columns)
    queued: dict[str, dict[int, list[str]]] = {}
    for line in listing.splitlines():
        fields = line.split("\t", len(columns) - 1)
        if len(fields) == len(columns) and fields[1].isdigit():
            queued.setdefault(fields[0], {})[int(fields[1])] = fields[2:]
    for batch in batches:
        if batch.id not in queued and _is_stale(batch.events):
            known = found[batch.id] = _logged(batch)
            known.tasks.update(dict.fromkeys(_unfinished(batch, known), FORGOTTEN))
        for index, (status, rejection, code, reason) in queued.get(batch.id, {}).items():
            logged = found[batch.id][index]
            if logged.state != "pending":
                continue
            if status == _HELD:
                logged = held(reason.rstrip("."), int(code) if code.isdigit() else 0, f"{batch.id}.{index}")
            elif status == _RUNNING:
                logged = TaskState("running")
            elif status == _IDLE and not logged.reason:
                why = "It waits for a machine" + (
                    "" if rejection == "undefined" else f": {rejection.strip()}"
                )
                logged = replace(logged, reason=f"{why}. For details: condor_q -better-analyze {batch.id}")
            found[batch.id].tasks[index] = logged


def _is_stale(events: Path) -> bool:
    """Whether a job that this schedd does not list is really gone."""
    try:
        age = time.time() - events.stat().st_mtime
        with events.open(errors="replace") as file:
            submitted_from = re.search(r"alias=([^&>]+)", file.read(2000))
    except FileNotFoundError:
        return True
    # Each login node may have its own schedd, which knows nothing of another's jobs.
    return age > _LOG_DELAY and (not submitted_from or submitted_from[1] == _schedd_host())


def _schedd_host() -> str:
    """Some sites keep their schedds apart from their login nodes."""
    try:
        return run_tool("condor_config_val", "SCHEDD_HOST").strip().rpartition("@")[2].partition(":")[0]
    except SchedulerError:  # it is not defined
        return run_tool("condor_config_val", "FULL_HOSTNAME").strip()


def explain(ended: TaskState, log: str) -> TaskState:
    return ended


def cancel(batch: Batch, index: int | None = None) -> None:
    try:
        run_tool("condor_rm", batch.id if index is None else f"{batch.id}.{index}")
    except SchedulerError as error:
        if not re.search(r"not found|Couldn't find/remove|already (marked|completed)", str(error)):
            raise


def evict(batch: Batch, index: int) -> None:
    run_tool("condor_vacate_job", f"{batch.id}.{index}")
