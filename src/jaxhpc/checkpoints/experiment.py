"""The experiment that made a checkpoint, and the refusal to resume it as another one."""

import os
import re
import socket
import sys
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from jaxhpc._util.environment import ARGUMENTS, CODE, OUTPUT, RESUME, is_on
from jaxhpc._util.messages import say
from jaxhpc._util.text import listed
from jaxhpc.checkpoints import callers, settings
from jaxhpc.checkpoints.checksums import Damaged
from jaxhpc.checkpoints.removing import EXPERIMENT_FILE
from jaxhpc.checkpoints.sources import Sources, digest
from jaxhpc.checkpoints.writers import hydra_job, hydra_sources, last_writer, task_of_run
from jaxhpc.errors import BadInput
from jaxhpc.runtime.signals import REQUEUE_FILE
from jaxhpc.schedulers.current import job_context

Arguments = dict[str, str] | None


class _Call(NamedTuple):
    """One use of a Checkpointer, among those of a process."""

    values: dict[str, str]
    cells_run: int = 0
    """In a notebook, how many cells had run by then."""

    @property
    def digest(self) -> str:
        return digest(str(sorted(self.values.items())))


_last_calls: dict[Path, _Call] = {}
"""For each folder that this process has trained in."""


class StoredExperiment(Struct):
    """What a step stores about its experiment. None is for what is not known."""

    arguments: Arguments = None
    """What the program got: its command line, Hydra's overrides, or a submitted function's arguments."""
    submitted_with: Arguments = None
    """What was typed for the task. A shell script may turn it into other arguments, or into variables."""
    code: dict[str, str] = {}
    frozen_code: str | None = None
    calls: list[str] = []
    """Digests of the calls and the notebook cells that have trained it."""
    places: dict[str, str] = {}
    """Paths and names that an argument may hold, and that differ from job to job."""
    task: str = ""
    launch: str = ""
    """Differs after a requeue or a retry, and not between the programs of one shell script."""


