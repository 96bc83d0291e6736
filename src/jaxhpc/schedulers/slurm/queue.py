"""Submits, watches and cancels Slurm jobs, with or without accounting."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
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
_WAITING = (
    "PENDING",
    "REQUEUED",
    "REQUEUE_FED",
    "EXPEDITING",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
)
_WHY = {
    "Resources": "It is next, and waits for resources to come free",
    "Priority": "Jobs of higher priority are ahead of it",
    "Dependency": "It waits for an earlier job to end",
    "JobArrayTaskLimit": "As many of its array as may run at a time are running",
    "BeginTime": "It was requeued or deferred, and waits for its start time",
    "PartitionNodeLimit": "It asks for more nodes than the partition allows, or than are up just now",
    "None": "It has not yet been considered",
}
# Slurm calls these pending, but no amount of waiting starts them.
_NEVER = re.compile(
    r"DependencyNeverSatisfied|PartitionTimeLimit|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|MaxMemPerLimit|QOSMin|\w+Per(Job|Node)(Limit)?$"
)
# sbatch lets these variables outrank the job file. The first would break any job; the rest may be a site's defaults.
_BREAKING = ("OUTPUT", "ERROR", "OPEN_MODE", "NO_REQUEUE", "ARRAY_INX", "WAIT")
_OUTRANKED = {
    "job-name": "JOB_NAME",
    "partition": "PARTITION",
    "account": "ACCOUNT",
    "qos": "QOS",
    "constraint": "CONSTRAINT",
    "time": "TIMELIMIT",
    "mem(-per-.pu)?": "MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU",
    "gpus|gpus-per-node|gres": "GPUS GPUS_PER_NODE GRES",
}
# What slurmstepd writes into the job's log, which outlives Slurm's own memory.
_LAST_WORDS = {
    r"oom[-_]kill|[Ee]xceeded (job |step )?memory limit": "OUT_OF_MEMORY",
    r"CANCELLED AT \S+ DUE TO TIME LIMIT": "TIMEOUT",
    r"CANCELLED AT \S+ DUE TO NODE FAILURE": "NODE_FAIL",
    r"JOB \S+ ON \S+ CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*\*\*": "CANCELLED",
}


def submit(job_file: Path) -> str:
    text = job_file.read_text(errors="replace")
    stated = (
        names.split()
        for option, names in _OUTRANKED.items()
        if re.search(f"(?m)^#SBATCH --({option})=", text)
    )
    without = [f"SBATCH_{name}" for name in chain(_BREAKING, *stated)]
    answer = run_tool("sbatch", "--parsable", job_file.absolute(), seconds=600, without=without)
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
    for job, indices, state, last in re.findall(r"(?m)^(\d+)(?:_([^|]*))?\|(\w+)[^|]*\|(.*)$", listing):
        # sacct cuts a long list short with "...", and what stands just before that is not whole.
        whole = re.sub(r"%.*|[^,]*\.\.\..*", "", indices) if indices else "0"
        for first, end, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", whole) if job in wanted else ():
            yield from (
                (job, i, state, last) for i in range(int(first), int(end or first) + 1, int(step or 1))
            )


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
    return TaskState("pending", f"{_WHY.get(reason, 'It waits')} ({reason}).".replace(" (None)", ""))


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
