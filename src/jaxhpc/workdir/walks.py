"""Lets Python's walks find the data where the mirror's links are not hidden, as on macOS.

guard.py loads it only there, and under the same rules.
"""

from __future__ import annotations

import os

from .claims import add_to_list
from .links import is_environment, is_within, link, real_path, target_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

MOST_WALKED = 100_000


class Walks:
    def __init__(self, settings: dict[str, Any], end_task: Callable[[str], NoReturn]) -> None:
        self._settings, self._root, self._end_task = settings, settings["root"], end_task
        self._left_linked = [*settings["free"], settings["runs"]]

    def handlers(self) -> dict[str, Callable[..., None]]:
        """Returns a handler for the audit event of each kind of walk."""
        return {
            "os.walk": lambda top, *more: None if more[-1] else self._on_walk(top),
            "os.fwalk": lambda top, *_: self._on_walk(top),
            "pathlib.Path.walk": lambda top, *_: self._on_walk(top),
            "pathlib.Path.rglob": lambda top, *_: self._on_walk(top),
            "pathlib.Path.glob": self._on_glob,
        }

    def _on_glob(self, top: Any, pattern: Any) -> None:
        fixed, recursive, _ = str(pattern).partition("**")
        if recursive:
            self._on_walk(os.path.join(top, os.path.dirname(fixed.partition("*")[0])))

    def _on_walk(self, top: Any) -> None:
        """Makes real folders of the linked ones below `top`, since os.walk and rglob pass over a link."""
        start, room = real_path(os.fsdecode(top)), MOST_WALKED
        left = [start] if is_within(start, [self._root]) else []
        while left:
            for entry in list(os.scandir(left.pop())):
                if entry.name.startswith(".") or not entry.is_dir() or is_environment(entry.path):
                    continue
                target = target_of(entry.path)
                if (
                    target
                    and not os.path.islink(target)
                    and not is_within(real_path(target), self._left_linked)
                ):
                    names = os.listdir(target)
                    room -= len(names)
                    if room < 0:
                        self._end_task(
                            f"It walks through {start[len(self._root) :]}, which has over {MOST_WALKED:,} files, and a "
                            "walk needs a link to each. Walk the data's own folder, or submit with --no-isolate."
                        )
                    self._expand(entry.path, target, names)
                if not os.path.islink(entry.path):
                    left.append(entry.path)

    def _expand(self, path: str, target: str, names: list[str]) -> None:
        draft = os.path.join(self._settings["scratch"], os.urandom(8).hex())
        os.mkdir(draft)
        for name in names:
            link(os.path.join(target, name), os.path.join(draft, name))
        add_to_list(self._settings["expanded"], path[len(self._root) :])
        try:
            os.unlink(path)
            os.rename(draft, path)
        except OSError:
            pass  # another process of the task has just done the same
