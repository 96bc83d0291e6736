"""Starts the work in the environment that was stored for it, or else records the packages that it really has."""

import os
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from jaxhpc._util.environment import ROOT
from jaxhpc._util.files import regular_files
from jaxhpc._util.text import listed
from jaxhpc._util.versions import installed_packages, package_name, packages_in, site_folders
from jaxhpc.errors import JaxhpcError
from jaxhpc.model.work import StoredEnvironment
from jaxhpc.runs.environments import digest, is_intact
from jaxhpc.runs.folder import Run
from jaxhpc.runs.records import Order, write_record
from jaxhpc.targets import commands

if TYPE_CHECKING:
    from jaxhpc.targets.uv_and_pixi import ToolCall

_OF_CUDA = re.compile(r"jax-cuda|nvidia-(?!ml-py)")
_UV_OPTIONS_FOR_THE_NODE = ("--directory", "--env-file", "--no-env-file")
_PIXI_OPTIONS_FOR_THE_LOGIN_NODE = ("--manifest-path", "--frozen", "--locked", "--no-install", "--as-is")


def check_packages(run: Run, order: Order, task: int) -> list[str]:
    """Raises if a stored environment, or a package that the work uses, is not as it was submitted.

    Other changes are recorded, and returned as a warning.
    """
    stored = order.code and order.code.environment
    if stored and not is_intact(stored):
        raise JaxhpcError(
            f"Its environment, {stored.folder}, has been changed or removed, or this node cannot see its Python. "
            "A retry builds it again."
        )
    if order.packages_digest is None or order.packages_digest == _digest_of_packages(_times_of_installs()):
        return []
    changes = _changes_that_matter(run, order) if order.packages_digest else []
    if changes:
        raise JaxhpcError(
            f"The packages in {sys.prefix} changed while it waited: {listed(changes, 5)}. That could change its "
            "result. Install the old versions again before a retry, or retry at once to take the new ones."
        )
    if order.packages_digest or task == order.tasks[0]:  # in an image, one list does for all
        write_record(run.packages_file(task, order.submission), {"packages": installed_packages()})
    warning = (
        f"The packages in {sys.prefix} changed while this task waited, so it may not have those of other tasks. "
        f"It lists its own in {run.packages_file(task, order.submission)}."
    )
    return [warning] if order.packages_digest else []


def _times_of_installs() -> tuple[int, ...]:
    folders = [*site_folders(Path(sys.prefix)), Path(sys.prefix, "conda-meta")]
    return tuple(folder.stat().st_mtime_ns for folder in folders if folder.exists())


@cache
def _digest_of_packages(_times: tuple[int, ...]) -> str:
    """Digests this Python's packages. The tasks of a pack list them again only after an install."""
    return digest(sorted(packages_in(Path(sys.prefix)).items()))


def _changes_that_matter(run: Run, order: Order) -> list[str]:
    """Describes the new versions of JAX, NumPy, what the frozen code imports, and what computes for those."""
    from importlib.metadata import packages_distributions

    then, now = run.submission(order.submission).provenance.get("packages") or {}, installed_packages()
    files = regular_files(run.folder / order.code.folder) if order.code and order.code.folder else ()
    text = "\n".join(file.read_text(errors="replace") for file in files if file.suffix in (".py", ".ipynb"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"\b(?:import|from) .*", text))))
    used = {"jax", "jaxlib", "numpy", *map(package_name, words - {"jaxhpc"})}
    for module, packages in packages_distributions().items():
        if module in words and module != "jaxhpc":
            used.update(map(package_name, packages))
    used |= _numerical_dependencies(used & now.keys()) | set(filter(_OF_CUDA.match, now))
    changed = (name for name in sorted(used & then.keys() & now.keys()) if then[name] != now[name])
    return [f"{name} was {then[name]}, and is now {now[name]}" for name in changed]


