"""`jaxhpc.Checkpointer`: when to save, and when to leave."""

import json
import operator
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

import jax

from jaxhpc.environment import ARGUMENTS, OUTPUT
from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.files import write_atomically
from jaxhpc.messages import warn
from jaxhpc.node import signals
from jaxhpc.node.checkpoints.store import Store, from_every_rank
from jaxhpc.processes import handled
from jaxhpc.schedulers import this_place

State = TypeVar("State")

_DEFAULT_SECONDS = 600
_SECONDS_BETWEEN_TALKS, _MOST_STEPS_BETWEEN_TALKS = 0.5, 100
_MOST_FRUITLESS_STARTS = 5


class Checkpointer:
    """Saves training in the background, and on eviction saves it on every rank and leaves.

        with jaxhpc.Checkpointer(every_steps=100) as checkpoints:
            state, start = checkpoints.restore(state)
            for step in range(start, steps):
                state = train_step(state)
                checkpoints.update(step + 1, state)

    With neither `every_steps` nor `every_seconds`, it saves every ten minutes. Every rank makes the same calls.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int = 3,
    ) -> None:
        for name, value in {"every_steps": every_steps, "every_seconds": every_seconds, "keep": keep}.items():
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise BadInput(f"{name} is {value!r}. Give a number above 0.")
        self._place = this_place()
        self.folder = Path(folder or self._default_folder()).expanduser().absolute()
        self._every_steps, self._keep = every_steps, max(1, int(keep))
        self._every_seconds = every_seconds or (float("inf") if every_steps else _DEFAULT_SECONDS)
        self._open: Store | None = None

    def _default_folder(self) -> Path:
        if OUTPUT in os.environ:
            return Path(os.environ[OUTPUT], "checkpoints")
        return Path("checkpoints", self._place.task)

    def __enter__(self) -> Self:
        if self._place.ranks > 1 and not jax.distributed.is_initialized():
            raise JaxhpcError(
                "This job's ranks would overwrite each other's checkpoints. Call jaxhpc.initialize() first."
            )
        self._signal: int | None = None
        self._step: int | None = None
        self._state: Any = None
        self._saved_step, self._save_seconds = 0, 0.0
        self._saved_at = self._talked_at = time.monotonic()
        self._until_talk = self._between_talks = 1
        self._leave_at = signals.time_to_leave() or float("inf")
        self._handlers = ExitStack()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._open = Store(self.folder, self._keep)
        if threading.current_thread() is threading.main_thread():
            self._handlers.enter_context(
                handled(signals.EVICTION, lambda number: setattr(self, "_signal", number))
            )
        return self

    @property
    def _store(self) -> Store:
        if self._open is None:
            raise JaxhpcError(
                "Use it in a with block: with jaxhpc.Checkpointer(every_steps=100) as checkpoints:"
            )
        return self._open

    def restore(self, state: State) -> tuple[State, int]:
        """The latest state, laid out as `state` is, and its step. With no checkpoint, `state` itself and 0."""
        state, step = self._store.restore(state) or (state, 0)
        self._step = self._saved_step = step
        if jax.process_index() == 0:
            self._count_fruitless_starts(step)
            self._note_arguments(step)
            if step:
                print(f"jaxhpc: resuming from step {step} in {self.folder}", flush=True)
        return state, step

    def update(self, step: int, state: Any) -> None:
        """Call it after each step, with the number of steps done. If the job must leave, it does not return."""
        store, step = self._store, operator.index(step)
        if self._step is None and store.steps():
            raise BadInput(
                f"{self.folder} already holds checkpoints. Call restore first, or use another folder."
            )
        if self._step and step <= self._step:
            raise BadInput(
                f"update got step {step} after step {self._step}. Loop over range(start, steps), and pass step + 1."
            )
        self._step, self._state = step, state
        must_leave, due = self._agree(state)
        if must_leave:
            self._leave()
        if due or (self._every_steps and step // self._every_steps > self._saved_step // self._every_steps):
            self._save()

    def _agree(self, state: Any) -> tuple[bool, bool]:
        """Whether to leave, and whether a save is due by the clock. Ranks talk every few steps: it costs milliseconds."""
        self._until_talk -= 1
        if self._until_talk:
            return False, False
        several = jax.process_count() > 1
        if several:
            jax.block_until_ready(state)  # or this exchange could cross the step's own
        self._store.check()
        now = time.monotonic()
        elapsed, self._talked_at = now - self._talked_at, now
        out_of_time = time.time() + self._save_seconds >= self._leave_at
        leave, due, elapsed = from_every_rank(
            self._signal is not None or out_of_time, now - self._saved_at >= self._every_seconds, elapsed
        ).max(axis=0)
        if several:  # from a figure that all of them now have, so that all talk next at the same step
            fitting = int(self._between_talks * _SECONDS_BETWEEN_TALKS / max(elapsed, 1e-6))
            self._between_talks = max(1, min(fitting, 2 * self._between_talks, _MOST_STEPS_BETWEEN_TALKS))
        self._until_talk = self._between_talks
        return bool(leave), bool(due)

    def _save(self) -> None:
        if self._step is not None and self._step != self._saved_step:
            began = time.monotonic()
            self._store.save(self._step, jax.block_until_ready(self._state))
            self._saved_step, self._saved_at = self._step, time.monotonic()
            self._save_seconds = self._saved_at - began

    def _leave(self) -> NoReturn:
        self._save()
        self._store.wait()
        if jax.process_index() == 0:
            why = "told to leave" if self._signal else "time is nearly up"
            print(f"jaxhpc: {why}; step {self._step} is saved in {self.folder}", flush=True)
        signals.leave_for_requeue(self._signal, before_exit=lambda: from_every_rank(0))

    def _note_arguments(self, step: int) -> None:
        """More steps are a good reason to resume with other arguments. Another learning rate may not be."""
        path, now = self.folder / "arguments.txt", os.environ.get(ARGUMENTS)
        if now is None:
            return
        with suppress(OSError):
            if not step:
                write_atomically(path, now)
            elif (before := path.read_text(errors="surrogateescape")) != now:
                warn(
                    f"these checkpoints were begun with `{before}`, and go on with `{now}`. "
                    f"To start afresh, move {self.folder} away."
                )

    def _count_fruitless_starts(self, step: int) -> None:
        if not self._place.job:
            return
        path, now = (
            self.folder / "starts.json",
            {"task": self._place.task, "step": step, "starts": [self._place.start]},
        )
        with suppress(OSError, ValueError, KeyError):
            before = json.loads(path.read_text())
            if (before["task"], before["step"]) == (self._place.task, step):
                now["starts"] = starts = sorted({*before["starts"], self._place.start})
                if len(starts) > _MOST_FRUITLESS_STARTS:
                    raise JaxhpcError(
                        f"This job has started from step {step} {_MOST_FRUITLESS_STARTS} times and saved nothing more, "
                        "so it stops. Save more often, or ask for more time, and retry it."
                    )
        with suppress(OSError):  # a full disk must not stand in the way of a restore
            write_atomically(path, json.dumps(now))

    def __exit__(
        self, kind: type[BaseException] | None, _error: BaseException | None, _trace: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                arrays = (leaf for leaf in jax.tree.leaves(self._state) if isinstance(leaf, jax.Array))
                if not any(
                    array.is_deleted() for array in arrays
                ):  # as after a step that was donated and not reported
                    self._save()
                self._store.wait()
                self._store.close()
            elif jax.process_count() == 1:  # with more, the others may be dead, and a save waits for them
                with suppress(JaxhpcError):
                    self._store.wait()
        finally:
            self._open = self._state = None
            self._handlers.close()
        if (
            self._signal and kind is None
        ):  # it came after the last step, and is now the program's to deal with
            sys.stdout.flush()
            signal.raise_signal(self._signal)
