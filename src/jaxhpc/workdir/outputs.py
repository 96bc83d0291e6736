"""Moves what a task wrote by relative paths: from its mirror to its folder and back, and on into the project."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from jaxhpc._util.environment import PRELOAD
from jaxhpc._util.files import are_equal, link_or_copy, move, regular_files, replacing
from jaxhpc._util.locks import in_turn
from jaxhpc.model.project import LOCK_FILES, MANIFESTS, RESULT_FILE
from jaxhpc.workdir.claims import CONTESTED, MERGED, PUBLISHED, Claim, Claims, add_to_list, read_list
from jaxhpc.workdir.folders import Layout, TaskFolders, Written
from jaxhpc.workdir.guard import EVENT_FILE
from jaxhpc.workdir.lineage import Lineage
from jaxhpc.workdir.links import SHOWN_MARK, is_within, real_path, signature, target_of

_NOT_OUTPUTS = ("__pycache__", ".venv", ".pixi", ".ipynb_checkpoints")


# Between the mirror and the task's folder.


def _is_new(entry: os.DirEntry[str], path: str, layout: Layout) -> bool:
    if entry.name in _NOT_OUTPUTS or target_of(entry.path):
        return False
    status = entry.stat(follow_symlinks=False)
    as_given = layout.copies.get(path)
    if not as_given and path in layout.linked:  # the guard may have copied a file that was then only read
        with suppress(OSError):
            as_given = signature(os.path.realpath(path))
    return as_given != (status.st_size, status.st_mtime_ns)


def _new_paths(folders: TaskFolders, layout: Layout, real: set[str]) -> Iterator[str]:
    """Lists the outermost files and folders that the work has made or changed."""
    left = ["/"]
    while left:
        for entry in list(os.scandir(folders.root + left.pop())):
            path = entry.path[len(folders.root) :]
            if path in real and entry.is_dir(follow_symlinks=False):
                left.append(path)
            elif _is_new(entry, path, layout):
                yield path


def show_new_files(folders: TaskFolders, layout: Layout) -> None:
    """Links a running task's new files into its folder, where they will lie when it has ended."""
    real, written = {*layout.folders, *read_list(str(folders.work / "expanded"))}, folders.written()
    shown = {}
    for entry in os.scandir(folders.root + layout.start):
        path, name = entry.path[len(folders.root) :], folders.output / entry.name
        if path not in real and not os.path.lexists(name) and _is_new(entry, path, layout):
            name.symlink_to(f"{SHOWN_MARK}{folders.task}/root{path}")
            shown[path] = entry.name
    if shown:
        folders.save_written(replace(written, kept_at=written.kept_at | shown))


def _place_for(path: str, layout: Layout, output: Path) -> str:
    """Chooses a free name in the task's folder. If it can, that is the relative path that the work used."""
    for folder, name in layout.names.items():
        if is_within(path, [folder]):
            path = name + path.removeprefix(folder)
    if is_within(path, [layout.project]):
        places = [f"files/{os.path.relpath(path, layout.project)}"]
    else:
        places = [f"other-files{path}"]
    if is_within(path, [layout.start]):
        places.insert(0, os.path.relpath(path, layout.start))
    for place in places:
        parents = [output / parent for parent in Path(place).parents]
        if not os.path.lexists(output / place) and not any(parent.is_file() for parent in parents):
            return place
    names = (f"{os.path.basename(path)}.{number}" for number in count(2))
    return next(name for name in names if not os.path.lexists(output / name))


def put_away(folders: TaskFolders, layout: Layout) -> None:
    """Moves the work's new files to the task's folder. If it is cut short, it can be called again."""
    folders.output.mkdir(parents=True, exist_ok=True)
    for entry in list(os.scandir(folders.output)):
        if entry.is_symlink() and target_of(entry.path, SHOWN_MARK):
            os.unlink(entry.path)
    expanded = read_list(str(folders.work / "expanded"))
    output_folders = {*layout.output_folders, *(p for p in expanded if is_within(p, [layout.project]))}
    before = folders.written()
    kept_at = {path: at for path, at in before.kept_at.items() if os.path.lexists(folders.output / at)}
    moves = {}
    for path in sorted(_new_paths(folders, layout, {*layout.folders, *expanded})):
        if not _has_frozen_content(folders, path, layout):
            moves[path] = _place_for(path, layout, folders.output)
    kept_at |= moves
    for_project = [
        path
        for path in kept_at
        if not before.stays_apart
        and (path in before.for_project or _belongs_in_project(path, layout, output_folders))
    ]
    given = {*before.removed, *layout.linked, *layout.output_folders} if before.stays_apart else set()
    written = Written(
        kept_at,
        for_project,
        frozen={path: layout.frozen[path] for path in for_project if path in layout.frozen},
        unseen=[] if layout.sees_project else [path for path in for_project if path not in layout.copies],
        is_sweep=layout.is_sweep,
        author=layout.author,
        stays_apart=before.stays_apart,
        removed=sorted(path for path in given - kept_at.keys() if not os.path.lexists(folders.root + path)),
    )
    folders.save_written(written)
    for path, place in moves.items():
        move(folders.root + path, folders.output / place)


