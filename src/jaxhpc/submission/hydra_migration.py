"""Migrates a Hydra multirun of version 0.2, so that it can be retried or rerun.

Its calls were pickles of Hydra's own objects. Each becomes a call of the frozen program with a command line.
"""

import os
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jaxhpc._util.environment import JOB, OUTPUT
from jaxhpc._util.files import replacing
from jaxhpc.errors import JaxhpcError
from jaxhpc.model.work import Code
from jaxhpc.node import main_script
from jaxhpc.runs.folder import Run
from jaxhpc.runs.records import read_record

_SHARED = "calls/hydra.pkl"
_NEEDED_MODULES = ("builtins", "collections", "hydra", "omegaconf", "pathlib", "submitit", "typing")


class _Ignoring(type):
    """Lets a pickle call a class, fill it or set its state, with no effect."""

    def __call__(cls, *_: object, **__: object) -> Any:
        return cls

    __setitem__ = __setstate__ = extend = __call__


class _Skipped(metaclass=_Ignoring):
    """Stands for the user's code in a pickle, which must not be imported on a login node."""

    def __new__(cls, *_: object, **__: object) -> Any:
        return cls


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _NEEDED_MODULES:
            return super().find_class(module, name)
        is_shared_part = (module, name) == ("jaxhpc.integrations.hydra.task", "Application")
        return SimpleNamespace if is_shared_part else _Skipped


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return _Unpickler(file).load()


def migrate(run: Run, code: Code | None) -> None:
    """Does nothing to any other run. If it is cut short, it can be called again."""
    if not (run.folder / _SHARED).exists():
        return
    try:
        from hydra.core.utils import setup_globals

        setup_globals()  # the resolver for ${now:...}, whose first answers the config has kept
        shared = _load(run.folder / _SHARED)
        module, target = _program(run, code)
        options = _options(run, shared, target)
        for task in range(run.description.tasks):
            call = _load(run.call_file(task))
            if call.function is _Skipped:
                overrides, number = call.args
                _link_output_folder(run, task, shared.config.hydra, number)
                call.function = main_script.run_program
                call.args = (module, [*options, *overrides, f"hydra.job.num={number}"])
                with replacing(run.call_file(task)) as draft:
                    draft.write_bytes(pickle.dumps(call))
    except Exception as error:  # a pickle can raise anything
        raise JaxhpcError(
            f"{run.name} is a Hydra multirun of jaxhpc 0.2, and could not be migrated: {error}. "
            "Start that multirun again."
        ) from error
    for name in (main_script.VARIABLES, _SHARED):
        if (run.folder / name).exists():
            (run.folder / name).rename(run.folder / f"{name}.migrated")


def _program(run: Run, code: Code | None) -> tuple[str, str]:
    """Returns the program's name as a module, and its place in the run folder."""
    if not (code and code.target):
        raise JaxhpcError("its program was not frozen")
    record = run.folder / main_script.RECORD
    module = read_record(record, main_script.MainScript).module if record.exists() else None
    return module or Path(code.target).stem, code.target


def _options(run: Run, shared: Any, target: str) -> list[str]:
    """Returns the words that all tasks share: the frozen configs, and the settings of Hydra itself."""
    hydra = shared.config.hydra
    words = [f"--config-name={hydra.job.config_name}"] if hydra.job.config_name else []
    for source in hydra.runtime.config_sources:
        copy = shared.frozen.get(source.path)
        if copy and source.provider == "main" and copy.startswith(Path(target).parts[0]):
            words.append(f"--config-path={os.path.relpath(copy, Path(target).parent)}")
        elif copy and source.provider in ("main", "command-line"):
            option = "--config-path" if source.provider == "main" else "--config-dir"
            words.append(f"{option}={run.folder.absolute() / copy}")
    return [
        *words,
        *(word for word in hydra.overrides.hydra if "launcher" not in word.partition("=")[0]),
        "hydra.mode=RUN",
        f"hydra.job.id=${{oc.env:{JOB}}}",
        f"hydra.run.dir=${{oc.env:{OUTPUT}}}/hydra",
        "++hydra.callbacks.jaxhpc._target_=jaxhpc.integrations.hydra.TaskCallback",
    ]


def _link_output_folder(run: Run, task: int, hydra: Any, number: int) -> None:
    """Leads a retry to the folder that Hydra gave the task, where its checkpoints may be. A rerun gets a new one."""
    folder, link = Path(hydra.runtime.cwd, hydra.sweep.dir, str(number)), run.output(task) / "hydra"
    if folder.is_dir() and not os.path.lexists(link):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)
