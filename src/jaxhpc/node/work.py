"""Runs one target here and now, behind node start-up."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from jaxhpc.errors import BadInput
from jaxhpc.node.script import describe_exit, run_script
from jaxhpc.node.startup import Node, start_up
from jaxhpc.targets import Target
from jaxhpc.versions import installed_versions

if TYPE_CHECKING:
    from jaxhpc.node.notebook import Progress


@dataclass(frozen=True)
class Work:
    target: Target
    gpus: int | None
    output: Path
    parameters: Mapping[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()
    series: Sequence[str] = ()
    """The stems of the notebooks whose reports link to each other."""


@dataclass(frozen=True)
class Ending:
    exit_code: int = 0
    reason: str = ""


class LogProgress:
    """Progress for a job's log: a line a cell, and what the cell prints."""

    def started(self, name: str, node: Node) -> None:
        assigned = f"; assigned GPUs: {', '.join(node.assigned)}" if node.assigned else ""
        print(f"jaxhpc: running {name} with {node}{assigned}", flush=True)

    def cell(self, number: int, total: int, source: str) -> None:
        self.output(f"[{number}/{total}] {source.strip().splitlines()[0][:80]}\n")

    def output(self, text: str) -> None:
        print(text, end="", flush=True)


def run_work(work: Work, progress: LogProgress) -> Ending:
    node, environment = start_up(work.gpus, work.output)
    progress.started(work.target.name, node)
    work.output.mkdir(parents=True, exist_ok=True)
    if work.target.is_notebook:
        error = _run_notebook(work, node, environment, progress)
        return Ending(1, error) if error else Ending()
    code = run_script(work.target.path, work.parameters, work.arguments, environment)
    return Ending(code, f"{work.target.path.name} {describe_exit(code)}." if code else "")


def _run_notebook(work: Work, node: Node, environment: dict[str, str], progress: "Progress") -> str | None:
    from jaxhpc.node import report  # Jupyter's libraries take a second to import, and scripts need none
    from jaxhpc.node.notebook import execute, load_notebook

    source = work.target.path
    copy = work.output / source.name
    if copy.exists() and copy.samefile(source):
        raise BadInput(f"The report would overwrite {source} itself. Choose another --out folder.")
    notebook = load_notebook(work.target, work.parameters)
    notebook.metadata[report.RECORD] = {
        "title": report.title_of(notebook, source.stem),
        "host": node.host,
        "devices": str(node),
        "simulated": node.simulated,
        "assigned": list(node.assigned),
        "versions": installed_versions(),
        "started": time.strftime("%Y-%m-%d %H:%M %Z"),
        "seconds": 0,
        "error": "It was interrupted.",
    }
    record = notebook.metadata[report.RECORD]
    # As in Jupyter, modules beside the notebook can be imported.
    paths = [str(source.parent.absolute()), environment.get("PYTHONPATH")]
    environment = {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    report.save_notebook(notebook, copy)  # a folder that cannot be written fails now, not after the work
    start = time.monotonic()
    try:
        error = execute(notebook, environment, progress, lambda: report.save_notebook(notebook, copy))
        record["error"] = error
    finally:
        record["seconds"] = time.monotonic() - start
        report.save_notebook(notebook, copy)
        report.write_pages(notebook, copy, work.series)
    return error