class Experiment:
    """This process's experiment, as it is when a Checkpointer's block begins."""

    def __init__(self, folder: Path, config: dict[str, Any] | None, folder_is_default: bool) -> None:
        self._folder, self._config, self._folder_is_default = folder, config, folder_is_default
        self._is_wanted = is_on(RESUME, "resume a checkpoint of another experiment")
        frames = callers.stack()
        self._only_reads = callers.only_restores(frames[0])
        self._record = _record_of_task(folder)
        self._sources: Sources | None = None
        self._is_submitted_call = False
        self._call, self._earlier_call, self._cell = _Call({}), _last_calls.get(folder), ""
        # The differences that count only if the block calls update, and only if it does not.
        self._against_update: list[str] = []
        self._against_no_step: list[str] = []
        # A test runner's arguments and modules are not those of the experiment that it tests.
        if not any(callers.package_of(frame) in ("_pytest", "unittest") for frame in frames):
            self._add_program(frames)

    def _add_program(self, frames: list[FrameType]) -> None:
        self._sources = sources = Sources(callers.package_of(frames[0]))
        values, cells = callers.call_values(frames), _notebook_cells()
        if cells:
            self._cell = sources.add_notebook(cells)
        else:
            values["the `with` block's line"] = str(frames[0].f_lineno)
        self._call = _Call(settings.without_secrets(values), len(cells))
        self._record.calls = list(filter(None, [self._call.digest, self._cell]))
        if job := hydra_job():
            self._record.arguments = settings.by_option(job.overrides)
            sources.digests["the name of Hydra's config"], files = hydra_sources()
            for name, path in files.items():
                sources.add_config(f"the config {name}", path)
        elif call := _submitted_call(frames):
            self._record.arguments, self._is_submitted_call = settings.without_secrets(call), True
        elif not cells:
            self._record.arguments = settings.by_option(_command_line())
        sources.add_configs_among(self._record.arguments or {})

    def record_for_save(self) -> bytes:
        _last_calls[self._folder] = self._call
        if self._sources:
            self._sources.add_loaded_modules()
            self._sources.forget_outputs()
            self._record.code = self._sources.digests
        return msgspec.json.encode(self._record)

    def resume(self, step: Path, saved_config: dict[str, Any] | None) -> None:
        """Takes over the history of a step. Refuses one of another experiment, unless the user has asked for it."""
        saved = _read(step)
        if self._sources:
            self._sources.add_modules_named_in(saved.code)
        other_settings = settings.differences(saved_config, self._config)
        other_program = self._other_arguments(saved, step) + self._other_code(saved)
        if self._may_be_next_stage(saved):
            self._against_no_step = self._other_call(saved)
        else:
            other_program += self._other_call(saved)
        if self._only_reads:
            self._against_update, self._against_no_step = other_program, []
            self._refuse(other_settings, step)
        else:
            self._refuse(other_settings + other_program, step)
            _last_calls.setdefault(self._folder, self._call)
        self._record.calls = sorted({*self._record.calls, *saved.calls})

    def check_first_update(self) -> None:
        """Checks the experiment at the first update of a block that seemed only to read."""
        self._refuse(self._against_update, self._folder)

    def _refuse(self, differences: list[str], place: Path) -> None:
        if differences and self._is_wanted:
            say(f"resuming as you asked, although {listed(differences, most=20)}.")
        elif differences:
            raise BadInput(
                f"The checkpoint {place} was made with other code, arguments or settings: "
                f"{listed(differences, most=20)}. {self._ways_on()} To read it and nothing more, use jaxhpc.load."
            )

    def _ways_on(self) -> str:
        if task_of_run() and _is_in_output(self._folder):
            return "To start from step 0: jaxhpc retry --afresh. To go on from it all the same: jaxhpc retry --resume."
        resume = "jaxhpc retry --resume" if task_of_run() else f"set {RESUME}=1, and run it again"
        return (
            f"To start from step 0, move {self._folder} away, or give the Checkpointer another folder. "
            f"To go on from it all the same: {resume}."
        )

    def _is_same_task(self, saved: StoredExperiment) -> bool:
        now = self._record
        return bool(now.task) and (now.task, now.frozen_code) == (saved.task, saved.frozen_code)

    def _is_restart(self, saved: StoredExperiment) -> bool:
        """Says whether this is the same task, launched again after its training was cut short."""
        is_new_launch = self._is_same_task(saved) and self._record.launch != saved.launch
        return is_new_launch and not last_writer(self._folder).completed

    def _other_arguments(self, saved: StoredExperiment, step: Path) -> list[str]:
        now = self._record
        if not (step / EXPERIMENT_FILE).exists():
            return settings.other_than_noted(self._folder, now.arguments, now.submitted_with)
        if self._is_submitted_call and self._is_same_task(saved):
            return []  # a task has one call, though the function may have changed its arguments by now
        places = {old: now.places.get(name, old) for name, old in reversed(saved.places.items())}
        typed = _differences(saved.submitted_with, now.submitted_with, places)
        if typed or self._is_restart(saved):  # a job script may make up a port, or a name with the time in it
            return typed
        return _differences(saved.arguments, now.arguments, places)

    def _other_code(self, saved: StoredExperiment) -> list[str]:
        if not self._sources or (saved.frozen_code and self._is_restart(saved)):
            return []
        now = self._sources.digests
        return [
            f"{name} has changed" for name, before in saved.code.items() if now.get(name, before) != before
        ]

    def _other_call(self, saved: StoredExperiment) -> list[str]:
        """Returns what tells a second training in one process, or in one notebook, from the first."""
        if self._cell and saved.calls and self._cell not in saved.calls:
            return ["the cell that trains has changed"]
        earlier, now = self._earlier_call, self._call
        if not earlier or earlier.cells_run != now.cells_run:
            return []
        if self._config is not None or now.digest in saved.calls:
            return []
        before = {name: earlier.values.get(name, text) for name, text in now.values.items()}
        return settings.differences(before, now.values)

    def _may_be_next_stage(self, saved: StoredExperiment) -> bool:
        """Says whether this training may be the next stage of the saved one.

        A program that names a folder and comes back to it may be training in stages.
        """
        if not self._earlier_call or self._folder_is_default:
            return False
        # In a notebook, another cell after an interrupt is more likely the same cell, edited.
        return not self._cell or last_writer(self._folder).completed or self._is_restart(saved)

    def check_end_without_step(self) -> None:
        """Refuses another training's result.

        A block that took no step was no further stage, and its result would be the earlier training's.
        """
        if self._against_no_step and not self._is_wanted:
            raise BadInput(
                f"This training took no step, because {self._folder} holds the checkpoints of an earlier one: "
                f"{listed(self._against_no_step)}. Give each its own folder, as in "
                'Checkpointer(f"checkpoints/rate-{rate}"). To read the earlier one, use jaxhpc.load.'
            )