def _numerical_dependencies(packages: set[str]) -> set[str]:
    """Lists what these need at any depth, if that needs NumPy or JAX itself. A new `rich` changes no result."""
    from importlib.metadata import PackageNotFoundError, requires

    needs: dict[str, set[str]] = {}
    left = set(packages)
    while left:
        name = left.pop()
        try:
            lines = [line for line in requires(name) or () if "extra ==" not in line]
        except PackageNotFoundError:  # it is needed only on another system
            lines = []
        needs[name] = {package_name(re.split(r"[^\w.-]", line)[0]) for line in lines}
        left |= needs[name] - needs.keys()
    return {name for name, needed in needs.items() if needed & {"numpy", "jax"}}


def link_for_pixi(stored: StoredEnvironment, root: str) -> None:
    """Puts the stored environments where pixi looks for them in a task's mirror."""
    folder = Path(root + str(stored.manifest)).with_name(".pixi")
    folder.unlink(missing_ok=True)  # a link to the user's
    folder.mkdir()
    (folder / "envs").symlink_to(Path(stored.prefixes[0]).parent)
    (folder / "config.toml").write_text("detached-environments = false\n")


def variables_for(stored: StoredEnvironment, root: str) -> dict[str, str | None]:
    """Returns the variables for the work. With them, a further `uv run` or `pixi run` in it installs nothing."""
    prefix = stored.prefixes[-1]
    if stored.tool == "pixi":
        return {ROOT: root, "PIXI_NO_INSTALL": "true", "PIXI_FROZEN": None, "PIXI_LOCKED": None}
    if stored.tool == "uv":
        return {ROOT: root, "VIRTUAL_ENV": prefix, "UV_PROJECT_ENVIRONMENT": prefix, "UV_NO_SYNC": "1"}
    return {ROOT: root, "VIRTUAL_ENV" if Path(prefix, "pyvenv.cfg").exists() else "CONDA_PREFIX": prefix}


def in_environment(
    words: Sequence[str], stored: StoredEnvironment | None = None, root: str = "", is_frozen: bool = False
) -> tuple[list[str], str]:
    """Returns a command as it is started in its stored environment, and its PATH.

    With `is_frozen`, the current folder is the live project, so Python must not import from it.
    """
    from jaxhpc.targets.uv_and_pixi import call_in  # only a command needs it

    call, path = call_in(words), commands.search_path()
    if not (stored and call):
        return list(words), path
    before = list(words[: call.position])
    call = call.with_implied(stored.implied)
    if call.tool == "pixi":
        own = call.words({name for name, _ in call.options}.difference(_PIXI_OPTIONS_FOR_THE_LOGIN_NODE))
        manifest = f"--manifest-path={root}{stored.manifest}"
        return [*before, call.program, "run", "--as-is", manifest, *own, *call.command], path
    programs = Path(stored.prefixes[0], "bin")
    return [*before, *_without_uv(call, programs, root, is_frozen)], f"{programs}{os.pathsep}{path}"


def _without_uv(call: "ToolCall", programs: Path, root: str, is_frozen: bool) -> list[str]:
    """Returns what `uv run` would start. So the node needs no uv and no cache, and signals reach the work itself."""
    python, (first, *rest) = str(programs / "python"), call.command
    if call.has("--module"):
        words = [python, "-m", first, *rest]
    elif call.has("--script", "--gui-script") or first.endswith((".py", ".pyc", ".pyz")):
        words = [python, first, *rest]
    else:
        words = [str(programs / first) if "/" not in first and (programs / first).exists() else first, *rest]
    if (
        is_frozen
        and Path(words[0]).name.startswith("python")
        and commands.python_program(["python", *words[1:]])[0]
    ):
        words.insert(1, "-P")
    if not (call.has("--directory", "--env-file") or os.environ.get("UV_ENV_FILE")):
        return words
    # An absolute folder would hold the live code.
    options = [
        word.replace("--directory=/", f"--directory={root}/") for word in call.words(_UV_OPTIONS_FOR_THE_NODE)
    ]
    return [
        call.program,
        "run",
        "--no-project",
        "--no-cache",
        "--offline",
        f"--python={python}",
        *options,
        *words,
    ]
