"""Writes what the guard must know of a task. Each Python of the task reads that as it starts, and so does the supervisor."""

import marshal
import os
from collections.abc import Iterable

from jaxhpc.workdir.folders import Layout, Plan, TaskFolders


def write_settings(
    folders: TaskFolders, plan: Plan, layout: Layout, outputs_elsewhere: Iterable[str], is_redirected: bool
) -> None:
    """Writes the file that `guard.read_settings` reads.

    `outputs_elsewhere` are guarded as the project is. With `is_redirected`, Python's imports and `open` are led
    from the live project to the task's copies.
    """
    work, runs = folders.work, os.path.realpath(plan.runs)
    shared = [os.path.realpath(path) for path in plan.shared]
    settings = {
        "root": folders.root,
        "task": str(folders.task),
        "output": str(folders.output),
        "start": plan.start,
        "project": plan.project,
        "frozen": str(folders.run / str(plan.code.folder)),
        "runs": runs,
        "home": os.path.realpath(os.path.expanduser("~")),
        "temporary": _temporary_folders(),
        "is_sweep": plan.is_sweep,
        "run_began": int(plan.run_began),
        "waited": plan.waited,
        "started": folders.owner_file.stat().st_mtime,
        "claims": folders.claims.folder,
        "lineage": folders.lineage_arguments(plan.author),
        "trusted_runs": None if plan.resumes else [run.name for run in plan.earlier_runs],
        "guarded": [plan.project, plan.start, runs, *map(os.path.realpath, outputs_elsewhere)],
        "shared": shared,
        "free": [*shared, str(folders.run), *map(os.path.realpath, plan.unguarded)],
        "folders": layout.folders,
        "output_folders": layout.output_folders,
        "redirected": list(layout.frozen) if is_redirected else [],
        "scratch": str(work),
        "expanded": str(work / "expanded"),
        "databases": str(work / "databases"),
        "stopped": str(work / "stopped"),
    }
    (work / "guard").write_bytes(marshal.dumps(settings, 2))  # JSON would slow the start of every Python


def _temporary_folders() -> list[str]:
    """Lists the folders that belong to the node, with the job's own first."""
    folders = [*map(os.environ.get, ["SLURM_TMPDIR", "TMPDIR"]), "/tmp", "/var/tmp", "/run"]
    return [os.path.realpath(folder) for folder in folders if folder]
