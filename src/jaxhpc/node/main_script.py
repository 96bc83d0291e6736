"""Makes the submitter's script `__main__` on the node, so that a pickled call finds what that script defines."""

import importlib.util
import pickle
import runpy
import sys
from pathlib import Path
from types import ModuleType

from msgspec import Struct

from jaxhpc.runs.records import read_record
from jaxhpc.workdir.folders import own_copy

RECORD, VARIABLES = "calls/main.json", "calls/main.pkl"
"""In the run folder. Only an older run has the variables here, and not in the state of each call."""


class MainScript(Struct, frozen=True):
    source: str
    """What stands above the running `if __name__ == "__main__":`, without any earlier such block."""
    file: str
    """Relative to the run folder, if it was frozen."""
    module: str | None
    """Its name, if it was started with `python -m`."""
    arguments: list[str]
    shared_names: list[str]
    """Those that the source defines as the submitter has them."""


def load(run_folder: Path) -> list[str]:
    """Runs the script's top, and returns the shared names."""
    script = read_record(run_folder / RECORD, MainScript)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = file = own_copy(run_folder, script.file)
    if script.module:  # for relative imports, and for the workers that multiprocessing spawns
        main.__spec__ = importlib.util.spec_from_file_location(script.module, file)
        main.__package__ = script.module.rpartition(".")[0]
    own_arguments, sys.argv = sys.argv, [file, *script.arguments]
    exec(compile(script.source, file, "exec", dont_inherit=True), vars(main))
    sys.argv = own_arguments
    if (run_folder / VARIABLES).exists():
        vars(main).update(pickle.loads((run_folder / VARIABLES).read_bytes()))
    return script.shared_names


def run_program(module: str, arguments: list[str]) -> None:
    """Runs a whole program, as `python -m` would. It is the call of a migrated Hydra task."""
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
