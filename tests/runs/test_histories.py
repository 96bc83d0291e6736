"""Seeded histories of commands and mishaps, on a scheduler in memory. The rules of a run's record hold after each step."""

import json
import os
import random
import shutil
import tempfile
import time
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path

import pytest
from simulated_cluster import BrokenRule, Killed, SimulatedCluster, require
from support import slow_but

from jaxhpc._util import waiting
from jaxhpc.errors import JaxhpcError
from jaxhpc.model.queue import JobRef
from jaxhpc.model.site import Site
from jaxhpc.model.verdict import CANCELLED, COMPLETED, Verdict
from jaxhpc.model.work import Program
from jaxhpc.node import earlier_runs, judge, recorder
from jaxhpc.runs import poller, stopping, tracker
from jaxhpc.runs.folder import Run
from jaxhpc.runs.records import SubmitOptions, SweepTable
from jaxhpc.schedulers import registry
from jaxhpc.submission import dependencies, plan, repeating, retry, send, submit

pytestmark = pytest.mark.lengthy

HISTORIES, STEPS = 2000, 12
SITE = Site("simulated", "simulated", "simulated")


class Clock:
    """Stands in for the time module. The cluster goes on while a command sleeps."""

    def __init__(self):
        self.cluster, self.now = None, time.time()

    def time(self):
        self.now += 0.001
        return self.now

    monotonic = time

    def sleep(self, seconds):
        self.now += 10
        self.cluster.tick()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (waiting, tracker, poller, recorder, plan):
        monkeypatch.setattr(module, "time", clock)
    for module in (stopping, recorder, send):
        monkeypatch.setattr(module, "say", lambda _: None)
    monkeypatch.setattr(earlier_runs, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(tracker, "warn", lambda _: None)
    monkeypatch.setattr(repeating, "find_site", lambda _: SITE)
    monkeypatch.setattr(plan, "provenance", lambda _: {})
    monkeypatch.setattr(send, "now_and_then", lambda *_: nullcontext())
    # The tasks' locks are all held by this one process, so the rules must hold as on a disk with no locks.
    monkeypatch.setitem(registry.SCHEDULERS, "simulated", None)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        os.environ["JAXHPC_RUNS"] = folder
        yield clock


class History:
    """It has one run, which may be packed and may come in batches, and sometimes a second run that follows it."""

    def __init__(self, seed, clock):
        self.random, self.values = random.Random(seed), count()
        self.cluster = clock.cluster = registry.SCHEDULERS["simulated"] = SimulatedCluster(self.random)
        self.cluster.cap = self.random.choice([None, None, 1, 2])
        self.cluster.during_submit, self.cluster.has_completed = self.cancel, self.has_completed
        self.grows, self.has_follower = self.random.random() < 0.3, self.random.random() < 0.4

    @property
    def runs(self):
        return [Run(record.parent) for record in sorted(Path(os.environ["JAXHPC_RUNS"]).glob("*/run.json"))]

    def play(self):
        steps = [self.cluster.tick] * 7 + [self.retry] * 3 + [self.cancel, self.evict, self.hold, self.remove]
        steps += [self.release, self.cluster.purge, self.cluster.reinstall, self.toggle_outage]
        steps += [self.add_batch, self.add_batch, self.end_sweep] * self.grows + [
            self.follow
        ] * 3 * self.has_follower
        try:
            self.submit("first", grows=self.grows)
            for _ in range(STEPS):
                self.random.choice(steps)()
                for run in self.runs:
                    self.check(tracker.Tracker(run).refresh())
            self.wait()
        finally:
            self.cluster.shut_down()
            for folder in Path(os.environ["JAXHPC_RUNS"]).iterdir():
                shutil.rmtree(folder)

    def rows(self):
        return SweepTable(
            ["i"], [[str(next(self.values))] for _ in range(self.random.randint(1, 4 - 2 * self.grows))]
        )

    def submit(self, name, after=(), grows=False):
        pack = self.random.choice([None, None, 2, 3])
        options = SubmitOptions(
            name=name, settings={"x": "first"}, max_running=self.cluster.cap, pack=pack, after=after
        )
        with suppress(JaxhpcError, Killed):
            submit.submit(Program("doctor"), options, SITE, self.rows(), lambda _: None, nothing, grows=grows)

    def follow(self):
        if len(self.runs) == 1:
            self.submit("second", after=(str(self.runs[0].folder),))

    def add_batch(self):
        if self.runs[0].growing.is_held():
            try:
                submit.add_tasks(self.runs[0], self.rows(), nothing)
            except (JaxhpcError, Killed):  # which ends the sweeper's program
                self.runs[0].growing.release()

    def end_sweep(self):
        with suppress(Killed):
            retry.stop_growing(self.runs[0], self.random.random() < 0.8, nothing)

    def has_completed(self, folder):
        run, finished = Run(Path(folder)), {attempt[:2] for attempt in self.cluster.finished}
        return not run.growing.is_held() and all(
            (run.name, task) in finished for task in range(run.description.tasks)
        )

    def some_tasks(self):
        run = self.random.choice(self.runs)
        return run, self.random.choice([[], [self.random.randrange(run.description.tasks)]])

    def retry(self):
        (run, numbers), settings = self.some_tasks(), self.random.choice([{}, {"x": str(next(self.values))}])
        with suppress(JaxhpcError, Killed):
            retry.retry_chain(run, retry.Retry(numbers, SubmitOptions(settings=settings)), nothing, nothing)

    def cancel(self):
        run, numbers = self.some_tasks()
        chosen = numbers or range(run.description.tasks)
        attempts = {
            (run.name, task, s.number) for s in run.submissions() for task in s.tasks if task in chosen
        }
        # A stop that an earlier command could not carry out may be carried out now.
        earlier = {(run.name, task, stop.submission) for stop in run.stops(range(100)) for task in stop.tasks}
        self.cluster.may_cancel = lambda element: element.attempts_left <= attempts | earlier
        try:
            stopping.cancel(run, numbers)
        except JaxhpcError:
            return
        finally:
            self.cluster.may_cancel = lambda element: True
        self.cluster.forbidden |= attempts
        left = [e for e in self.cluster.working if e.attempt in attempts and e.after_signal != CANCELLED]
        # A pack that has other tasks to run is left in the queue, and its node sees the stop.
        left = [e for e in left if e.attempts_left <= attempts or not e.recorder._is_stopped()]
        require(self.cluster.is_down or not left, "cancel leaves nothing running")

    def evict(self):
        with suppress(JaxhpcError):
            stopping.evict(*self.some_tasks())

    def _behind_our_back(self, verdict):
        if elements := self.cluster.unfinished:
            self.cluster.stop(self.random.choice(elements), verdict)

    def hold(self):
        self._behind_our_back(Verdict("held"))

    def remove(self):
        self._behind_our_back(CANCELLED)

    def release(self):
        for element in self.cluster.unfinished:
            if element.verdict.state == "held":
                element.verdict = Verdict("pending")

    def toggle_outage(self):
        self.cluster.is_down = not self.cluster.is_down and self.random.random() < 0.5

    def check(self, tasks):
        for task in tasks:
            attempt = (task.run.name, task.number, task.attempt.submission.number)
            require(
                task.state != "completed" or attempt in self.cluster.finished,
                "completed means that the work ran to its end",
            )
            if task.result_file and task.result_file.exists():
                result = json.loads(task.result_file.read_text())
                is_own = (result["parameters"], result["submission"]) == (task.parameters, attempt[2])
                require(is_own, "a result belongs to the parameters shown")

    def wait(self):
        self.cluster.is_down, self.cluster.is_healthy = False, True
        self.end_sweep()
        for run in reversed(self.runs):
            for looks, tasks in enumerate(tracker.follow(run)):
                self.check(tasks)
                require(looks < 150, "wait ends")


def play_all(clock, seeds=range(HISTORIES), is_wanted=lambda _: True):
    for seed in seeds:
        try:
            if is_wanted(history := History(seed, clock)):
                history.play()
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise


@pytest.mark.parametrize("part", slow_but(range(8), 0))
def test_the_rules_hold_in_every_history(clock, part):
    play_all(clock, range(part, HISTORIES, 8))


def nothing(*_, **__):
    return None


def believe_status_0(seen, judge=judge.judge):
    return COMPLETED if seen.exit_code == 0 else judge(seen)


def forget_earlier_jobs(run, description, parts, number, _, dependencies):
    return plan.plan(run, description, parts, number, (), dependencies)


def as_if_complete(folders, find=dependencies.find_dependencies):
    for folder in folders:
        Run(Path(folder)).growing.release()
    found = find(folders)
    for folder in folders:
        if Run(Path(folder)).launching.is_held():
            Run(Path(folder)).growing.renew()
    return found


FAULTS = {
    "a batch ignores the cap": (submit, "_unfinished_attempts", lambda _: [], "--max-running holds"),
    "a run starts between two batches": (submit, "find_dependencies", as_if_complete, "starts after"),
    "retry does not wait": (stopping, "wait_until_stopped", nothing, "two live attempts|belongs|max-running"),
    "a node ignores stops": (recorder.Recorder, "_is_stopped", nothing, "two live attempts|cancel leaves"),
    "status 0 is believed": (judge, "judge", believe_status_0, "ran to its end"),
    "an old result stays": (retry, "_set_aside", nothing, "a result belongs"),
    "cancel tells no scheduler": (stopping, "remove_from_queue", nothing, "cancel leaves nothing running"),
    "an id is trusted": (JobRef, "is_tagged_in", lambda *_: True, "touches nothing else|ran to its end"),
    "a retry ignores the cap": (retry, "plan", forget_earlier_jobs, "--max-running holds"),
    "held tasks block unseen": (tracker.Tracker, "_mark_blocked", nothing, "wait ends"),
}
# Only these histories can show the fault.
NEEDS = {
    "a batch ignores the cap": lambda history: history.grows and history.cluster.cap,
    "a run starts between two batches": lambda history: history.grows and history.has_follower,
    "held tasks block unseen": lambda history: history.cluster.cap,
}


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("fault", FAULTS)
def test_a_rule_that_is_broken_on_purpose_is_caught(clock, monkeypatch, fault):
    *patch, rule = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(BrokenRule, match=rule):
        play_all(clock, is_wanted=NEEDS.get(fault, lambda _: True))
