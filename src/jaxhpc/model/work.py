"""The kinds of work that a run can do. All are submitted, watched and started in the same way."""

import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

_OUTSIDE = ".outside"
"""In a frozen copy, this folder holds the files from outside the project, under their absolute paths."""


class File(Struct, frozen=True, tag="file", tag_field="kind"):
    """A script or a notebook."""

    path: str
    arguments: tuple[str, ...] = ()


class Command(Struct, frozen=True, tag="command", tag_field="kind"):
    """Any program, with arguments that may hold placeholders such as {lr}."""

    words: tuple[str, ...]
    script_at: int | None = None
    """Which word names a script of the project. The node puts the frozen copy in its place."""
    before_dashes: int = 0
    """How many of the words were typed before `--`."""
    config_folders: tuple[str, ...] = ()
    """Folders whose configs the program is known to read. They are frozen wherever they lie."""
    on_rerun: tuple[str, ...] = ()
    """Arguments that a rerun adds, so that it overwrites nothing of the first run."""


class Program(Struct, frozen=True, tag="program", tag_field="kind"):
    """One of jaxhpc's own, such as the doctor or JupyterLab."""

    name: str
    arguments: tuple[str, ...] = ()


class Function(Struct, frozen=True, tag="function", tag_field="kind"):
    """Python calls that submitit has pickled, one for each task."""

    folder: str
    """submitit's, for logs and results. It may hold tags such as %j."""
    start_up: bool = True
    """Whether node start-up runs first. A plain submitit job may have nothing to do with JAX."""
    separate_errors: bool = True
    warning_seconds: float = 90
    """How long before the time limit the function's checkpoint method is called."""

    @property
    def fixed_folder(self) -> str:
        """The part of `folder` that has no tag in it."""
        return str(next(folder for folder in Path(self.folder, "-").parents if "%" not in str(folder)))

    @property
    def folder_holds_id(self) -> bool:
        return any(tag in self.folder for tag in ("%j", "%t", "%A", "%a"))


Work = File | Command | Program | Function


def arguments_of(work: Work) -> tuple[str, ...]:
    """Returns what followed `--`, unless that is a part of the command."""
    return work.arguments if isinstance(work, File | Program) else ()


def with_arguments(work: Work, arguments: tuple[str, ...] | None) -> Work:
    """Returns the work with other words after `--`, if there are any."""
    if arguments is None or isinstance(work, Function):
        return work
    if not isinstance(work, Command):
        return replace(work, arguments=arguments)
    words, at = (*work.words[: work.before_dashes], *arguments), work.script_at
    keeps_script = at is not None and words[at : at + 1] == work.words[at : at + 1]
    return replace(work, words=words, script_at=at if keeps_script else None)


class StoredEnvironment(Struct, frozen=True, omit_defaults=True):
    """An environment in the store that runs share. Its paths are absolute."""

    folder: str
    prefixes: tuple[str, ...]
    """The environment itself. A chain of pixi tasks may use several."""
    fingerprint: str
    is_copy: bool = False
    """It was copied from the user's, so no lock file can build it again."""
    tool: str | None = None
    """uv or pixi. With neither, it is the copy of jaxhpc's own environment, and has the job's Python."""
    typed: tuple[str, ...] = ()
    """The words of the command that chose it."""
    implied: tuple[tuple[str, str | None], ...] = ()
    """The tool's options that variables stood for."""
    python: str | None = None
    pins: tuple[str, ...] = ()
    """The versions of what was added to the lock file's packages."""
    manifest: str | None = None
    """pixi's, in the project."""


class Code(Struct, frozen=True):
    """A frozen copy of a project. The paths are relative to the run folder."""

    target: str | None
    """The script or notebook."""
    import_paths: tuple[str, ...]
    """They come before all others. One that was not frozen is absolute."""
    folder: str | None = None
    """The copy itself. None in format 1, and where a function's code could not be frozen."""
    project: str | None = None
    """The absolute path of what was copied."""
    frozen_at: float = 0
    digest: str = ""
    """Is the same for two copies of the same files."""
    environment: StoredEnvironment | None = None
    task_builds_environment: bool = False
    """The command calls uv or pixi, and no environment could be stored for it."""
    git_head: tuple[str, str] | None = None
    """The commit and the full name of the branch, which is HEAD if there was none."""

    def original_of(self, name: str) -> str:
        """Returns the absolute path of what was frozen under a name in the copy."""
        if name.startswith(f"{_OUTSIDE}/"):
            return name.removeprefix(_OUTSIDE)
        return os.path.normpath(os.path.join(str(self.project), name))  # noqa: PTH118 (a project has many files)

    def name_of(self, original: str) -> str:
        """Returns a file's name in the frozen copy. It is the reverse of `original_of`."""
        inside = f"{self.project}/"
        if original == self.project:
            return "."
        return original.removeprefix(inside) if original.startswith(inside) else _OUTSIDE + original

    @property
    def top(self) -> str | None:
        """The name of the copy, in any format."""
        return self.folder or (Path(self.target).parts[0] if self.target else None)
