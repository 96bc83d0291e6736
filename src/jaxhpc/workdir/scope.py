"""Says which paths the guard keeps apart, and which the tasks of a run are meant to use together.

Like guard.py, it is loaded in every Python of a task, and uses only the standard library.
"""

from __future__ import annotations

import os

from .claims import read_list
from .lineage import is_named_like_a_checkpoint
from .links import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WORDS_FOR_OUTPUTS = {"out", "output", "result", "checkpoint", "ckpt", "experiment"}
_OF_TOOLS = (".git", ".hg", ".dvc", ".venv", ".pixi", "__pycache__")
_OF_JAXS_CACHE = ("-cache", "-atime")
_OF_LOCKS = (".lock", "_lock", "-lock", ".lck", ".lockfile", "/lock", "/lock.mdb")


class Scope:
    """`settings` are those that settings.py writes. Every path is absolute."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def is_guarded(self, path: str) -> bool:
        """Says whether a task may neither read nor overwrite what another has written there."""
        if self._is_shared(path):
            return False
        if is_within(path, self._settings["guarded"]):
            return True
        words = self.own_part(path).lower().translate(str.maketrans("_-.", "///")).split("/")
        if any(word.rstrip("s") in _WORDS_FOR_OUTPUTS for word in words):
            return not self._is_a_cache(path)
        # Not in a temporary folder, to which each task may copy the same weights.pt.
        return is_named_like_a_checkpoint(os.path.basename(path)) and self.may_be_an_output(path)

    def may_be_an_output(self, path: str) -> bool:
        """Judges any other path. It may be a download, which all may read. But no task may overwrite another's."""
        temporary = self._settings["temporary"]
        shared_part = os.path.commonpath([path, self._settings["start"]])
        is_the_nodes = any(is_within(path, [top]) and is_within(top, [shared_part]) for top in temporary)
        return not (is_the_nodes or self._is_shared(path) or self._is_a_cache(path))

    def holds_outputs(self, folder: str) -> bool:
        """Says whether a folder is a real one in the mirror, whose new files belong in the project."""
        return folder in self._settings["output_folders"] or folder in read_list(self._settings["expanded"])

    def own_part(self, path: str) -> str:
        """Cuts off the folders that a path shares with the starting folder, since their names say nothing of it."""
        return path[len(os.path.commonpath([path, self._settings["start"]])) :]

    def _is_shared(self, path: str) -> bool:
        """Says whether the user shares a path, or a tool that lets many use it at once."""
        if is_within(path, self._settings["free"]) or is_a_lock(path) or path.endswith(_OF_JAXS_CACHE):
            return True
        if self._is_jaxhpcs(path):
            return True
        if path.endswith("/.git/HEAD"):  # `git checkout` rewrites it
            return False
        folders = self.own_part(path).split("/")[:-1]
        is_hidden_at_home = path.startswith(f"{self._settings['home']}/.") and any(
            f[:1] == "." for f in folders
        )
        return is_hidden_at_home or any(
            name in _OF_TOOLS or name.startswith("xla_gpu_") or (name[:1] == "." and "cache" in name)
            for name in folders
        )

    def _is_jaxhpcs(self, path: str) -> bool:
        """Says whether a path in the folder of runs is ours. Scripts write there too, as TensorBoard's writers do."""
        runs = self._settings["runs"]
        if not is_within(path, [runs]):
            return False
        name = path[len(runs) :].lstrip("/").partition("/")[0]
        return name[:1] == "." or name == "submitit" or os.path.isdir(f"{runs}/{name}/submissions")

    def _is_a_cache(self, path: str) -> bool:
        """Judges a path outside the project."""
        names = self.own_part(path).lower().split("/")
        return path.startswith(("/dev/", "/proc/")) or any(
            name.startswith(".") or name.endswith(("cache", "caches", "site-packages")) for name in names
        )


def is_a_lock(path: str) -> bool:
    return path.lower().endswith(_OF_LOCKS)


def is_a_download(draft: str) -> bool:
    """Says whether a file that is being renamed comes from Hugging Face, and so is the same for all tasks."""
    return ".cache/huggingface/download/" in draft
