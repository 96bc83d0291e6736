"""Freezes a project's code, configs and lock files, so that editing them does not change a job that is waiting.

Nothing else is copied. A task finds the rest through links, which workdir/mirror.py makes when it starts.
"""

import hashlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from jaxhpc._util.files import CODE_STORE, audience, regular_files, replacing, runs_folder
from jaxhpc.errors import BadInput
from jaxhpc.model.project import (
    CONFIG_FOLDER,
    DATA_FOLDER,
    LOCK_FILES,
    MANIFESTS,
    OUTPUT_FOLDER,
    SHELL_SUFFIXES,
)
from jaxhpc.model.site import REMOTE_STATE
from jaxhpc.model.work import Code
from jaxhpc.submission.environments.manifests import NATIVE_SOURCE, local_packages, own_project
from jaxhpc.submission.project_files import IGNORE_FILE, Ignored, git, walk_project
from jaxhpc.workdir.folders import unmirrored

MOST_BYTES, MOST_FILES = 100 * 2**20, 10_000
LARGEST_CONFIG, MOST_CONFIGS = 2**20, 1000  # in one folder
_MOST_ENTRIES = 500_000
_PACKAGE_MARKS = ("pyproject.toml", "setup.py")
_CONFIG = re.compile(
    r".*\.(ya?ml|toml|json5?|jsonnet|libsonnet|ini|cfg|conf|config|gin|xml|env|flags|args|properties|textproto|pbtxt"
    r"|sh|bash|zsh|sbatch|slurm|smk|mk|[Rr]|jl|lua|pl|pyx|cu)"
    r"|(.*[_.-])?(config|settings|h?params|parameters|args|flags|options|requirements)([_.-].*)?\.txt"
    r"|Makefile|Snakefile|justfile|\.env\..*|\.envrc"
)


@dataclass
class CodeSnapshot:
    root: Path
    target: Path | None
    """The script or notebook, if there is one."""
    start: Path
    """The folder in which the job starts."""
    files: list[Path] = field(default_factory=list)
    left_out: int = 0
    """How many configs would have made it too large."""
    native: list[Path] = field(default_factory=list)
    """The sources of compiled extensions, which are frozen only where an environment is built from them."""

    packages: list[Path] = field(default_factory=list)

    def add_packages(self, folders: Iterable[Path], files: Iterable[Path] = ()) -> None:
        """Adds the code of a uv or pixi project's local packages, which may lie outside the project, and more files."""
        added = list(filter(_is_readable, files))
        for folder in dict.fromkeys(folders):
            self.packages.append(folder)
            package = self if folder == self.root else _find_files(None, folder, (), folder, ())
            added += [*package.files, *filter(_is_small, package.native[:MOST_CONFIGS])]
        self.files = list(dict.fromkeys([*self.files, *added]))

    @cached_property
    def folders(self) -> set[Path]:
        """Those of the project and its local packages that hold a frozen file, at any depth."""
        parents = {
            parent for folder in {file.parent for file in self.files} for parent in (folder, *folder.parents)
        }
        return {self.root} | {
            parent for parent in parents if any(map(parent.is_relative_to, [self.root, *self.packages]))
        }

    @property
    def warnings(self) -> list[str]:
        too_many = (
            f"{self.root} has over {MOST_BYTES // 2**20} MB or {MOST_FILES:,} files that look like configs. The largest "
            f"{self.left_out:,} are taken for data, and are not frozen. List the folders of data in {IGNORE_FILE}."
        )
        return [too_many] if self.left_out else []

    def freeze(self, run_folder: Path, name: str, import_paths: Sequence[Path]) -> Code:
        """Writes the copy to the folder `name` of a run, and returns its record."""
        code = Code(None, (), name, str(unmirrored(self.root)), time.time())

        def place_of(path: Path) -> str:
            return os.path.normpath(f"{name}/{code.name_of(str(unmirrored(path)))}")

        (run_folder / name).mkdir()
        store, digest = _Store(run_folder), hashlib.sha256()
        for file in sorted(self.files):
            content_hash = store.add(file, run_folder / place_of(file))
            digest.update(os.fsencode(place_of(file).removeprefix(name) + content_hash))
        paths = [*import_paths, *(folder for folder in package_folders(self.root) if folder in self.folders)]
        frozen = (place_of(path) if path in self.folders else str(unmirrored(path)) for path in paths)
        return replace(
            code,
            target=place_of(self.target) if self.target else None,
            import_paths=tuple(dict.fromkeys(frozen)),
            digest=digest.hexdigest()[:20],
            git_head=self._git_head(),
        )

    def _git_head(self) -> tuple[str, str] | None:
        if not (self.root / ".git").is_dir():
            return None
        words = (git(self.root, "rev-parse", "HEAD", "--symbolic-full-name", "HEAD") or "").split()
        return (words[0], words[1]) if words else None

    def own_import_paths(self, imports_from_start: bool) -> list[Path]:
        """Lists those that a script's job needs. `python -m` imports from the folder that it starts in."""
        # Python put the launcher's folder first; the job has no such entry.
        inherited = sys.path if sys.flags.safe_path else sys.path[1:]
        paths = [Path(path).resolve() for path in inherited]
        if self.target and self.target.suffix == ".ipynb":
            paths.append(self.start)
        own = [path for path in paths if path in self.folders]
        return [self.start, *own] if imports_from_start else own


