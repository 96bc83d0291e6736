"""Finds the cause of a failure in the log, and puts a verdict into words with its next step. No other module does."""

import math
import re
import signal
from pathlib import PurePath

from msgspec.structs import replace

from jaxhpc._util.processes import describe_exit
from jaxhpc._util.text import duration
from jaxhpc.model.request import Request
from jaxhpc.model.verdict import Cause, Verdict
from jaxhpc.model.work import Command, File, Function, Work
from jaxhpc.schedulers.shell import SETUP_FAILED
from jaxhpc.targets.hints import BARE_INITIALIZE, NO_GPU_BACKEND
from jaxhpc.workdir.folders import with_project_paths

_FULL_DISK = r"No space left|[Qq]uota exceeded"
# As argparse, Click and Typer, tyro, absl, Fire and Hydra say it.
_UNKNOWN_OPTION = (
    r"error: unrecognized arguments|No such option|Unrecognized options:|Unknown command line flag"
    r"|Could not consume arg|Could not override '"
)
# RESOURCE_EXHAUSTED alone says little. TensorStore gives it for a full disk, and XLA for the host's memory too.
_FULL_HOST = (
    r"MemoryError|Out of memory allocating \d|Out of host memory|GPU_HOST_MEMORY_LIMIT_GB"
    r"|Failed to allocate .*(pinned host|host memory|host offloading)"
)
_FULL_GPU = (
    r"Out of memory while trying to allocate|Failed to allocate request for|CUDA_ERROR_OUT_OF_MEMORY"
    r"|ran out of memory trying to instantiate"
)
_AUTOTUNING = r"All configs failed|Failed to get configs for|Autotuning failed|Failed to determine best cudnn"
_SIGNS = {
    _FULL_DISK: Cause.DISK,
    _FULL_HOST: Cause.MEMORY,
    _FULL_GPU: Cause.GPU_MEMORY,
    _UNKNOWN_OPTION: Cause.ARGUMENTS,
    r"coordinator_address should be defined|KeyError: 'SLURM_": Cause.BARE_INITIALIZE,
    r"Unknown backend:? '?(gpu|cuda)": Cause.NO_GPU_BACKEND,
    r"FileNotFoundError": Cause.MISSING_FILE,
    r"python[\d.]*\W*: (No such file|(command )?not found)|No module named '?jaxhpc": Cause.MISSING_PYTHON,
}
# The frames and the exception's own line. A long traceback's first line may lie before the tail that was read.
_TRACEBACK = r"(?m)^(?:Traceback \(most recent call last\):\n)?(?:  File .*\n(?:  .*\n)*)+\S.*"
_WRONG_OPTION = (
    rf"{_UNKNOWN_OPTION}|error: (?:argument |the following arguments)|Flags parsing error:"
    r"|(?:(?<=Error: )|(?<=│ ))(?:Invalid value for|Missing option)"  # any program may log these words
)
_OPTION_ERROR = rf"(?m)^(?:│ )?([^\n│]*?(?:{_WRONG_OPTION}).*?) *│?$"  # some libraries draw a box round it
_LAST_WORDS = 600  # characters
_EVENTS = {
    Cause.SUBMITTING: "It is being submitted.",
    Cause.EVICTED: "It was evicted, and waits to run again.",
    Cause.REQUEUED: "It saved its state and left, and waits to run again.",
    Cause.NO_ANSWER: "The scheduler did not answer, so this is the last that is known.",
    Cause.UNCONFIRMED: "It has ended. Its record or its result has not appeared on this machine yet.",
    Cause.BEHIND_HELD: "To keep to --max-running it waits for the run's earlier tasks, and some of those are held.",
    Cause.IN_PACK: "Its job is running, and it waits for its turn.",
    Cause.PACK_ENDED: "Its job reached a limit of time or memory before this task's turn.",
    Cause.MEMORY: "It ran out of memory.",
    Cause.COULD_NOT_START: "It could not start:",
    Cause.SETUP: "This set-up line failed:",
    Cause.STALLED: "It was stopped by --stall.",
    Cause.NO_RESULT: "The function exited without returning a result. Remove its sys.exit.",
    Cause.RUN_DELETED: "Its run folder was deleted, so it was stopped.",
    Cause.NOT_REQUEUED: "It left in order to run again, but could not be requeued.",
    Cause.NOT_RUN: "Its job exited with status 0, but the work did not run to its end.",
    Cause.CANCELLED: "It was cancelled.",
}
_OF_AN_EARLIER_RUN = {
    Cause.AFTER: "It waits for {} to complete.",
    Cause.AFTER_HELD: "It waits for {}, which is held.",
    Cause.AFTER_FAILED: "It did not start, because a task of {} failed or was cancelled.",
}
# These are said only if there is no detail, which would say it better.
_EVENTS_WITHOUT_DETAIL = {
    Cause.NOT_SUBMITTED: "Its submission was cut short, or never made.",
    Cause.FORGOTTEN: "It has left the queue, and the scheduler keeps no record of how.",
}
_NEXT_STEPS = {
    Cause.GPU: "For details: jaxhpc logs {run}. When it is fixed: {retry}",
    Cause.GPU_MEMORY: (
        "The GPU ran out of memory. jaxhpc preflight shows what takes it, and what would help. "
        "After a change, such as a smaller batch: {retry} --fresh-code{larger_gpu}"
    ),
    Cause.DISK: "The disk or your quota is full. Free some space, then: {retry}",
    Cause.ARGUMENTS: (
        "Submit a new run with the options that it takes, since a retry keeps the old ones. A flag goes after --."
    ),
    Cause.MISSING_FILE: (
        "Its relative paths start at {folder}. Put the file in place and {retry}, or submit from the folder that it "
        "expects."
    ),
    Cause.MISSING_PYTHON: (
        "The node cannot find your Python with jaxhpc. Install it on a disk that the nodes see, or in the image, "
        "then: {retry}"
    ),
    Cause.BARE_INITIALIZE: f"{BARE_INITIALIZE} Then: {{retry}} --fresh-code",
    Cause.NO_GPU_BACKEND: f"{NO_GPU_BACKEND} Then: {{retry}} --fresh-code",
    Cause.STOPPED_BY_GUARD: "To submit it again, with other options if need be: {retry}",
    Cause.SETUP: "Fix the line in the site's profile, then: {retry}",
    Cause.NOT_REQUEUED: "To go on from its last checkpoint: {retry}",
    Cause.NOT_SUBMITTED: "To submit it, with other options if need be: {retry}",
    Cause.NOT_RUN: "Check the profile's 'setup' and 'prefix', which may have ended the job early. Then: {retry}",
    Cause.PACK_ENDED: "To run it: {retry}",
    Cause.AFTER_HELD: "To see why: jaxhpc status {detail}. To replace the jobs of both runs: {retry}",
    Cause.AFTER_FAILED: "To see why: jaxhpc status {detail}. A retry of either run brings back both: {retry}",
    Cause.BEHIND_HELD: "Release or cancel those, or replace them all: {retry}",
    Cause.MEMORY: "Ask for more memory: {retry} --mem {more_memory}",
    Cause.TIME: "Ask for more time: {retry} --time {more_minutes}m",
    Cause.STALLED: (
        "The stacks are in its log: jaxhpc logs {run} --task N. To try again: {retry}. "
        "If the pause was normal, give that a longer --stall."
    ),
}
_TIME_WAS_WASTED = "More time may not help. First fix what the warning names, then: {retry} --fresh-code"
_FUNCTION = "The function's process"
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
_ASSUMED_SECONDS, _ASSUMED_MEMORY_MB = 12 * 3600, 4096
_COMMON_GPU_GB = (40, 80, 141)


