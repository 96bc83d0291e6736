"""A job file that stands alone: it names no path of the machine that it was written on."""

from collections.abc import Mapping, Sequence

from jaxhpc import course
from jaxhpc.errors import BadInput
from jaxhpc.files import plain_name
from jaxhpc.schedulers import scheduler_named
from jaxhpc.schedulers.job import CardRules, Job, Request, Site, Slot
from jaxhpc.submission.sweeps import Sweep
from jaxhpc.targets import Target

LOGS = "logs"
_DEDICATED = (
    "It waits for ever in a pool with no dedicated scheduler. Check: condor_status -af DedicatedScheduler"
)


def standalone_job_file(
    word: str,
    target: Target,
    request: Request,
    site: Site,
    name: str,
    parameters: Mapping[str, str],
    arguments: Sequence[str],
    sweep: Sweep,
    max_running: int | None,
) -> str:
    """`word` is the target as it was typed."""
    for values in (parameters, *sweep.values()):
        target.check(values, arguments)
    array = len(sweep.rows) if sweep.names else None
    if array and request.spans_nodes and site.scheduler == "htcondor":
        raise BadInput(
            "HTCondor has no arrays of multi-node jobs, so one file cannot hold this sweep. Use jaxhpc submit."
        )
    if site.scheduler == "slurm" and request.gpu_memory_mb:
        raise BadInput(
            "Slurm has no directive for a card's memory. Use --gpu-type, or jaxhpc submit, which looks it up."
        )
    command = ["-m", "jaxhpc", "run", f"./{word}" if word.startswith("-") else word]
    if request.gpus is not None:
        command += ["--gpus", str(request.gpus)]
    # The tutorials' own notebooks keep no checkpoints, so their files are spared the lines for resuming.
    resumable = bool(array) or request.spans_nodes or not (target.is_notebook and word in course.tutorials())
    if resumable:
        command += ["--batch", *(["--time", f"{request.seconds}s"] if request.seconds else [])]
    for parameter, value in parameters.items():
        command += ["--set", f"{parameter}={value}"]
    command += sweep.options
    if arguments:
        command += ["--", *arguments]
    scheduler = scheduler_named(site.scheduler)
    log: list[str | Slot] = [f"{LOGS}/{plain_name(name)}-", Slot.JOB]
    task: list[str | Slot] = [*log, "_", Slot.INDEX] if array else log
    job = Job(
        name=name,
        arguments=command,
        request=request,
        site=site,
        output=[*task, "-", Slot.NODE, ".log"] if request.spans_nodes else [*task, ".log"],
        events=[*log, ".events"],
        comments=[
            f"Runs {word} on the {site.name} site. What it makes lands under runs/.",
            f"Activate your environment, go to the folder with {LOGS}/ in it, and: {scheduler.SUBMIT} FILE",
            *([_DEDICATED] if request.spans_nodes and site.scheduler == "htcondor" else []),
        ],
        array=array,
        max_running=max_running,
        supervised=resumable,
        cards=CardRules(site.cuda13_capability),
    )
    return scheduler.render(job)
