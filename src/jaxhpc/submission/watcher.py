"""Keeps the states of many jobs fresh, at a cost to the scheduler that does not grow with their number."""

import threading
import time
from collections.abc import Iterable
from dataclasses import replace

from jaxhpc.schedulers import scheduler_named
from jaxhpc.schedulers.states import UNFINISHED, Batch, BatchStates
from jaxhpc.schedulers.tools import SchedulerError

_LONGEST_PAUSE = 30.0
_QUEUE_CHECK_SECONDS = 300.0


class Watcher:
    def __init__(self, scheduler: str, ask_at_once: bool = False) -> None:
        self._scheduler = scheduler_named(scheduler)
        self._has_log = scheduler != "slurm"
        self._known: dict[Batch, BatchStates] = {}
        self._ended: set[Batch] = set()
        self._lock = threading.Lock()
        self._newest = time.monotonic()
        self._asked = float("-inf") if ask_at_once else self._newest
        self._refreshed = float("-inf")

    def add(self, batches: Iterable[Batch]) -> None:
        with self._lock:
            for batch in batches:
                if batch not in self._known:
                    self._known[batch], self._newest = BatchStates(), time.monotonic()
                    self._refreshed = min(self._refreshed, self._newest - 1.5)

    def states(self, batch: Batch, force: bool = False) -> BatchStates:
        self.add([batch])
        with self._lock:
            now = time.monotonic()
            # A young job is watched closely, and an old one seldom.
            pause = 0.2 if self._has_log else min(_LONGEST_PAUSE, max(2, (now - self._newest) / 10))
            if batch not in self._ended and now - self._refreshed > (0.1 if force else pause):
                self._refresh()
            return self._known[batch]

    def _refresh(self) -> None:
        ask = time.monotonic() - self._asked > _QUEUE_CHECK_SECONDS
        batches = [batch for batch in self._known if batch not in self._ended]
        try:
            found = self._scheduler.states(batches, ask)
        except SchedulerError as error:  # a scheduler that is silent for a moment changes nothing
            found = {batch.id: replace(self._known[batch], silence=str(error)) for batch in batches}
        for batch in batches:
            states = self._known[batch] = found[batch.id]
            if all(states[index].state not in UNFINISHED for index in range(batch.size or 1)):
                self._ended.add(batch)
        self._refreshed = time.monotonic()
        if ask:
            self._asked = self._refreshed