def _has_frozen_content(folders: TaskFolders, path: str, layout: Layout) -> bool:
    if path not in layout.frozen or path == f"{layout.start}/{RESULT_FILE}" or not layout.sees_project:
        return False
    return are_equal(folders.root + path, str(folders.run / layout.frozen[path]))


def _belongs_in_project(path: str, layout: Layout, output_folders: set[str]) -> bool:
    name = os.path.basename(path)
    if path == f"{layout.start}/{RESULT_FILE}" or name in (*LOCK_FILES, *MANIFESTS):
        return False
    return os.path.dirname(path) in output_folders or path in layout.frozen or path in layout.linked


def bring_back(folders: TaskFolders) -> None:
    """Returns to the mirror what earlier starts wrote, so that the work finds it where it left it."""
    for path, place in own_files(folders).items():
        kept, mirror = folders.output / place, folders.root + path
        if os.path.isdir(mirror) and kept.is_dir():
            shutil.copytree(kept, mirror, symlinks=True, dirs_exist_ok=True, copy_function=move)
            shutil.rmtree(kept)
        else:
            move(kept, mirror)
        _remove_empty_parents(kept, folders.output)


def own_files(folders: TaskFolders) -> dict[str, str]:
    places = folders.written().kept_at.items()
    return {path: place for path, place in places if os.path.lexists(folders.output / place)}


def _remove_empty_parents(path: Path, top: Path) -> None:
    with suppress(OSError):
        for parent in path.relative_to(top).parents[:-1]:
            (top / parent).rmdir()


def take_down(folders: TaskFolders) -> None:
    """Puts the work's files away, and removes the mirror with its links."""
    if os.environ.get(PRELOAD, "").endswith(f"\t{real_path(folders.root)}/"):
        return  # this process is a part of that task, and would follow the links that are hidden from it
    layout = folders.layout()
    if layout:  # without one, nothing of the task's has been put in
        put_away(folders, layout)
        folders.layout_file.unlink()
    shutil.rmtree(folders.work, ignore_errors=True)


# From the task's folder into the project.


def publish(folders: TaskFolders, keeps_warnings: bool = False) -> list[str]:
    """Moves into the project what a completed task wrote in the project's folders. Returns warnings."""
    if not folders.written().for_project:
        return []
    with in_turn(folders.run / ".publishing"):
        written = folders.written()
        warnings = list(filter(None, (_publish_one(folders, written, path) for path in written.for_project)))
        if written.for_project:
            folders.save_written(
                replace(written, for_project=[], warnings=warnings if keeps_warnings else [])
            )
    return warnings


def _publish_one(folders: TaskFolders, written: Written, path: str) -> str | None:
    kept = folders.output / written.kept_at[path]
    try:
        if not os.path.lexists(kept) or are_equal(str(kept), path):
            return None
        if kept.is_symlink() and os.path.islink(path):  # such as wandb's latest-run. The last task's holds.
            move(kept, path)
            _remove_empty_parents(kept, folders.output)
            return None
        reason = _reason_to_keep(folders, written, str(kept), path)
        if not reason:
            _note_event_files(folders, kept, path)
            _move_into_project(folders, str(kept), path, written.is_sweep)
            _remove_empty_parents(kept, folders.output)
            if written.author:
                with suppress(OSError):
                    Lineage(*folders.lineage_arguments(written.author)).add(os.path.realpath(path))
            return None
    except OSError as error:
        reason = f"It could not be moved: {error.strerror}."
    return f"The {path} that this task wrote is in the task's own folder, and not in the project. {reason}"


def _note_event_files(folders: TaskFolders, kept: Path, path: str) -> None:
    """Notes where the task's TensorBoard files will be. In the project, they lie among those of other tasks."""
    for file in regular_files(kept) if kept.is_dir() else [kept]:
        if EVENT_FILE in file.name:
            moved = os.path.normpath(os.path.join(path, file.relative_to(kept)))
            add_to_list(folders.claims.list_of_event_files(str(folders.task)), moved)


