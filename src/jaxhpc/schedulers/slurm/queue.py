"""Submits, watches and cancels Slurm jobs, with or without accounting."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from jaxhpc.schedulers.job import Job
from jaxhpc.schedulers.states import FORGOTTEN, Batch, BatchStates, TaskState
from jaxhpc.schedulers.tools import SchedulerError, run_tool

_ENDED = {
    "COMPLETED": TaskState("completed", exit_code=0),
    "CANCELLED": TaskState("cancelled", "It was cancelled."),
    "FAILED": TaskState("failed", "Slurm says that it failed."),
    "TIMEOUT": TaskState("failed", "It reached its time limit.", cause="time"),
    "DEADLINE": TaskState("failed", "It missed its deadline."),
    "OUT_OF_MEMORY": TaskState("failed", "It ran out of memory.", cause="memory"),
    "NODE_FAIL": TaskState("failed", "Its node failed."),
    "BOOT_FAIL": TaskState("failed", "Its node did not start."),
    "PREEMPTED": TaskState("failed", "It was preempted, and this partition does not requeue."),
}
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_WHY = {
    "Resources": "It is next, and waits for resources to come free",
    "Priority": "Jobs of higher priority are ahead of it",
    "Dependency": "It waits for an earlier job to end",
    "JobArrayTaskLimit": "As many of its array as may run at a time are running",
    "BeginTime": "It was requeued or deferred, and waits for its start time",
    "None": "It has not yet been considered",
}
# Slurm calls these pending, but no amount of waiting starts them.
_NEVER = re.compile(
    r"DependencyNeverSatisfied|Partition(Time|Node)Limit|BadConstraints|Invalid(Account|QOS)|\w+PerJob(Limit)?$"
)
# What slurmstepd writes into the job's log, which outlives Slurm's own memory.
_LAST_WORDS = {
    r"oom[-_]kill|[Ee]xceeded (job |step )?memory limit": "OUT_OF_MEMORY",
    r"CANCELLED AT \S+ DUE TO TIME LIMIT": "TIMEOUT",
    r"CANCELLED AT \S+ DUE TO NODE FAILURE": "NODE_FAIL",
    r"JOB \S+ ON \S+ CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*\*\*": "CANCELLED",
}


def submit(job_file: Path) -> str:
    answer = run_tool("sbatch", "--parsable", job_file.absolute(), seconds=600)
    if not (found := re.search(r"^(\d+)(;\S+)?$", answer, re.MULTILINE)):
        raise SchedulerError(f"sbatch named no job. Check squeue before you try again. It said:\n{answer}")
    return found[1]


def largest_array(job: Job) -> int:
    config = run_tool("scontrol", "show", "config")
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", config, re.MULTILINE)
    return max(1, min(map(int, limits), default=1001))


def states(batches: Sequence[Batch], ask: bool) -> dict[str, BatchStates]:
    found = {batch.id: BatchStates(others=FORGOTTEN) for batch in batches}
    # By user, since one id that Slurm has forgotten would be an error.
    queue = run_tool(
        "squeue",
        "--noheader",
        "--all",
        "--array",
        "--states=all",
        f"--user={os.getuid()}",
        "--format=%i|%T|%r",
    )
    for job, index, state, reason in _rows(queue, found):
        found[job].tasks[index] = _state(state, reason, job)
    if missing := [batch.id for batch in batches if len(found[batch.id].tasks) < (batch.size or 1)]:
        for job, index, state, _ in _rows(_accounting(missing), found):
            if state in _ENDED:  # accounting lags, so it is believed only about endings
                found[job].tasks.setdefault(index, _ENDED[state])
    return found


def _accounting(ids: Sequence[str]) -> str:
    options = ["--noheader", "--allocations", "--parsable2", "--format=JobID%200,State,ExitCode"]
    try:
        return run_tool("sacct", *options, f"--jobs={','.join(ids)}", seconds=20)
    except SchedulerError:
        return ""  # many clusters keep no accounts


def _rows(listing: str, wanted: dict[str, BatchStates]) -> Iterator[tuple[str, int, str, str]]:
    for job, indices, state, last in re.findall(
        r"(?m)^(\d+)(?:_\[?([\d,-]+)[^|]*)?\|(\w+)[^|]*\|(.*)$", listing
    ):
        if job in wanted:
            for span in (indices or "0").split(","):
                first, _, end = span.partition("-")
                yield from ((job, index, state, last) for index in range(int(first), int(end or first) + 1))


def _state(state: str, reason: str, job: str) -> TaskState:
    if state in _ENDED:
        return _ENDED[state]
    if state not in _WAITING:
        return TaskState("running")
    if "held" in reason.lower() or state in ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"):
        return TaskState("held", f"Slurm holds it ({reason}). To let it run: scontrol release {job}")
    if _NEVER.match(reason):
        cause = "time" if re.search("Time|Wall", reason) else None
        advice = "Ask for less time." if cause else "Change the request or the partition."
        return TaskState("held", f"Slurm will never start it as it stands ({reason}). {advice}")
    return TaskState("pending", f"{_WHY.get(reason, 'It waits')} ({reason}).")


def explain(ended: TaskState, log: str) -> TaskState:
    if ended.state == "failed" and not ended.cause:
        for pattern, state in _LAST_WORDS.items():
            # Slurm writes CANCELLED for any job that it ends, so that alone is believed only of a forgotten one.
            if re.search(pattern, log) and (state != "CANCELLED" or ended.forgotten):
                return replace(_ENDED[state], exit_code=ended.exit_code)
    return ended


def cancel(batch: Batch, index: int | None = None) -> None:
    run_tool("scancel", batch.id if index is None or batch.size is None else f"{batch.id}_{index}")


def evict(batch: Batch, index: int) -> None:
    run_tool("scontrol", "requeue", f"{batch.id}_{index}" if batch.size else batch.id)
