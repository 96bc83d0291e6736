"""Follows a file to which a scheduler appends events."""

import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from jaxhpc.schedulers.states import BatchStates


class EventLog(ABC):
    """Reads only what is new, so that watching a large array stays cheap."""

    END_OF_EVENT: ClassVar[bytes]

    def __init__(self, path: Path) -> None:
        self.path = path
        self.states = BatchStates()
        self._offset = 0
        self._lock = threading.Lock()

    def read(self) -> BatchStates:
        with self._lock:
            try:
                with self.path.open("rb") as file:
                    file.seek(self._offset)
                    new = file.read()
            except FileNotFoundError:
                return self.states
            *events, unfinished = new.split(self.END_OF_EVENT)
            self._offset += len(new) - len(unfinished)
            for event in events:
                self.apply(event.decode(errors="replace"))
            return self.states

    @abstractmethod
    def apply(self, event: str) -> None: ...
