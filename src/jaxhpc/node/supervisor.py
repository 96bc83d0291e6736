"""Watches the user's process: keeps its time limit, passes signals on, and ends it when another rank fails."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jaxhpc.environment import changed_environment, scheduler_of_job
from jaxhpc.messages import say
from jaxhpc.node import signals
from jaxhpc.node.peers import PEERS, Peers
from jaxhpc.processes import describe_exit, die_with_parent, handled
from jaxhpc.schedulers import scheduler_named, this_place
from jaxhpc.schedulers.states import NOT_REQUEUED, REQUEUE, Cause
from jaxhpc.schedulers.tools import SchedulerError
from jaxhpc.wording import duration

_GRACE_SECONDS = 4
_SETTLE_SECONDS = 1
_LINGER_SECONDS, _LINGER_SECONDS_IF_KILLED = 0.5, 3


@dataclass(frozen=True)
class Ending:
    exit_code: int = 0
    """Minus the signal's number, if one killed it."""
    reason: str = ""
    cause: Cause | None = None
    peak_mb: int | None = None
    failed_rank: int | None = None
    """Another rank, whose failure ended this one."""
    runs_again: bool = False
    signalled: int | None = None
    """What the scheduler, or someone else, sent."""


class Supervisor:
    def __init__(
        self,
        peers_folder: Path,
        seconds: float | None = None,
        warning: float = signals.WARNING_SECONDS,
        disowned: Callable[[], bool] = lambda: False,
    ) -> None:
        self._disowned = disowned
        self.place = this_place()
        self.peers = Peers(peers_folder, self.place)
        name, now = scheduler_of_job(), time.time()
        self._scheduler = scheduler_named(name) if name else None
        self._on_cluster = name not in (None, "local")
        self._limit = seconds or (self.place.ends_at and self.place.ends_at - now)
        self._deadline = min(filter(None, [seconds and now + seconds, self.place.ends_at]), default=None)
        self._warning = min(warning, (self._limit or 0) / 4)
        self._keeps_limit = bool(seconds)
        self._signalled: int | None = None

    def run(self, command: Sequence[str], changes: Mapping[str, str | None], name: str) -> Ending:
        """Runs `command` with `changes` to the environment. `name` is what the messages call it."""
        with tempfile.TemporaryDirectory(prefix="jaxhpc-") as private:
            requeue_file = Path(private, "requeue")
            environment = changed_environment(
                {
                    **changes,
                    signals.REQUEUE_FILE: str(requeue_file),
                    signals.LEAVE_AT: str(self._deadline - self._warning) if self._deadline else None,
                    PEERS: str(self.peers.parent),
                }
            )
            with subprocess.Popen(command, env=environment, preexec_fn=die_with_parent) as child:
                try:
                    ending = self._wait(child, name)
                except KeyboardInterrupt:
                    _let_it_tidy_up(child)
                    raise
            return self._judge(ending, requeue_file.exists())

    def _wait(self, child: subprocess.Popen[bytes], name: str) -> Ending:
        def forward(number: int) -> None:
            if number in signals.EVICTION:
                self._signalled = number
            if child.returncode is None:
                os.kill(child.pid, number)

        verdict, kill_at, look_at = None, float("inf"), 0.0
        with signals.forwarded(forward):
            while not (reaped := os.wait4(child.pid, os.WNOHANG))[0]:
                if verdict is None and time.monotonic() > look_at:
                    look_at = time.monotonic() + 0.5
                    if verdict := self._out_of_time() or self._word_from_peers() or self._unwanted():
                        os.kill(child.pid, signal.SIGTERM)
                        kill_at = time.monotonic() + _GRACE_SECONDS
                if time.monotonic() > kill_at:
                    os.kill(child.pid, signal.SIGKILL)
                time.sleep(0.05)
            code = child.returncode = os.waitstatus_to_exitcode(reaped[1])
            if self._on_cluster and verdict is None:
                self._linger(code)
        peak_mb = reaped[2].ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)
        own = Ending(code, f"{name} {describe_exit(code)}." if code else "")
        if code and verdict is None and self._signalled:
            verdict = self._out_of_time()
        return replace(verdict or own, peak_mb=peak_mb, signalled=self._signalled)

    def _linger(self, exit_code: int) -> None:
        """Waits for a signal of our own, since HTCondor and Slurm signal a job's processes one by one, children first.

        Otherwise a cancel or a preemption could pass for the work's own ending.
        """
        # One of several ranks must report its death before the others, which it takes along, settle the blame.
        killed = -exit_code in (signal.SIGKILL, signal.SIGTERM) and self.place.ranks == 1
        left = _LINGER_SECONDS_IF_KILLED if killed else _LINGER_SECONDS
        # Not by the clock, which runs on while a whole node is stalled.
        while not self._signalled and left > 0:
            time.sleep(0.05)
            left -= 0.05

    def _out_of_time(self) -> Ending | None:
        if not (self._keeps_limit and self._deadline and self._limit and time.time() >= self._deadline):
            return None
        if self._scheduler and self._scheduler.limit_was_raised(self._limit):
            self._keeps_limit = False
            return None
        return Ending(124, f"It reached its time limit of {duration(self._limit)}.", cause="time")

    def _unwanted(self) -> Ending | None:
        return Ending(1, "Its run folder was deleted, so it was stopped.") if self._disowned() else None

    def _word_from_peers(self) -> Ending | None:
        """How the job ends, if another rank has decided that."""
        if self.place.ranks == 1:
            return None
        words = list(self.peers.read("ended-").values())
        # In an eviction the others leave too, and that is no failure.
        lost = self._scheduler.failed_rank() if self._scheduler and not self._signalled else None
        if lost is not None and all(word["rank"] != lost for word in words):
            words.append(
                {
                    "rank": lost,
                    "reason": "it was killed.",
                    "cause": None,
                    "runs_again": False,
                    "order": [0, 0],
                }
            )
        first = min(words, key=lambda word: (not word["runs_again"], word["order"]), default=None)
        if first is None or first["rank"] == self.place.rank:
            return None
        if first["runs_again"]:
            return Ending(REQUEUE, runs_again=True)
        return Ending(
            1, f"Rank {first['rank']} failed: {first['reason']}", first["cause"], failed_rank=first["rank"]
        )

    def _settle_with_peers(self, ending: Ending) -> Ending:
        """One rank's death makes the others raise or abort, so the blame is given once all have had their say."""
        rank = self.place.rank
        killed = ending.exit_code < 0 and ending.exit_code != -signal.SIGABRT
        raised_at = self.peers.read(f"raised-{rank}").get(f"raised-{rank}", time.time())
        order = [2 if ending.failed_rank is not None or ending.signalled else int(not killed), raised_at]
        if rank == 0 or not ending.runs_again:
            word = {"rank": rank, "order": order, "reason": ending.reason, "cause": ending.cause}
            with suppress(OSError):
                self.peers.post(f"ended-{rank}", word | {"runs_again": ending.runs_again})
        if ending.runs_again or ending.signalled:
            return ending
        time.sleep(_SETTLE_SECONDS)
        return replace(self._word_from_peers() or ending, peak_mb=ending.peak_mb)

    def _judge(self, ending: Ending, asked_to_run_again: bool) -> Ending:
        if not (ending.exit_code and self._scheduler) or ending.failed_rank is not None or self._disowned():
            return ending
        if self._signalled and self._scheduler.will_run_again(self._signalled):
            return replace(ending, runs_again=True)
        # After a SIGTERM that is no eviction, the job was cancelled, and stays so.
        if (asked_to_run_again or ending.runs_again) and self._signalled != signal.SIGTERM:
            return replace(ending, runs_again=True, signalled=None)
        return replace(ending, runs_again=False)

    def finish(self, ending: Ending, record: Callable[[Ending], None] = lambda _: None) -> int:
        """Tells the other ranks and the scheduler. Returns the status to exit with."""
        first = self.place.rank == 0
        if self.place.ranks > 1 and ending.exit_code and not self._disowned():
            ending = self._settle_with_peers(ending)
        record(ending)
        if not ending.runs_again:
            return min(ending.exit_code, 1) if ending.exit_code >= 0 else 128 - ending.exit_code
        if first and self._scheduler:
            try:
                with handled([signal.SIGTERM], lambda _: None):  # which the requeue itself brings
                    self._scheduler.requeue(evicted=bool(ending.signalled))
            except SchedulerError as error:  # the request may yet have got through, so the outcome stands
                say(f"{NOT_REQUEUED}: {error}")
                return 1
        # Only rank 0's status counts, and a bad one from another would make srun kill rank 0 as it saves.
        return REQUEUE if first else 0


def _let_it_tidy_up(child: subprocess.Popen[bytes]) -> None:
    """Ctrl-C reaches the child too, but `kill -INT` reaches only us."""
    for stop, seconds in [(child.terminate, 5), (child.kill, 30)]:
        with suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
            return
        stop()
