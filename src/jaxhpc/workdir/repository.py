"""Shows a task the commit that was submitted, since scripts and trackers record it beside their results."""

import os
import shutil
import subprocess
from pathlib import Path

from jaxhpc.model.work import Code

_BESIDE_THE_HISTORY = ("info", "lfs", "modules")


def as_submitted(code: Code, copy: Path) -> bool:
    """Makes a copy of the project's .git, if the user has committed or changed branch since. Says whether it has.

    The copy borrows the history, so it is small.
    """
    live = Path(str(code.project), ".git")
    if not code.git_head:
        return False
    commit, branch = code.git_head

    def git(*words: str | Path) -> None:
        subprocess.run(["git", f"--git-dir={copy}", *words], check=True, capture_output=True)

    try:
        if (live / "logs/HEAD").stat().st_mtime <= code.frozen_at:
            return False
        subprocess.run(["git", "clone", "--shared", "--mirror", live, copy], check=True, capture_output=True)
        shutil.copyfile(live / "config", copy / "config")
        for name in filter(_BESIDE_THE_HISTORY.__contains__, os.listdir(live)):
            shutil.rmtree(copy / name, ignore_errors=True)
            (copy / name).symlink_to(live / name)
        (copy / branch).parent.mkdir(parents=True, exist_ok=True)
        # git would leave the branch packed, and some scripts read this file.
        (copy / branch).write_text(f"{commit}\n")
        if branch != "HEAD":
            git("symbolic-ref", "HEAD", branch)
        git("read-tree", commit)
    except (OSError, subprocess.CalledProcessError):  # as on a node with no git, where no script can ask
        return False
    return True
