"""Writes a job as an HTCondor submit file."""

from jaxhpc.environment import SIMULATE
from jaxhpc.schedulers import shell
from jaxhpc.schedulers.htcondor import quoting
from jaxhpc.schedulers.job import Job

Lines = dict[str, object]

# Some sites ban `getenv = true`, and without it a job has not even a HOME.
PASSED_ON = ("HOME", "USER", "PATH", "LANG", "LD_LIBRARY_PATH", "JAXHPC_RUNS", SIMULATE)

_ACTIVE_ENVIRONMENT = """\
# Python comes from the venv or conda environment that is active when you submit.
conda = $ENV(CONDA_PREFIX:)
env_dir = $ENV(VIRTUAL_ENV:$(conda))
inactive = "$(env_dir)" == ""
if $INT(inactive)
  error : Activate the environment that holds jaxhpc, then submit again.
endif"""


def render(job: Job) -> str:
    sections = {
        "What to run. The nodes see your files, so nothing is copied.": _program(job),
        "What it needs.": _resources(job),
        "Where its output goes, and HTCondor's account of what happened to it.": _logs(job),
    }
    site = job.site
    replaced = {name.lower() for name in (*site.drop, *site.add)}
    blocks = ["\n".join(shell.comment_lines(job))]
    if not (job.python or _needs_shell(job)):
        blocks.append(_ACTIVE_ENVIRONMENT)
    for title, lines in sections.items():
        blocks.append(_block(title, {k: v for k, v in lines.items() if k.lower() not in replaced}))
    if site.add:
        blocks.append(_block("The site's own lines.", dict(site.add)))
    return "\n\n".join(filter(None, [*blocks, "queue"])) + "\n"


def _block(title: str, lines: Lines) -> str:
    text = [f"# {title}"]
    for name, value in lines.items():
        if value is not None:
            value = str(value).lower() if isinstance(value, bool) else value
            text.append(shell.one_line(f"{name} = {value}", f"The submit line {name!r}"))
    return "\n".join(text)


def _needs_shell(job: Job) -> bool:
    site = job.site
    return bool(site.setup or site.prefix or site.python) or any(
        shell.quote(word).startswith("$'") for word in job.arguments
    )


def _program(job: Job) -> Lines:
    if _needs_shell(job):
        # Without exec, signals would stop at the shell.
        script = [*shell.setup_lines(job.site.setup), f"exec {shell.join(shell.command(job))}"]
        executable, arguments = "/bin/bash", ["-c", "; ".join(script)]
    else:
        executable = (
            quoting.bare(job.python, "The interpreter's path") if job.python else "$(env_dir)/bin/python"
        )
        arguments = list(job.arguments)
    return {
        "batch_name": quoting.bare(job.name, "The job's name"),
        "executable": executable,
        "arguments": quoting.arguments(arguments),
        "initialdir": quoting.bare(str(job.folder), "The current folder") if job.folder else None,
        "getenv": ", ".join(PASSED_ON),
        "transfer_executable": False,
        "should_transfer_files": "NO",
    }


def _resources(job: Job) -> Lines:
    request, site = job.request, job.site
    lines: Lines = {"accounting_group": quoting.bare(site.account, "The account") if site.account else None}
    if request.spans_nodes:
        lines |= {"universe": "parallel", "machine_count": request.nodes}
    requirements = [site.requirements]
    if request.gpus:
        lines["request_gpus"] = request.gpus
        if site.gpu_request == "+request_gpus":  # alone, the site's form gets no GPU from a standard pool
            lines["+request_gpus"] = request.gpus
        requirements.append(site.gpu_requirements)
        if site.gpu_attributes == "flat":
            requirements += card_conditions(job, "CUDA")
        else:
            lines["require_gpus"] = " && ".join(card_conditions(job, "")) or None
    conditions = [condition for condition in requirements if condition]
    return lines | {
        "requirements": " && ".join(f"({condition})" for condition in conditions) or None,
        "request_cpus": request.cpus,
        "request_memory": request.memory,
        "allowed_job_duration": request.seconds,
    }


def card_conditions(job: Job, prefix: str) -> list[str]:
    return [f"{prefix}Capability >= {job.min_capability}"] if job.min_capability else []


def _logs(job: Job) -> Lines:
    output = quoting.bare(job.output, "The log's path")
    return {
        "output": output,
        "error": output,
        "erase_output_and_error_on_restart": False,
        "log": quoting.bare(job.events, "The log's path"),
    }
