"""Runs one target behind node start-up."""

import json
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from jaxhpc._util.environment import ARGUMENTS, OUTPUT
from jaxhpc._util.text import printable
from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.model.verdict import Cause, Verdict
from jaxhpc.node.packages import in_environment
from jaxhpc.node.supervisor import Child, Environment, Supervisor, WorkProcess
from jaxhpc.runtime.startup import Changes, Node, start_up
from jaxhpc.targets import commands
from jaxhpc.targets.target import Target

_LONGEST_ARGUMENTS = 50_000
CheckNode = Callable[[int | None], tuple[Node, Changes] | Verdict]


class TargetRun(Struct, frozen=True):
    """A target, and all that it is given."""

    target: Target
    gpus: int | None
    output: Path
    parameters: Mapping[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()
    series: Sequence[str] = ()
    """The stems of the notebooks whose reports link to each other."""
    environment: Environment = field(default_factory=Environment)
    is_frozen: bool = False
    """The current folder is the live project, so Python must not import from it."""
    with_own_copy: Callable[[str], str] = str
    """Leads an argument that names a frozen file to the task's copy."""
    in_environment: Callable[[Sequence[str]], tuple[list[str], str]] = in_environment
    """Returns a command as it is started, and its PATH."""
    before_command: Callable[[Sequence[str], str], Verdict | None] = lambda _, __: None
    """Is given a command and its PATH, and returns a verdict if it must not start."""
    quiet: bool = False
    """A notebook prints one line, and leaves its output to the report."""


def check_node(gpus: int | None) -> tuple[Node, Changes] | Verdict:
    """Does node start-up, and returns a failure as a verdict."""
    try:
        return start_up(gpus)
    except BadInput:
        raise
    except JaxhpcError as error:
        return Verdict("failed", Cause.GPU, str(error), exit_code=1)


def run_target(work: TargetRun, supervisor: Supervisor, check: CheckNode = check_node) -> Verdict:
    target, rank = work.target, supervisor.context.rank
    if isinstance(checked := check(work.gpus if target.checks_gpus else 0), Verdict):
        return checked
    node, changes = checked
    assigned = f"; assigned GPUs: {', '.join(node.assigned)}" if node.assigned else ""
    if target.checks_gpus and not (work.quiet and target.is_notebook):
        print(printable(f"jaxhpc: running {target.name} with {node}{assigned}"), flush=True)
    work.output.mkdir(parents=True, exist_ok=True)
    output = str(work.output.absolute())
    environment = work.environment.with_changes(changes | {OUTPUT: output, ARGUMENTS: _as_typed(work)})

    def filled(text: str) -> str:
        return work.with_own_copy(commands.with_output(text, output))

    parameters = {name: filled(value) for name, value in work.parameters.items()}
    options, arguments = target.options(parameters), list(map(filled, work.arguments))
    if target.command:
        words = list(map(work.with_own_copy, target.command_line(target.command, parameters, output)))
        words, path = work.in_environment([*words, *arguments])
        environment = environment.with_changes({"PATH": path, "PYTHONUNBUFFERED": "1"})
        runs_in: WorkProcess = "process" if commands.is_python(words) else "descendant"
        words = commands.to_start(words, work.is_frozen)
        return work.before_command(words, path) or supervisor.run(Child(words, environment, runs_in))
    # Unbuffered, so that the log of a job that is killed holds what it printed.
    python = [sys.executable, "-u"]
    if not target.is_notebook:
        if not target.checks_gpus:  # it checks them itself
            options = ["--gpus", str(work.gpus or 0)]
        program = ["-P", "-m", target.module] if target.module else ["--", str(target.path)]
        command = [*python, *program, *arguments, *options]
        verdict = supervisor.run(Child(command, environment, None if target.module else "process"))
        found_fault = verdict.cause is Cause.EXIT and verdict.exit_code == 1 and not target.checks_gpus
        return replace(verdict, cause=Cause.GPU) if found_fault else verdict

    copy = work.output / (f"rank-{rank}" if rank else "") / target.path.name
    order = {
        "source": str(target.path),
        "copy": str(copy),
        "parameters": parameters,
        "series": work.series,
        "node": node.to_json(),
        "quiet": work.quiet,
    }
    command = [*python, "-P", "-m", "jaxhpc.node.notebook.main", json.dumps(order)]
    verdict = supervisor.run(Child(command, environment, "kernel"))
    if verdict.cause is Cause.EXIT and verdict.exit_code == 1 and verdict.failed_rank is None:
        return replace(verdict, detail=_notebook_error(copy))
    return verdict


def _as_typed(work: TargetRun) -> str:
    """Returns the arguments and parameters as one line, with no path that depends on the attempt."""
    words = work.target.command.words if work.target.command else ()
    return shlex.join([*words, *work.arguments, *work.target.options(work.parameters)])[:_LONGEST_ARGUMENTS]


def _notebook_error(copy: Path) -> str:
    try:
        return str(json.loads(copy.read_bytes())["metadata"]["jaxhpc_run"]["error"] or "")
    except (OSError, ValueError, KeyError):
        return ""
