"""Reads jobs' states from an event log, which costs the schedd nothing."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from jaxhpc.processes import describe_exit
from jaxhpc.schedulers.event_log import EventLog
from jaxhpc.schedulers.states import REQUEUE, BatchStates, Cause, TaskState

_HEADER = re.compile(r"^(\d{3}) \((\d+)\.(-?\d+)\.(\d+)\).*\n?", re.MULTILINE)
_WAITS = {
    "004": "It was evicted, and waits to run again.",
    "007": "Its machine failed, and it waits to run again.",
    "013": "",
    "024": "Its machine was lost, and it waits to run again.",
}
_TIME_HOLDS, _LIMIT_HOLD = (46, 47), 34  # the last is for memory or for disk
_MORE_DISK = 'Ask for more scratch space: request_disk = "20G" under [add] in a site profile, or htcondor_disk in submitit.'
_ADVICE = {
    6: "Check that the interpreter's path exists on the nodes.",
    7: "Check that the log's folder exists on the nodes, and can be written.",
    14: "Check that the nodes can reach the folder that you submitted from.",
}


class JobLog(EventLog):
    END_OF_EVENT = b"\n...\n"
    failed_node: int | None = None
    """In the parallel universe, the first node to fail since the job last started."""
    _node_failure: TaskState | None = None

    def apply(self, event: str) -> None:
        header = _HEADER.search(event)
        if not header:
            return
        code, cluster, index, node = header[1], header[2].lstrip("0"), int(header[3]), int(header[4])
        body, before = event[header.end() :], self.states[index]
        if code == "035" or (code == "000" and index in self.states.tasks):  # an earlier pool used this id
            self.states = BatchStates()
        elif code == "036":
            self.states.others = TaskState("cancelled", "It was cancelled before it started.")
        elif code == "037":
            self.states.others = TaskState("held", f"HTCondor has paused the array: {' '.join(body.split())}")
        elif code == "038":
            self.states.others = TaskState("pending")
        if code == "000":
            self.states.tasks[index] = TaskState("pending")
        elif code == "006" and (memory := re.search(r"(\d+)\s+-\s+MemoryUsage", body)):
            self.states.tasks[index] = replace(before, peak_mb=int(memory[1]))
        elif code == "015":
            ending = _ending(body)
            if ending.exit_code not in (0, REQUEUE) and self.failed_node is None:
                self.failed_node = node
                self._node_failure = replace(ending, reason=ending.reason.replace("It", f"Node {node}", 1))
        elif after := self._next_state(code, body, f"{cluster}.{index}", before):
            self.states.tasks[index] = replace(after, peak_mb=before.peak_mb)

    def _next_state(self, code: str, body: str, job: str, before: TaskState) -> TaskState | None:
        if code in ("001", "014"):
            if before.state != "running":
                self.failed_node = self._node_failure = None
            return TaskState("running")
        if code == "005":  # this gives only node 0's ending
            return self._node_failure or _ending(body)
        if code == "009":
            return TaskState("cancelled", f"It was removed from the queue: {_first_line(body)}.")
        if code == "012":
            return _hold(body, job)
        why = re.search(r"Reason: (.*\S)", body)  # from version 24 on, also of a job that failed to start
        if code in _WAITS and (
            code == "013" or before.state == "running" or (why and before.state == "pending")
        ):
            return TaskState("pending", _WAITS[code] + (f" HTCondor says: {why[1]}" if why else ""))
        return None


@cache
def job_log(path: Path) -> JobLog:
    return JobLog(path)


def _first_line(body: str) -> str:
    return body.strip().partition("\n")[0].rstrip(". ")


def _ending(body: str) -> TaskState:
    found = re.search(r"\((signal|return value) (\d+)\)", body)
    code = (-1 if found[1] == "signal" else 1) * int(found[2]) if found else 1
    return (
        TaskState("failed", f"It {describe_exit(code)}.", code)
        if code
        else TaskState("completed", exit_code=0)
    )


def _hold(body: str, job: str) -> TaskState:
    found = re.search(r"Code (\d+) Subcode", body)
    return held(_first_line(body), int(found[1]) if found else 0, job)


def held(reason: str, code: int, job: str) -> TaskState:
    # Each site has its own code for its memory policy, so the words are read too.
    cause: Cause | None = None
    if re.search(r"disk (usage|limit)|request_?disk|scratch", reason, re.IGNORECASE) and code not in _ADVICE:
        return TaskState("held", f"HTCondor holds it: {reason}. {_MORE_DISK}")
    if code == _LIMIT_HOLD or re.search(r"memory (usage|limit)|request_?memory", reason, re.IGNORECASE):
        cause = "memory"
    elif code in _TIME_HOLDS:
        cause = "time"
    advice = "" if cause else " " + _ADVICE.get(code, f"To let it run: condor_release {job}")
    return TaskState("held", f"HTCondor holds it: {reason}.{advice}", cause=cause)
