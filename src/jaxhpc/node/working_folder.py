"""Gives a task its working folder as it starts, looks after it while the work runs, and takes it down at the end."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from jaxhpc._util.environment import GUARD, MIRROR, RUNS
from jaxhpc._util.files import names_in, runs_folder
from jaxhpc._util.locks import in_turn
from jaxhpc._util.text import listed
from jaxhpc.errors import JaxhpcError
from jaxhpc.model.context import JobContext
from jaxhpc.model.project import SHELL_SUFFIXES
from jaxhpc.model.verdict import Cause, Verdict
from jaxhpc.model.work import Code, Command, Function
from jaxhpc.node.identity import experiment_of, is_python, program_of, words_of
from jaxhpc.node.packages import link_for_pixi
from jaxhpc.node.supervisor import Environment
from jaxhpc.node.transferred import unpack
from jaxhpc.runs.folder import Run, runs_before
from jaxhpc.runs.records import Order
from jaxhpc.targets import commands
from jaxhpc.workdir import outputs
from jaxhpc.workdir.claims import read_list
from jaxhpc.workdir.folders import Author, Layout, Plan, TaskFolders, owner_of
from jaxhpc.workdir.mirror import Mirror, adopt
from jaxhpc.workdir.preload import Preload, find_library

_MOST_SECONDS_BETWEEN_POLLS = 10
_CLOCKS_MAY_DIFFER_BY = 300
_NO_LIBRARY = (
    "Only Python is guarded in this task. Another program sees the working folder's links, and may overwrite another "
    "task's file. "
) + (
    "Install jaxhpc again, so that pip builds its C library."
    if sys.platform == "linux"
    else "Guarding it needs Linux."
)
_LEAVES_THE_ENVIRONMENT = re.compile(r"--no-sync\b|--no-install\b|--as-is\b")
_KEEP_ENVIRONMENT = ("UV_NO_SYNC", "PIXI_NO_INSTALL")


class WorkingFolder:
    """The ranks of a task share one. The first to come makes it, and the last to go takes it down."""

    def __init__(self, run: Run, order: Order, position: int, context: JobContext, was_sent: bool) -> None:
        """With `was_sent`, the node cannot see the project, and the scheduler has filled the mirror."""
        self._run, self._order, self._context, self.was_sent = run, order, context, was_sent
        self._folders = run.task_folders(order.tasks[position])
        self._code = order.code or Code(None, ())
        self._words, self._is_python = words_of(order, position), is_python(order)
        self._owner = owner_of(order.submission, context.job, context.start)
        self._layout: Layout | None = None
        self._mirror: Mirror | None = None
        self._preload: Preload | None = None
        self._open_run: int | None = None
        self._began = self._polled_at = time.monotonic()

    def enter(self, is_a_restart: bool) -> list[str]:
        """Makes the working folder, or joins the one that another rank has made. Returns warnings."""
        folders, code = self._folders, self._code
        if self.was_sent:
            unpack(self._run, self._order, folders)
        folders.output.mkdir(parents=True, exist_ok=True)
        self._open_run = os.open(folders.run, os.O_RDONLY)
        if self.was_sent:
            self._layout = adopt(folders, self._plan(is_a_restart))
            outputs.bring_back(folders)
            return []
        if not (code.folder and code.project):  # our own program, plain submitit, or a run of format 1
            return []
        if not (self._run.folder / code.folder).is_dir():
            raise JaxhpcError(f"The frozen code, {self._run.folder / code.folder}, is missing.")
        with self._in_turn():
            layout = folders.layout()
            if not (layout and folders.owner() == self._owner and self._context.ranks > 1):
                layout = self._build(is_a_restart)
            (folders.work / f"rank-{self._context.rank}").touch()
            self._layout = layout
        return [*self._warnings_of_live_files(), *self._prepare_preload()]

    def _build(self, is_a_restart: bool) -> Layout:
        folders = self._folders
        if folders.work.name in names_in(folders.work.parent):  # an earlier start was killed
            outputs.take_down(folders)
        self._mirror = Mirror(folders, self._plan(is_a_restart))
        layout = self._mirror.build(self._owner, outputs.own_files(folders))
        if self._code.environment and self._code.environment.manifest:
            link_for_pixi(self._code.environment, folders.root)
        folders.save_layout(layout)
        outputs.bring_back(folders)
        return layout

    def _prepare_preload(self) -> list[str]:
        """Finds the library that guards programs other than Python. Returns a warning if that is needed and absent."""
        if not self._order.isolate:
            return []
        library = find_library()
        if not library:
            return [_NO_LIBRARY] if self._order.is_sweep or not self._is_python else []
        self._preload = Preload(str(self._folders.work / "guard"), library)
        return []

    def _in_turn(self) -> AbstractContextManager[None]:
        if self._context.ranks == 1:
            return nullcontext()
        return in_turn(self._run.attempt_folder(self._folders.task, self._order.submission) / ".folder")

    def _plan(self, is_a_restart: bool) -> Plan:
        order, code = self._order, self._code
        experiment = experiment_of(self._run, order, self._folders.task, self._words)
        author = Author(program_of(order, self._words), experiment)
        if self.was_sent:
            code = Code(None, (), code.top or "code", code.project or order.folder)
            return Plan(code, author, order.folder, "", order.is_sweep)
        earlier_runs = list(dict.fromkeys(runs_before(order.after)))
        earlier = [run.task_folders(0) for run in earlier_runs if run.description.tasks == 1]
        if order.submitted_by:
            earlier.append(TaskFolders(Path(order.submitted_by[0]), order.submitted_by[1]))
        work, folders = order.work, self._folders
        is_sweep = order.isolate and (order.is_sweep or folders.written().stays_apart)
        hidden = [path for task in [*earlier[-1:], folders] for path in task.written().removed]
        if not self._leaves_the_environment():
            hidden += [f"{folder}/.pixi" for folder in _up_from(order.folder)]
        # An earlier run may well build a program for this one, and a task that has begun must be let finish.
        expects_edits = order.after or is_a_restart
        submitted = self._run.order_file(order.submission).stat().st_mtime
        return Plan(
            code=code,
            author=author,
            start=order.folder,
            runs=_runs_as_named(order.folder),
            is_sweep=is_sweep,
            run_began=folders.first_start() - _CLOCKS_MAY_DIFFER_BY if is_sweep else 0,
            waited=None if expects_edits else (submitted, folders.first_start(order.submission)),
            shared=order.shared,
            unguarded=[work.fixed_folder] if isinstance(work, Function) else [],
            earlier=earlier,
            earlier_runs=[run.folder for run in earlier_runs],
            arguments="\n".join(self._words),
            hidden=hidden,
            resumes=order.resume,
        )

    def _leaves_the_environment(self) -> bool:
        """Says whether uv or pixi has been told to run in the environment as it is."""
        target = self._run.folder / (self._code.target or "")
        script = target.read_text(errors="replace") if target.suffix in SHELL_SUFFIXES else ""
        is_set = any(os.environ.get(name, "0") not in ("0", "false", "") for name in _KEEP_ENVIRONMENT)
        return is_set or bool(_LEAVES_THE_ENVIRONMENT.search("\n".join([*self._words, script])))

    def _warnings_of_live_files(self) -> list[str]:
        if self._order.isolate or not self._mirror:
            return []
        work, target = self._order.work, self._code.target and self.original_of(self._code.target)
        # A shell script may well say `python train.py`.
        starts_python = isinstance(work, Command) and not (
            commands.is_python(work.words) or commands.is_entry_point(work.words)
        )
        changed = [
            os.path.relpath(path, str(self._code.project))
            for path in sorted(self._mirror.changed)
            if path != target and (starts_python or not path.endswith(".py"))
        ]
        warning = (
            f"These files have changed since the run was submitted: {listed(changed, 5, ', ')}. Under --no-isolate, "
            "a relative path leads to the new text."
        )
        return [warning] if changed else []

    def original_of(self, frozen: str) -> str:
        """Returns the project's path for `frozen`, which is a path in the run folder."""
        name = os.path.relpath(frozen, self._code.top)
        return Code(None, (), project=self._code.project or self._order.folder).original_of(name)

    def path_of(self, frozen: str) -> Path:
        """Returns the task's own copy of a frozen file or folder. An absolute path is one that was not frozen."""
        if not self._layout or os.path.isabs(frozen):  # noqa: PTH117
            return self._run.folder / frozen
        return Path(self._folders.root + self.original_of(frozen))

    def as_seen_here(self, path: str) -> str:
        """Returns where the work finds a folder of the login node."""
        return self._folders.root + path if self.was_sent else path

    def with_own_copy(self, word: str) -> str:
        """Puts the task's copy in place of an argument that is the absolute path of a frozen file."""
        found = re.fullmatch(r"([^/]*[=@])?(/[^:]*)(:.*)?", word, re.DOTALL)
        if not (found and self._layout and self._order.isolate):
            return word
        for path in (os.path.normpath(found[2]), os.path.realpath(found[2])):
            if path in self._layout.frozen:
                return f"{found[1] or ''}{self._folders.root}{path}{found[3] or ''}"
        return word

    @contextmanager
    def guarded(self) -> Iterator[Environment]:
        """Yields the environment in which to start the work, and answers the work's questions meanwhile."""
        with ExitStack() as stack:
            variables = stack.enter_context(self._preload.serving()) if self._preload else {}
            yield self._environment().with_changes(variables)

    def before_command(self, words: Sequence[str], search_path: str) -> Verdict | None:
        """Returns a verdict if the task's command must not start."""
        if self._preload:
            self._preload.before_start(self._folders.root + self._order.folder, words, search_path)
        return self.stopped()

    def _environment(self) -> Environment:
        if not self._layout:
            return Environment()
        folders, start = self._folders, self._folders.root + self._order.folder
        mirror = json.dumps([folders.root, self._layout.project])
        if self.was_sent:
            return Environment({MIRROR: mirror, "PWD": start, RUNS: f"{start}/runs"}, Path(start))
        if not self._order.isolate:
            return Environment({MIRROR: mirror})
        changes = {
            MIRROR: mirror,
            GUARD: str(folders.work / "guard"),
            RUNS: str(runs_folder(self._order.folder)),
            "PWD": start,
        }
        # Job scripts begin with `cd "$SLURM_SUBMIT_DIR"`, and `pixi shell` names its manifest.
        changes |= {name: start for name in ["SLURM_SUBMIT_DIR"] if name in os.environ}
        for name, value in os.environ.items():
            if value.startswith(str(self._code.project)) and self.with_own_copy(value) != value:
                changes[name] = self.with_own_copy(value)
        if not self._leaves_the_environment():  # uv would make the user's own agree with the frozen lock
            changes["UV_PROJECT_ENVIRONMENT"] = str(folders.work / "venv")
        return Environment(changes, Path(start))

    def poll(self) -> Verdict | None:
        """Keeps the mirror up to date, twice a second. Returns a verdict if the guard has stopped a process of the work."""
        now = time.monotonic()
        pause = min(max(0.4, (now - self._began) / 30), _MOST_SECONDS_BETWEEN_POLLS)
        if not (self._layout and self._order.isolate) or self.was_sent or now - self._polled_at < pause:
            return None
        self._polled_at = now
        with suppress(OSError, JaxhpcError):
            self._follow_a_move()
            if self._mirror:
                self._mirror.refresh(self._folders)
                # No guard would make way for a shell's `cp model.pkl "$JAXHPC_OUTPUT"`.
                if self._is_python:
                    outputs.show_new_files(self._folders, self._layout)
        return self.stopped()

    def _follow_a_move(self) -> None:
        """Finds the run folder again if the user has moved it. The work's folder has moved with it."""
        if self._open_run is not None and not self._folders.work.exists():
            self._run = Run(Path(f"/proc/self/fd/{self._open_run}").resolve())
            self._folders = self._run.task_folders(self._folders.task)

    def stopped(self, has_completed: bool = False) -> Verdict | None:
        """Returns a verdict if the guard has stopped a process of the work, or doubts work that has completed."""
        self._follow_a_move()
        reasons = read_list(str(self._folders.work / "stopped")) if self._layout else []
        reason = reasons[0] if reasons else self._preload and self._preload.reason_to_stop
        if has_completed and self._preload and not reason:
            reason = self._preload.reason_to_doubt()
        return Verdict("failed", Cause.STOPPED_BY_GUARD, reason, exit_code=1) if reason else None

    def leave(self, has_completed: bool) -> list[str]:
        """Moves the task's new files to where they belong, and removes the mirror. Returns warnings."""
        return [*(self._preload.warnings if self._preload else []), *self._take_down(has_completed)]

    def _take_down(self, has_completed: bool) -> list[str]:
        self._follow_a_move()
        if self._open_run is not None:
            os.close(self._open_run)
        folders, layout = self._folders, self._layout
        if layout and self.was_sent:
            outputs.put_away(folders, layout)
            if self._order.pack > 1:  # each task has a copy, and the disk is small
                shutil.rmtree(folders.work, ignore_errors=True)
            return _without_dead_links(folders.output)
        if not layout or not folders.work.exists():  # the run may have been deleted
            return []
        with self._in_turn():
            if folders.owner() != self._owner:  # a later start has taken over
                return []
            if not has_completed:
                (folders.work / "incomplete").touch()
            (folders.work / f"rank-{self._context.rank}").unlink()
            left = names_in(folders.work)
            if any(name.startswith("rank-") for name in left):
                return []
            outputs.take_down(folders)
        return [] if "incomplete" in left else outputs.publish(folders)


def _runs_as_named(start: str) -> str:
    """Returns the folder of runs. If runs/ is a link to it, that is the path by which the work knows it."""
    usual, real = str(Path(start, "runs")), os.path.realpath(runs_folder(start))
    return usual if os.path.realpath(usual) == real else real


def _up_from(folder: str) -> list[Path]:
    return [Path(folder), *Path(folder).parents[:-1]]


def _without_dead_links(output: Path) -> list[str]:
    """Removes links that lead nowhere, since one would put the job on hold, and nothing would come back.

    Returns warnings.
    """
    links = [path for path in output.rglob("*") if path.is_symlink() and not path.is_file()]
    for link in links:
        link.unlink()
    names = listed([str(link.relative_to(output)) for link in links], 5, ", ")
    return (
        [f"Links that lead to no file cannot be sent back, so these were left out: {names}."] if links else []
    )