class _Store:
    """Keeps each content once for all of a user's runs. A run has hard links, so it does not depend on the store."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder.parent / CODE_STORE / str(os.getuid())
        self._audience = partial(audience, group=run_folder.stat().st_gid)
        self._audience_of_folder = cache(self._audience)
        self._made: set[Path] = set()
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)

    def add(self, file: Path, copy: Path) -> str:
        """Makes a copy that nobody can change, and that has no more readers than the file. Returns its hash."""
        content, mode = file.read_bytes(), stat.S_IMODE(file.stat().st_mode) & 0o555 | 0o400
        folder_bits = self._audience_of_folder(file.parent)
        mode &= folder_bits if mode & stat.S_IROTH and not file.is_symlink() else self._audience(file)
        if copy.parent not in self._made:
            copy.parent.mkdir(folder_bits, parents=True, exist_ok=True)
            self._made.add(copy.parent)
        content_hash = hashlib.sha256(content).hexdigest()
        stored = self._folder / f"{content_hash[:40]}-{mode:o}"
        with suppress(OSError):
            if stored.read_bytes() == content:
                copy.hardlink_to(stored)
                return content_hash
        copy.touch(0o600)
        copy.write_bytes(content)
        copy.chmod(mode)
        with suppress(OSError), replacing(stored) as draft:  # some disks have no hard links
            draft.unlink()
            draft.hardlink_to(copy)
        return content_hash


def package_folders(root: Path) -> list[Path]:
    """Says where an editable install may find the project, with no entry in sys.path."""
    return [root, root / "src"] if any((root / mark).exists() for mark in _PACKAGE_MARKS) else []


def plan_snapshot(
    target: Path | None,
    start: Path,
    words: Iterable[str] = (),
    root: Path | None = None,
    config_folders: Iterable[str] = (),
) -> CodeSnapshot:
    """Finds the files, and refuses too many of them before any is copied.

    `words` are the work's arguments and parameters. A script or config that one names is frozen wherever it lies.
    """
    if target:
        target = target.absolute().parent.resolve() / target.name
        if not target.is_file():
            raise BadInput(
                f"{target} is no longer there, so there is no code to take. Put it back, or submit afresh."
            )
    snapshot = _find_files(target, start, words, root or project_root(target, start), config_folders)
    if project := own_project():
        snapshot.add_packages(local_packages(project))
    return snapshot


def _find_files(
    target: Path | None, start: Path, words: Iterable[str], root: Path, config_folders: Iterable[str]
) -> CodeSnapshot:
    ignored, python, others = Ignored(root), [target] if target else [], {}
    size, seen = 0, 0

    def is_wanted(file: Path) -> bool:
        return file != target and _is_readable(file) and not ignored.file(file)

    for folder, names in _walk(root, target, ignored):
        found = list(filter(is_wanted, (folder / name for name in names if name.endswith(".py"))))
        python += found
        size += sum(file.stat().st_size for file in found)
        seen += len(names)
        others[folder] = names
        if size > MOST_BYTES or len(python) > MOST_FILES or seen > _MOST_ENTRIES:
            raise BadInput(
                f"{root} is too large to freeze: the limit is {MOST_BYTES // 2**20} MB in {MOST_FILES:,} Python files, "
                f"among {_MOST_ENTRIES:,} files of any kind, and it was passed in {folder}. Submit from the project's "
                f"own folder, or list what is not your code in {root / IGNORE_FILE}, one name a line."
            )
    beside_code = CodeSnapshot(root, target, start, python).folders | {start}
    configs: list[Path] = []
    for folder, names in others.items():
        relative = folder.relative_to(root)
        if folder in beside_code or _holds_configs(relative, names):
            configs += filter(is_wanted, _configs_among(folder, names))
        elif not _holds_data_or_outputs(relative):
            configs += filter(_is_a_script, filter(is_wanted, _configs_among(folder, names)))
    fitting = _smallest_that_fit(configs)
    in_any_case = [*_environment_files({*beside_code, *start.parents}), *_named_files(words, start, root)]
    for folder in (start / text for text in config_folders):
        if not start.is_relative_to(folder):  # or else it is the project, with all that jobs have written
            in_any_case += [
                file for file in regular_files(folder) if file.suffix in (".yaml", ".yml") and _is_small(file)
            ]
    if not start.is_relative_to(root):
        in_any_case += _code_in(start)
    files = list(dict.fromkeys([*python, *fitting, *in_any_case]))
    native = [
        folder / name for folder, names in others.items() for name in filter(NATIVE_SOURCE.fullmatch, names)
    ]
    return CodeSnapshot(root, target, start, files, len(configs) - len(fitting), native)


def _is_readable(file: Path) -> bool:
    return os.access(file, os.R_OK) and file.is_file()


def _walk(root: Path, target: Path | None, ignored: Ignored) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder that may hold code or configs, with the names of its files."""
    followed = {root}

    def enters(path: Path) -> bool:
        if path.is_symlink():  # most lead to data
            real = path.resolve()
            if real in followed or path.parent.is_relative_to(real) or not _looks_like_code(path):
                return False
            followed.add(real)
        is_needed = bool(target and path in target.parents) or not ignored.folder(path)
        return is_needed or (ignored.only_by_git(path) and _looks_like_code(path))

    return ((folder, files) for folder, _, files in walk_project(root, enters))