def diagnose(verdict: Verdict, log: str) -> Verdict:
    if verdict.cause is Cause.COULD_NOT_START and re.search(_FULL_DISK, log[-_LAST_WORDS:]):
        return replace(verdict, cause=Cause.DISK)
    if verdict.state != "failed" or verdict.cause not in (Cause.EXIT, Cause.FORGOTTEN):
        return verdict
    if line := re.search(rf"(?m)^jaxhpc: {re.escape(SETUP_FAILED)}(.*)", log):
        return replace(verdict, cause=Cause.SETUP, detail=line[1])
    log = with_project_paths(log)
    error = next(reversed(re.findall(_TRACEBACK, log) or re.findall(_OPTION_ERROR, log)), "")
    if re.search(_AUTOTUNING, error) and not re.search(_FULL_GPU, error):  # its reasons are on later lines
        reason = re.search(rf"\n.*({_FULL_GPU}).*", log.rpartition(error)[2])
        error += reason[0] if reason else ""
    was_killed = (verdict.exit_code or 0) < 0  # then nothing that it printed is the cause
    evidence = "" if was_killed else error or log[-_LAST_WORDS:]
    cause = next((cause for sign, cause in _SIGNS.items() if re.search(sign, evidence)), verdict.cause)
    detail = verdict.detail if error in verdict.detail else f"{verdict.detail}\n{error}".strip("\n")
    return replace(verdict, cause=cause, detail=detail)


