"""`jaxhpc run`: several targets, one after another, into one folder."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from jaxhpc.errors import BadInput
from jaxhpc.files import new_run_folder, plain_name, runs_folder
from jaxhpc.messages import say
from jaxhpc.node.peers import peers_folder
from jaxhpc.node.supervisor import Ending, Supervisor
from jaxhpc.node.work import Work, run_work
from jaxhpc.schedulers import this_place
from jaxhpc.schedulers.states import REQUEUE
from jaxhpc.targets import Target


def run_series(
    targets: Sequence[tuple[Target, int | None]],
    parameters: Mapping[str, str],
    arguments: Sequence[str],
    out: Path | None,
    seconds: int | None,
    batch: bool,
) -> int:
    """Each target comes with its number of GPUs. Returns the status to exit with."""
    notebooks = [target.path.stem for target, _ in targets if target.is_notebook]
    for target, _ in targets:
        target.check(parameters, arguments)
        if target.is_notebook:
            _refuse_clash(target.path, notebooks, out)

    place, status = this_place(), 0
    name = targets[0][0].name if len(targets) == 1 else "report"
    of_job = place.job and (batch or place.ranks > 1)
    folder = out or (runs_folder() / f"{plain_name(name)}-{place.task}" if of_job else new_run_folder(name))
    supervisor = Supervisor(peers_folder(place), seconds)
    try:
        for target, gpus in targets:
            ending = run_work(Work(target, gpus, folder, parameters, arguments, notebooks), supervisor)
            code = supervisor.finish(ending, partial(_say_why, target.name))
            if batch and (code == REQUEUE or ending.runs_again):
                return code
            status |= bool(code)
            if ending.signalled or ending.runs_again:
                break
    finally:
        if notebooks and (folder / "index.html").exists():
            print(f"Report: {(folder / 'index.html').absolute()}")
        elif not (out or of_job) and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    return status


def _refuse_clash(notebook: Path, stems: Sequence[str], out: Path | None) -> None:
    if stems.count(notebook.stem) > 1:
        raise BadInput(
            f"Two notebooks are named {notebook.name}, so their reports would clash. Run each alone."
        )
    if out and (out / notebook.name).resolve() == notebook.resolve():
        raise BadInput(f"The report would overwrite {notebook} itself. Choose another --out folder.")
    if out and out.is_file():
        raise BadInput(f"--out {out} is a file. Name a folder, new or existing.")


def _say_why(name: str, ending: Ending) -> None:
    if ending.exit_code and not ending.runs_again:
        say(f"{name} failed. {ending.reason}")
