"""Lays out a task's mirror of the project: copies of the frozen files, and links to everything else."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from jaxhpc._util.files import regular_files
from jaxhpc._util.waiting import wait_until
from jaxhpc.model.project import DATA_FOLDER, LOCK_FILES, MANIFESTS, OUTPUT_FOLDER, RESULT_FILE
from jaxhpc.model.work import Code
from jaxhpc.workdir import repository
from jaxhpc.workdir.claims import APPENDED, CONTESTED, PUBLISHED
from jaxhpc.workdir.folders import Layout, Plan, TaskFolders
from jaxhpc.workdir.links import is_environment, is_within, link, real_path, signature
from jaxhpc.workdir.mentions import Mentions
from jaxhpc.workdir.settings import write_settings

# Each link costs every task a little, and a round trip on a network disk.
_MOST_IN_A_SMALL_FOLDER, _MOST_IN_SMALL_FOLDERS, _MOST_IN_OUTPUT_FOLDERS = 64, 200, 2000
_MOST_ABOVE_THE_PROJECT, _MOST_IN_A_FAR_FOLDER, _MOST_RUNS = 1000, 16, 100
_SOUGHT_UPWARD = (".git", ".env", ".project-root", "jaxhpc.toml", *MANIFESTS)
_LARGEST_COPIED_INPUT = 2**20


def _parents(path: str) -> Iterator[str]:
    while path != "/":
        path = os.path.dirname(path)
        yield path


def _holds(folder: str, paths: Iterable[str]) -> bool:
    return any(is_within(path, [folder]) for path in paths)


def folders_below(top: str, most: int) -> tuple[list[str], int] | None:
    """Lists a folder and those in it, and counts their entries. None if there are more than `most`."""
    folders, count = [top], 0
    for folder in folders:
        try:
            with os.scandir(folder) as listing:
                entries = list(islice(listing, most - count + 1))
        except OSError:
            return None
        count += len(entries)
        if count > most:
            return None
        folders += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return folders, count


def frozen_files(run: Path, code: Code) -> dict[str, str]:
    """Maps the path of each frozen file to its place in the run folder."""
    copy = run / str(code.folder)
    inside = (str(file)[len(str(copy)) + 1 :] for file in regular_files(copy))
    return {code.original_of(name): f"{code.folder}/{name}" for name in inside}


def was_rewritten(path: str, runs: Iterable[Path], frozen_at: float) -> bool:
    """Says whether one of these runs has put a new version of a frozen file in the project since the freeze."""
    for run in runs:
        claim = TaskFolders(run, 0).claims.on(path)
        if claim and claim.kind == PUBLISHED:
            with suppress(OSError):
                return os.stat(path).st_ctime > frozen_at
    return False


def _files_of(task: TaskFolders) -> dict[str, str]:
    """Returns where a task keeps its new files. If it is ending, this waits while they are moved to its folder."""
    kept_at = task.written().kept_at
    files = [task.output / place for place in kept_at.values()]
    wait_until(lambda: not task.work.exists() or all(map(os.path.lexists, files)), seconds=10)
    return kept_at


class Mirror:
    def __init__(self, folders: TaskFolders, plan: Plan) -> None:
        self._folders, self._plan, self._root, self._claims = folders, plan, folders.root, folders.claims
        self._placed: set[str] = set()
        """Each path is placed once, so that what the work deletes does not come back."""
        self._real: dict[str, int] = {}
        """The real folders, each with the time of its original when that was last listed."""
        self._copies: dict[str, tuple[int, int]] = {}
        self._linked: list[str] = []
        self._users_links: list[str] = []
        self._names: dict[str, str] = {}
        self._small_room, self._output_room = _MOST_IN_SMALL_FOLDERS, _MOST_IN_OUTPUT_FOLDERS
        self._frozen_texts: list[bytes] = []
        self._beside_the_runs: set[str] = set()
        self._room_beside_the_runs = _MOST_IN_SMALL_FOLDERS
        self.changed: list[str] = []
        """The frozen files that differ from the project's by now."""

    def build(self, owner: str, own: Iterable[str]) -> Layout:
        """Lays out the mirror. `own` are the paths that the task wrote in earlier starts. Room is left for them."""
        plan = self._plan
        self._folders.work.mkdir(0o700, parents=True)
        self._folders.owner_file.write_text(owner)
        self._placed.update(plan.hidden)
        self._make_real(plan.start)
        self._make_real(plan.project)
        for path in own:
            self._make_real(os.path.dirname(path))
            self._placed.add(path)
        for path in plan.shared:
            if self._place(path):
                link(path, self._root + path)
        frozen = {
            path: copy
            for path, copy in frozen_files(self._folders.run, plan.code).items()
            if not is_within(path, plan.shared)
            and not was_rewritten(path, plan.earlier_runs, plan.code.frozen_at)
        }
        for path in frozen:
            self._make_real(os.path.dirname(path))
        self._add_earlier_files(frozen)
        for path, copy in frozen.items():
            self._add_frozen_file(path, f"{self._folders.run}/{copy}")
        self._mentions = Mentions([*self._frozen_texts, os.fsencode(plan.arguments)])
        self._placed.add(f"{plan.start}/{RESULT_FILE}")  # through a link, the task's result would be lost
        self._add_runs()
        self._add_git()
        self._add_folders_behind_links()
        self._link_above_the_project()
        self._link_the_project(is_first=True)
        layout = Layout(
            start=plan.start,
            project=plan.project,
            is_sweep=plan.is_sweep,
            folders=list(self._real),
            output_folders=[folder for folder in self._real if self._holds_outputs(folder)],
            copies=self._copies,
            frozen=frozen,
            linked=self._linked,
            names=self._names,
            author=plan.author,
        )
        outputs_elsewhere = [
            *self._users_links,
            *self._beside_the_project(),
            *self._mentions.absolute_outputs(),
        ]
        is_redirected = bool(self.changed) or self._mentions.may_name(plan.project)
        write_settings(self._folders, plan, layout, outputs_elsewhere, is_redirected)
        return layout

    def refresh(self, folders: TaskFolders) -> None:
        """Links what has appeared in the project since the last call, such as a file that tells the work to stop.

        `folders` says where the mirror is by now, since a run folder may be moved.
        """
        self._folders, self._root, self._claims = folders, folders.root, folders.claims
        self._link_the_project(is_first=False)

    def _holds_outputs(self, folder: str) -> bool:
        plan = self._plan
        is_inner = is_within(folder, [plan.project, *self._names]) and not is_within(plan.start, [folder])
        is_ours = is_within(folder, [plan.runs]) and folder not in self._beside_the_runs
        return is_inner and not is_ours and os.path.isdir(folder)

    def _make_real(self, folder: str) -> None:
        for path in reversed([folder, *_parents(folder)]):
            if path not in self._real:
                os.mkdir(self._root + path)
                self._real[path] = 0
                self._placed.add(path)

    def _place(self, path: str) -> bool:
        """Says whether a path is still free, and then takes it."""
        if path in self._placed or any(p in self._placed and p not in self._real for p in _parents(path)):
            return False
        self._make_real(os.path.dirname(path))
        self._placed.add(path)
        return True

    def _add_frozen_file(self, path: str, source: str) -> None:
        if not self._place(path):
            return
        with open(source, "rb") as file:
            content, status = file.read(), os.fstat(file.fileno())
        copy = self._root + path
        with open(os.open(copy, os.O_WRONLY | os.O_CREAT, status.st_mode & 0o777 | 0o600), "wb") as file:
            file.write(content)
        times = self._status_if_unchanged(path, content)
        if not times:
            self.changed.append(path)
        times = times or status  # make goes by the project's times
        os.utime(copy, ns=(times.st_atime_ns, times.st_mtime_ns))  # and any write then shows
        self._copies[path] = (len(content), times.st_mtime_ns)
        self._frozen_texts.append(content)

    def _status_if_unchanged(self, path: str, content: bytes) -> os.stat_result | None:
        with suppress(OSError), open(path, "rb") as file:
            if file.read(len(content) + 1) == content:
                return os.fstat(file.fileno())
        return None

    def _add_earlier_files(self, frozen: Mapping[str, str]) -> None:
        for earlier in reversed(self._plan.earlier):
            for path, kept_at in _files_of(earlier).items():
                self._add_earlier_file(path, str(earlier.output / kept_at), frozen)

    def _add_earlier_file(self, path: str, source: str, frozen: Mapping[str, str]) -> None:
        """Adds a file that an earlier task wrote.

        As by hand, the newer of two files wins, and two folders of one name are one.
        """
        if os.path.isdir(source):
            is_merged = path in self._real or os.path.isdir(path)
            if is_merged or folders_below(source, _MOST_IN_OUTPUT_FOLDERS):
                if path in self._real or self._place(path):
                    self._make_real(path)
                    for name in os.listdir(source):
                        self._add_earlier_file(f"{path}/{name}", f"{source}/{name}", frozen)
            elif self._place(path):
                link(source, self._root + path)
        elif os.path.exists(source) and os.path.getmtime(source) > self._time_of(path, frozen):
            if not self._place(path):
                return
            if os.path.getsize(source) > _LARGEST_COPIED_INPUT:
                link(source, self._root + path)
            else:  # which is safe even from a program that the guard cannot see
                self._copies[path] = signature(shutil.copy2(source, self._root + path))

    def _time_of(self, path: str, frozen: Mapping[str, str]) -> float:
        try:
            changed_at = os.path.getmtime(path)
        except OSError:
            return 0
        return min(changed_at, self._plan.code.frozen_at) if path in frozen else changed_at

    def _add_runs(self) -> None:
        """Adds the folder of runs.

        `runs/` is also TensorBoard's usual folder, so what the task adds to it is the task's own.
        """
        plan = self._plan
        is_inside = is_within(plan.runs, [plan.start, plan.project]) and plan.runs not in (
            plan.start,
            plan.project,
        )
        if not (is_inside and os.path.isdir(plan.runs)):
            return
        if plan.runs in self._real or self._place(plan.runs):
            self._make_real(plan.runs)
            names = [name for name in os.listdir(plan.runs) if name != self._folders.run.name]
            stamps = {name: re.findall(r"\d{8}-\d{6}", name) for name in names if name[0] != "."}
            runs = sorted(filter(stamps.get, stamps), key=stamps.__getitem__, reverse=True)[:_MOST_RUNS]
            others = [name for name in stamps if not stamps[name]][:_MOST_RUNS]
            named = [name for name in stamps if name in plan.arguments]
            for name in others if plan.is_sweep else ():
                self._mirror_beside_the_runs(f"{plan.runs}/{name}")
            self._link_all(plan.runs, [*runs, *others, *named])

    def _mirror_beside_the_runs(self, top: str) -> None:
        """Treats another program's folder as any small one of the project, so that the tasks' files stay apart."""
        if os.path.islink(top) or any(os.path.exists(f"{top}/{mark}") for mark in ("submissions", ".jaxhpc")):
            return
        found = folders_below(top, min(self._room_beside_the_runs, _MOST_IN_A_SMALL_FOLDER))
        if found and self._place(top):
            self._room_beside_the_runs -= found[1]
            self._beside_the_runs.update(found[0])
            for folder in found[0]:
                self._make_real(folder)

    def _add_git(self) -> None:
        path, copy = f"{self._plan.project}/.git", self._folders.work / "git"
        if path not in self._placed and repository.as_submitted(self._plan.code, copy) and self._place(path):
            link(str(copy), self._root + path)

    def _add_folders_behind_links(self) -> None:
        """Treats a link such as outputs -> /scratch/ada/outputs as a folder of the project.

        The folder is mirrored under its real path, so that every path to it has the same twin.
        """
        plan = self._plan
        for top in dict.fromkeys([plan.start, plan.project] if plan.is_sweep else []):
            for entry in list(os.scandir(top)):
                if not (entry.is_symlink() and entry.is_dir()) or entry.path in self._placed:
                    continue
                real, ours = os.path.realpath(entry.path), [plan.project, os.path.realpath(plan.runs)]
                if real in self._real or is_within(real, [*ours, *plan.shared]) or _holds(real, ours):
                    continue
                # On another disk, the task's files would fill the quota that the link is meant to spare.
                is_on_our_disk = entry.stat().st_dev == os.stat(self._root).st_dev
                inner = self._folders_of_its_own(entry.name, real) if is_on_our_disk else []
                if inner and self._place(real):
                    self._make_real_unless_anothers(inner)
                    self._names[real] = entry.path
                    self._users_links.append(entry.path)
                    self._placed.add(entry.path)
                    link(self._root + real, self._root + entry.path)

    def _make_real_unless_anothers(self, folders: Iterable[str]) -> None:
        has_claims = self._claims.exist()
        for path in (path for path in folders if not is_within(path, self._plan.hidden)):
            if not has_claims or (self._source_of(path) and os.path.dirname(path) in self._real):
                self._make_real(path)

    def _link_above_the_project(self) -> None:
        """Makes `../data` work. The nearest folders come first.

        Of a crowded folder further up, such as /home, only the entries that the work names are linked.
        """
        plan, room = self._plan, _MOST_ABOVE_THE_PROJECT
        above = [folder for folder in self._real if not self._is_listed_whole(folder) and folder != plan.runs]
        for folder in sorted(above, key=len, reverse=True):
            is_far = is_within(os.path.dirname(os.path.dirname(plan.project)), [folder]) or (
                _holds(folder, self._names) and not is_within(plan.project, [folder])
            )
            with suppress(OSError), os.scandir(folder) as listing:
                names = [entry.name for entry in islice(listing, room + 1)]
                if is_far and len(names) > _MOST_IN_A_FAR_FOLDER:
                    names = [
                        name for name in names if name in _SOUGHT_UPWARD or self._mentions.has_word(name)
                    ]
                if len(names) <= room:
                    room -= len(names)
                    self._link_all(folder, names)

    def _is_listed_whole(self, folder: str) -> bool:
        plan = self._plan
        is_runs = folder == plan.runs and folder not in (plan.start, plan.project)
        return not is_runs and (folder == plan.start or is_within(folder, [plan.project, *self._names]))

    def _link_all(self, folder: str, names: Iterable[str]) -> None:
        prefix = os.path.join(folder, "")
        for path in (prefix + name for name in names if name not in (*LOCK_FILES, "__pycache__")):
            if path not in self._placed:
                self._placed.add(path)
                link(path, self._root + path)

    def _link_the_project(self, is_first: bool) -> None:
        has_claims = self._plan.is_sweep and self._claims.exist()
        left = list(filter(self._is_listed_whole, self._real))
        for folder in left:
            try:
                changed_at = os.stat(folder).st_mtime_ns
                entries = [] if changed_at == self._real[folder] else list(os.scandir(folder))
            except OSError:  # it has been deleted since the freeze
                continue
            self._real[folder] = changed_at
            if entries and not is_first and real_path(self._root + folder) != self._root + folder:
                continue  # a link has taken its place, and new links would land in the project
            for entry in entries:
                if entry.path in self._placed or entry.name in (*LOCK_FILES, "__pycache__"):
                    continue
                # A claim is made before its file, so it is looked for after the listing.
                has_claims = has_claims or (self._plan.is_sweep and self._claims.exist())
                source = self._source_of(entry.path) if has_claims else entry.path
                is_folder = entry.is_dir(follow_symlinks=False)
                inner = []
                if source and is_first and is_folder and self._plan.is_sweep:
                    inner = self._folders_of_its_own(entry.name, entry.path)
                    self._make_real_unless_anothers(inner)
                    left += filter(self._real.__contains__, inner)
                self._placed.add(entry.path)
                if not inner and (source or entry.is_file()):
                    self._linked.append(entry.path)
                if source and not inner:
                    self._link_entry(entry, source)

    def _link_entry(self, entry: os.DirEntry[str], source: str) -> None:
        if entry.is_symlink():
            self._users_links.append(entry.path)
        with suppress(FileExistsError, FileNotFoundError):  # the work has been quicker
            link(source, self._root + entry.path)

    def _source_of(self, path: str) -> str | None:
        """Says what a link for this path should lead to. What another task has written is not shown."""
        claim = self._claims.on(path)
        if not claim or claim.task == str(self._folders.task) or claim.kind in (APPENDED, CONTESTED):
            return path
        if claim.is_only_opened():
            return path
        original = self._claims.original(path)
        return original if os.path.exists(original) else None

    def _folders_of_its_own(self, name: str, path: str) -> list[str]:
        """Lists the folders at and below a path that are to be real ones.

        In a sweep, a folder that may take outputs is mirrored, so that each task's new files stay apart.
        It is mirrored whole or not at all. A program that walks it would pass over a link to a folder.
        """
        if name[0] == ".":
            return []
        is_for_outputs = OUTPUT_FOLDER.fullmatch(name)
        most = self._output_room if is_for_outputs else min(self._small_room, _MOST_IN_A_SMALL_FOLDER)
        found = folders_below(path, most)
        if not found or is_environment(path) or os.path.ismount(path):
            return []
        folders, count = found
        if is_for_outputs:
            self._output_room -= count
        elif DATA_FOLDER.fullmatch(name) and self._has_data(path):
            return []
        else:
            self._small_room -= count
        return folders

    def _has_data(self, folder: str) -> bool:
        names = (name for name in os.listdir(folder) if name[0] != "." and not name.endswith(".md"))
        return any(self._source_of(f"{folder}/{name}") for name in names)

    def _beside_the_project(self) -> list[str]:
        """Lists folders such as ../results. Caches and environments lie there too, and are meant to be shared."""
        above = os.path.dirname(self._plan.project)
        prefix = os.path.join(above, "")
        names = (path.removeprefix(prefix) for path in self._placed if path.startswith(prefix))
        return [prefix + name for name in names if "/" not in name and OUTPUT_FOLDER.fullmatch(name)]


def adopt(folders: TaskFolders, plan: Plan) -> Layout:
    """Describes a mirror that the scheduler has filled, on a node that cannot see the project."""
    root, real, copies = folders.root, [], dict[str, tuple[int, int]]()
    for parent, _, names in os.walk(root):
        real.append(parent[len(root) :] or "/")
        for file in (f"{parent}/{name}" for name in names if not os.access(f"{parent}/{name}", os.W_OK)):
            os.chmod(file, os.stat(file).st_mode | 0o200)  # frozen files are stored read-only
        copies |= {f"{parent}/{name}"[len(root) :]: signature(f"{parent}/{name}") for name in names}
    inner = [f for f in real if is_within(f, [plan.project]) and not is_within(plan.start, [f])]
    frozen = {path: f"{plan.code.folder}/{plan.code.name_of(path)}" for path in copies}
    return Layout(
        plan.start,
        plan.project,
        plan.is_sweep,
        real,
        inner,
        copies,
        frozen,
        sees_project=False,
        author=plan.author,
    )