def _read(step: Path) -> StoredExperiment:
    try:
        return msgspec.json.decode((step / EXPERIMENT_FILE).read_bytes(), type=StoredExperiment)
    except FileNotFoundError:
        return StoredExperiment()
    except msgspec.DecodeError:
        raise Damaged(f"{EXPERIMENT_FILE} cannot be understood") from None


def _is_in_output(folder: Path) -> bool:
    return OUTPUT in os.environ and folder.resolve().is_relative_to(Path(os.environ[OUTPUT]).resolve())


def _record_of_task(folder: Path) -> StoredExperiment:
    context, task = job_context(), task_of_run()
    record = StoredExperiment(task=context.task, launch=f"{context.task} {context.restarts}")
    if task:  # its path changes if the run is moved, and from node to node where no disk is shared
        record.task = "the task that holds this folder" if _is_in_output(folder) else task.description
        record.launch += f" {os.environ.get(REQUEUE_FILE, '')}"  # which each supervisor makes anew
    if ARGUMENTS in os.environ:
        record.submitted_with = settings.by_option(settings.words_of(os.environ[ARGUMENTS]))
    record.frozen_code = os.environ.get(CODE)
    places = {
        "output": os.environ.get(OUTPUT),
        "run": task and task.sweep,
        "start": str(Path.cwd()),
        "temporary": os.environ.get("TMPDIR"),
        "job": context.job,
        "host": socket.gethostname(),
    }
    record.places = {name: settings.as_text(place) for name, place in places.items() if place}
    return record


def _differences(before: Arguments, now: Arguments, places: dict[str, str]) -> list[str]:
    """Returns the arguments that differ by more than their job's places. `places` has the new one for each old one."""
    if before and now and places:
        old = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
        whole = re.compile(rf"(?<![^\W_])({old})(?![^\W_])")
        moved = {name: whole.sub(lambda found: places[found[0]], value) for name, value in before.items()}
        before = before | {name: value for name, value in moved.items() if value == now.get(name)}
    return settings.differences(before, now)


def _command_line() -> list[str]:
    """Returns the command line, from Python's own copy where possible, since a program may change sys.argv."""
    program = sys.argv[0] if sys.argv else ""
    if program != "-c" and program in sys.orig_argv:
        return sys.orig_argv[sys.orig_argv.index(program) + 1 :]
    return sys.argv[1:]


def _notebook_cells() -> list[str]:
    """Returns the cells that have run, if IPython is running a cell and not a script."""
    main = vars(sys.modules["__main__"])
    return list(main.get("In", ())) if "get_ipython" in main and "__file__" not in main else []


def _submitted_call(frames: list[FrameType]) -> dict[str, str] | None:
    """Describes the function that an executor's job is calling, and its arguments."""
    for frame in frames:
        if callers.package_of(frame) == "submitit" and frame.f_code.co_name == "result":
            call = frame.f_locals["self"]
            if isinstance(call, sys.modules["submitit"].helpers.DelayedSubmission):
                placed = {f"argument {number}": value for number, value in enumerate(call.args, 1)}
                return callers.described({"function": call.function, **placed, **call.kwargs})
    return None