def _reason_to_keep(folders: TaskFolders, written: Written, kept: str, path: str) -> str | None:
    claims, overlap = folders.claims, list(_overlap(kept, path))
    rivals = [claim for claim in map(claims.nearest, overlap) if claim and claim.task != str(folders.task)]
    earlier = claims.on(path)
    if rivals or (earlier and earlier.kind == CONTESTED):
        for claim in {claim.path: claim for claim in rivals if claim.kind == PUBLISHED}.values():
            _withdraw(folders, claim)
        return "Other tasks wrote it too, so each has its own. If they are meant to use it together, use --share."
    frozen = folders.run / written.frozen.get(path, "")
    if overlap and frozen.is_file():
        is_edited = not are_equal(str(frozen), path)
        return "The project's has changed since the run was submitted." if is_edited else None
    if overlap and path in written.unseen:
        return (
            "The project has one that the task could not see. To let a task replace it, send it with --input."
        )
    return None


def _overlap(kept: str, path: str) -> Iterator[str]:
    """Lists the project's files that would be replaced by other content."""
    if os.path.isdir(kept) and os.path.isdir(path):
        for name in os.listdir(kept):
            yield from _overlap(f"{kept}/{name}", f"{path}/{name}")
    elif os.path.lexists(path) and not are_equal(kept, path):
        yield path


def _move_into_project(folders: TaskFolders, kept: str, path: str, is_sweep: bool) -> None:
    claims, task = folders.claims, str(folders.task)
    if os.path.isdir(kept) and not os.path.islink(kept) and os.path.isdir(path):
        claim = claims.on(path)
        if claim and claim.kind == PUBLISHED:
            claims.replace(Claim(path, claim.task, MERGED))
        for name in os.listdir(kept):
            if not are_equal(f"{kept}/{name}", f"{path}/{name}"):
                _move_into_project(folders, f"{kept}/{name}", f"{path}/{name}", is_sweep)
        shutil.rmtree(kept)
        return
    target = os.path.realpath(path)  # the user's own link stays one
    if is_sweep and os.path.isfile(target):
        _keep_original(claims, path, target)
    claims.replace(Claim(path, task, PUBLISHED, os.path.relpath(kept, folders.output)))
    if os.path.isfile(target) and os.path.isfile(kept):
        shutil.copymode(target, kept)
    move(kept, target)


def _keep_original(claims: Claims, path: str, target: str) -> None:
    os.makedirs(claims.folder, 0o700, exist_ok=True)  # the original may have been in a private folder
    try:
        os.link(target, claims.original(path))
    except FileExistsError:
        pass
    except OSError:  # on another disk
        shutil.copy2(target, claims.original(path))


def _withdraw(folders: TaskFolders, claim: Claim) -> None:
    """Gives a published path back to its task. Left in the project, it would pass for the result of them all."""
    claims, target = folders.claims, os.path.realpath(claim.path)
    kept = TaskFolders(folders.run, int(claim.task)).output / claim.detail
    original = claims.original(claim.path)
    if os.path.exists(original):  # a running task may be reading it, so it must not be missing or half there
        kept.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(target, str(kept))
        with replacing(Path(target)) as draft:
            shutil.copy2(original, draft)
    else:
        move(target, kept)
    claims.replace(Claim(claim.path, claim.task, CONTESTED))


# For a retry.


def files_of_task(folders: TaskFolders, until: float) -> dict[str, Path]:
    """Finds all that a task has written. Each has the name that the task used, which is relative in its own folders."""
    files = {str(file.relative_to(folders.output)): file for file in regular_files(folders.output)}
    return files | still_in_mirror(folders) | {path: Path(path) for path in made_in_project(folders, until)}


def still_in_mirror(folders: TaskFolders) -> dict[str, Path]:
    """Finds the new files of a task that has not put them away, by their relative paths."""
    layout = folders.layout()
    if not layout:
        return {}
    new = [Path(folders.root + path) for path in _new_paths(folders, layout, set(layout.folders))]
    files = [file for path in new for file in (regular_files(path) if path.is_dir() else [path])]
    return {os.path.relpath(file, folders.root + layout.start): file for file in files}


def made_in_project(folders: TaskFolders, until: float) -> list[str]:
    """Lists what the task created in the project's own folders, unless that has changed after the time `until`."""
    paths = dict.fromkeys(read_list(folders.claims.list_of_new_files(str(folders.task))))
    return [path for path in paths if os.path.lexists(path) and os.lstat(path).st_mtime <= until]


def set_aside(folders: TaskFolders, until: float, to: Path) -> None:
    """Moves all that the task has written to a new folder, so that its next attempt finds nothing."""
    made = made_in_project(folders, until)
    if folders.output.exists():
        folders.output.rename(to)
    for path in made:
        if os.path.lexists(path):  # it may have gone with its folder
            move(path, f"{to}/other-files{path}")
    folders.written_file.unlink(missing_ok=True)
    Path(folders.claims.list_of_new_files(str(folders.task))).unlink(missing_ok=True)
    Path(folders.claims.list_of_event_files(str(folders.task))).unlink(missing_ok=True)