def subject_of(work: Work) -> str:
    if isinstance(work, Function):
        return _FUNCTION
    if isinstance(work, Command):
        return "The command"
    return PurePath(work.path).name if isinstance(work, File) else work.name


def describe(verdict: Verdict, subject: str = "It") -> str:
    """Says what happened. `subject` is what to call the program."""
    if verdict.cause in _OF_AN_EARLIER_RUN:
        return _OF_AN_EARLIER_RUN[verdict.cause].format(verdict.detail)
    parts = [part for part in (_event(verdict, subject), verdict.detail) if part]
    text = ("\n" if "\n" in verdict.detail else " ").join(parts)
    names_no_rank = (
        verdict.failed_rank is None or verdict.cause is Cause.STALLED
    )  # a stall's detail does that
    return text if names_no_rank else f"Rank {verdict.failed_rank} failed: {text}"


def _event(verdict: Verdict, subject: str) -> str:
    cause, code = verdict.cause, verdict.exit_code
    if cause is Cause.TIME:
        limit = f" of {duration(verdict.limit_seconds)}" if verdict.limit_seconds else ""
        return f"It reached its time limit{limit}."
    if cause is Cause.SIGNALLED:
        return f"It was told to stop before its end, and {describe_exit(code or 0)}."
    if cause in _EVENTS:
        return _EVENTS[cause]
    if cause in _EVENTS_WITHOUT_DETAIL:
        return "" if verdict.detail else _EVENTS_WITHOUT_DETAIL[cause]
    return f"{subject} {describe_exit(code)}." if code and not (verdict.detail and code == 1) else ""


def _was_killed(verdict: Verdict) -> bool:
    return verdict.cause is Cause.EXIT and verdict.exit_code in _KILLED


def next_step(
    verdict: Verdict,
    request: Request,
    run: str,
    folder: str,
    is_pickled: bool = False,
    wasted_time: bool = False,
    gpu_mb: int | None = None,
) -> str:
    """Says what to do after a verdict.

    `folder` is where the task started, and `gpu_mb` the size of its GPU. A retry cannot change work that `is_pickled`.
    """
    if verdict.state not in ("failed", "held"):
        return ""
    if verdict.cause is Cause.TIME and wasted_time and not is_pickled:
        step = _TIME_WAS_WASTED
    elif verdict.cause in _NEXT_STEPS:
        step = _NEXT_STEPS[verdict.cause]
    elif _was_killed(verdict):
        step = "If nobody killed it, it probably ran out of memory: {retry} --mem {more_memory}"
    elif verdict.state == "held":
        step = "To replace it with a new job: {retry}"
    elif is_pickled:
        step = "Read its log with jaxhpc logs {run} --task N. To try again: {retry}. If you change the code, submit it anew."
    else:
        step = "Read its log with jaxhpc logs {run} --task N. When it is fixed: {retry} --fresh-code"
    twice_the_seconds = 2 * (request.seconds or _ASSUMED_SECONDS)
    return step.format(
        run=run,
        detail=verdict.detail,
        retry=f"jaxhpc retry {run}",
        folder=folder,
        larger_gpu=_larger_gpu(request, run, gpu_mb),
        more_memory=Request(memory_mb=2 * (request.memory_mb or _ASSUMED_MEMORY_MB)).memory,
        more_minutes=math.ceil(twice_the_seconds / 60),
    )


def _larger_gpu(request: Request, run: str, gpu_mb: int | None) -> str:
    """Suggests a request that the task's own GPU would not meet, if larger GPUs are common."""
    from jaxhpc.hardware.gpus import REPORTED_SHARE  # every task imports this file, and few need that table

    had = gpu_mb or request.gpu_memory_mb
    larger = [size for size in _COMMON_GPU_GB if size * 1024 * REPORTED_SHARE > (had or 0)]
    if not larger:
        return ""
    size = f"{larger[0]}G" if had else "SIZE"
    choice = "--gpu-type NAME" if request.gpu_type else f"--gpu-memory {size}"
    return f"\nOr ask for a larger GPU: jaxhpc retry {run} {choice}"


def describe_for_submitit(verdict: Verdict) -> str:
    """Describes a verdict, with the next step in the words of submitit's parameters."""
    text = describe(verdict, _FUNCTION)
    if verdict.cause is Cause.TIME:
        return f"{text} Raise timeout_min, or give the function a checkpoint method."
    if verdict.cause is Cause.MEMORY:
        return f"{text} Raise mem_gb."
    return f"{text} That often means too little memory: raise mem_gb." if _was_killed(verdict) else text