def _looks_like_code(folder: Path) -> bool:
    if DATA_FOLDER.fullmatch(folder.name) or OUTPUT_FOLDER.fullmatch(folder.name):
        return False
    return bool(CONFIG_FOLDER.fullmatch(folder.name) or any(folder.glob("*.py")))


def _is_small(file: Path) -> bool:
    return _is_readable(file) and file.stat().st_size <= LARGEST_CONFIG


def _configs_among(folder: Path, names: Sequence[str]) -> list[Path]:
    candidates = [folder / name for name in names if _CONFIG.fullmatch(name) or _is_program(folder, name)]
    return list(filter(_is_small, candidates)) if len(candidates) <= MOST_CONFIGS else []  # more are data


def _is_program(folder: Path, name: str) -> bool:
    return "." not in name and os.access(folder / name, os.X_OK)


def _is_a_script(file: Path) -> bool:
    if file.suffix:
        return file.suffix in SHELL_SUFFIXES
    with file.open("rb") as opened:
        return opened.read(2) == b"#!"


def _holds_data_or_outputs(relative: Path) -> bool:
    return any(OUTPUT_FOLDER.fullmatch(part) or DATA_FOLDER.fullmatch(part) for part in relative.parts)


def _holds_configs(relative: Path, names: Sequence[str]) -> bool:
    """Judges a folder with no Python in it. One that holds data or outputs is not frozen, even if it has a config."""
    if any(map(OUTPUT_FOLDER.fullmatch, relative.parts[:1])) and not CONFIG_FOLDER.fullmatch(
        relative.parts[0]
    ):
        return False
    if any(map(CONFIG_FOLDER.fullmatch, relative.parts)):
        return True
    if _holds_data_or_outputs(relative):
        return False
    visible = [name for name in names if not name.startswith(".") and not name.endswith((".md", ".txt"))]
    return all(map(_CONFIG.fullmatch, visible))


def _smallest_that_fit(configs: Sequence[Path]) -> list[Path]:
    """Configs have limits of their own, and never cause a refusal. So many are mostly data."""
    sizes, fitting, total = {file: file.stat().st_size for file in configs}, [], 0
    for file in sorted(configs, key=sizes.__getitem__)[:MOST_FILES]:
        total += sizes[file]
        if total <= MOST_BYTES:
            fitting.append(file)
    return fitting


def _environment_files(folders: Iterable[Path]) -> Iterator[Path]:
    """Yields the lock files and manifests in these folders.

    uv and pixi also look in the folders above, and would write through a link.
    """
    return filter(_is_readable, (folder / name for folder in folders for name in (*LOCK_FILES, *MANIFESTS)))


def _named_files(words: Iterable[str], start: Path, root: Path) -> Iterator[Path]:
    texts = {text for word in words for text in (word, word.partition("=")[2])}
    # ml_collections writes a config as config.py:variant.
    for text in {text.partition(":")[0].removeprefix("@") for text in texts}:
        if text.endswith(".py") or _CONFIG.fullmatch(text.rpartition("/")[2]):
            file = Path(os.path.normpath(start / os.path.expanduser(text)))  # noqa: PTH111
            if _is_small(file) and not file.is_relative_to(runs_folder()) and not _is_installed(file):
                is_outside_script = file.suffix == ".py" and not file.is_relative_to(root)
                yield from [file, *_code_in(file.parent)] if is_outside_script else [file]


def _is_installed(file: Path) -> bool:
    return "site-packages" in file.parts or file.is_relative_to(sys.prefix)


def _code_in(folder: Path) -> list[Path]:
    """Lists the Python and the configs of one folder that is outside the project."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
    python = [folder / name for name in names if name.endswith(".py")][:MOST_CONFIGS]
    visible = [name for name in names if not name.startswith(".")]  # it may be the home folder
    return [*filter(_is_small, python), *_configs_among(folder, visible)]


def project_root(target: Path | None, start: Path) -> Path:
    if target and target.is_relative_to(Path(sys.prefix).resolve()):  # a tutorial in the installed package
        return target.parent
    if target and not target.is_relative_to(start):
        start = target.parent
    for folder in (start, *start.parents):
        if unmirrored(folder) == Path.home():
            break
        if any((folder / mark).exists() for mark in (".git", REMOTE_STATE, *_PACKAGE_MARKS)):
            return folder
    return start
