"""Runs one target behind node start-up."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxhpc.environment import ARGUMENTS
from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.node.startup import start_up
from jaxhpc.node.supervisor import Ending, Supervisor
from jaxhpc.targets import Target
from jaxhpc.wording import printable


@dataclass(frozen=True)
class Work:
    target: Target
    gpus: int | None
    output: Path
    parameters: Mapping[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()
    series: Sequence[str] = ()
    """The stems of the notebooks whose reports link to each other."""
    changes: Mapping[str, str | None] = field(default_factory=dict)
    """To the environment, besides start-up's."""


def run_work(work: Work, supervisor: Supervisor) -> Ending:
    target, rank = work.target, supervisor.place.rank
    try:
        node, changes = start_up(work.gpus if target.checks_gpus else 0, work.output)
    except BadInput:
        raise
    except JaxhpcError as error:
        return Ending(1, str(error), cause="gpu")
    assigned = f"; assigned GPUs: {', '.join(node.assigned)}" if node.assigned else ""
    if target.checks_gpus:
        print(printable(f"jaxhpc: running {target.name} with {node}{assigned}"), flush=True)
    work.output.mkdir(parents=True, exist_ok=True)
    options = [word for name, value in work.parameters.items() for word in (f"--{name}", value)]
    changes |= {**work.changes, ARGUMENTS: shlex.join([*work.arguments, *options])[:10_000]}
    # Unbuffered, so that the log of a job that is killed holds what it printed.
    python = [sys.executable, "-u"]
    if not target.is_notebook:
        if not target.checks_gpus:  # it checks them itself
            options = ["--gpus", str(work.gpus or 0)]
        program = ["-P", "-m", target.module] if target.module else ["--", str(target.path)]
        command = [*python, *program, *work.arguments, *options]
        ending = supervisor.run(command, changes, target.path.name or target.name)
        return replace(ending, cause="gpu") if ending.exit_code == 1 and not target.checks_gpus else ending

    copy = work.output / (f"rank-{rank}" if rank else "") / target.path.name
    order = {
        "source": str(target.path),
        "copy": str(copy),
        "parameters": work.parameters,
        "series": work.series,
    }
    command = [*python, "-P", "-m", "jaxhpc.node.notebook.main", json.dumps(order | {"node": node.to_json()})]
    ending = supervisor.run(command, changes, target.path.name)
    if ending.exit_code == 1 and ending.failed_rank is None:
        return replace(ending, reason=_notebook_error(copy) or ending.reason)
    return ending


def _notebook_error(copy: Path) -> str | None:
    try:
        return str(json.loads(copy.read_bytes())["metadata"]["jaxhpc_run"]["error"])
    except (OSError, ValueError, KeyError):
        return None
