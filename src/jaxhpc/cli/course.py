"""Commands for the tutorials and stand-alone job files: init, run and jobfile."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxhpc.cli import options
from jaxhpc.errors import BadInput
from jaxhpc.wording import counted

if TYPE_CHECKING:
    from jaxhpc.node.supervisor import Ending


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or existing folder.")]) -> None:
    """Copy the tutorials and their job files into a folder. Nothing is overwritten."""
    from jaxhpc.course import copy_to
    from jaxhpc.schedulers.shell import quote

    copied, kept = copy_to(folder)
    left = f", and left {counted(len(kept), 'file')} already there" if kept else ""
    print(f"Copied {counted(len(copied), 'file')} into {folder}{left}.")
    print(f"Next: cd {quote(str(folder))} && jupyter lab tutorials")


def _say_why(name: str, ending: "Ending") -> None:
    if ending.exit_code and not ending.runs_again:
        print(f"jaxhpc: {name} failed. {ending.reason}", file=sys.stderr)


def run(
    context: typer.Context,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="TARGET...", help="Tutorials' names, notebooks or scripts.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Run every tutorial.")] = False,
    gpus: options.Gpus = None,
    settings: options.Settings = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where reports go. By default, a new folder under runs/."),
    ] = None,
    time: options.Time = None,
    batch: Annotated[
        bool,
        typer.Option(
            "--batch", help="For job files: name the folder after the job, so that a requeue finds it."
        ),
    ] = False,
) -> None:
    """Run notebooks or scripts here and now. A notebook leaves an HTML report."""
    from jaxhpc.course import tutorials
    from jaxhpc.files import new_run_folder, plain_name, runs_folder
    from jaxhpc.node.peers import peers_folder
    from jaxhpc.node.supervisor import Supervisor
    from jaxhpc.node.work import Work, run_work
    from jaxhpc.schedulers import this_place
    from jaxhpc.schedulers.states import REQUEUE
    from jaxhpc.submission.request import declared_request
    from jaxhpc.targets import find_target, parse_settings

    words = [*(tutorials() if everything else ()), *(words or ())]
    if not words:
        raise BadInput(
            f"Say what to run: a notebook, a script, --all, or a tutorial ({', '.join(tutorials())})."
        )
    targets = list({target.path.resolve(): target for target in map(find_target, words)}.values())
    targets = [target.as_job() if batch else target for target in targets]
    asked, parameters = options.asked_request(context), parse_settings(settings or ())
    arguments = options.script_arguments(context)
    counts = [asked.over(declared_request(target)).gpus for target in targets]
    notebooks = [target.path.stem for target in targets if target.is_notebook]
    for target in targets:
        target.check(parameters, arguments)
        if notebooks.count(target.path.stem) > 1:
            raise BadInput(
                f"Two notebooks are named {target.path.name}, so their reports would clash. Run each alone."
            )

        if out and target.is_notebook and (out / target.path.name).resolve() == target.path.resolve():
            raise BadInput(f"The report would overwrite {target.path} itself. Choose another --out folder.")

    place, status = this_place(), 0
    name = targets[0].name if len(targets) == 1 else "report"
    of_job = place.job and (batch or place.ranks > 1)
    folder = out or (runs_folder() / f"{plain_name(name)}-{place.task}" if of_job else new_run_folder(name))
    supervisor = Supervisor(peers_folder(place), asked.seconds)
    try:
        for target, count in zip(targets, counts, strict=True):
            ending = run_work(Work(target, count, folder, parameters, arguments, notebooks), supervisor)
            code = supervisor.finish(ending, partial(_say_why, target.name))
            if batch and (code == REQUEUE or ending.runs_again):
                raise typer.Exit(code)
            status |= bool(code)
            if ending.signalled or ending.runs_again:
                break
    finally:
        if notebooks and (folder / "index.html").exists():
            print(f"Report: {(folder / 'index.html').absolute()}")
        elif not (out or of_job) and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    raise typer.Exit(status)


def jobfile(
    context: typer.Context,
    word: options.TargetWord,
    site_name: options.SiteName = None,
    gpus: options.Gpus = None,
    nodes: options.Nodes = None,
    cpus: options.Cpus = None,
    mem: options.Memory = None,
    time: options.Time = None,
    gpu_memory: options.GpuMemory = None,
    gpu_type: options.GpuType = None,
    name: options.Name = None,
    settings: options.Settings = None,
) -> None:
    """Print a job file to keep, edit and submit by hand."""
    from jaxhpc.submission.jobfile import LOGS, standalone_job_file
    from jaxhpc.submission.request import complete_request
    from jaxhpc.submission.sites import find_site
    from jaxhpc.targets import find_target, parse_settings

    target, site = find_target(word).as_job(), find_site(site_name)
    asked = options.asked_request(context)
    request, parameters = complete_request(asked, site, target), parse_settings(settings or ())
    arguments = options.script_arguments(context)
    print(
        standalone_job_file(word, target, request, site, name or target.name, parameters, arguments), end=""
    )
    if site.scheduler != "local" and not Path(LOGS).is_dir():
        print(
            f"jaxhpc: the job cannot start without a folder for its log. First run: mkdir {LOGS}",
            file=sys.stderr,
        )
