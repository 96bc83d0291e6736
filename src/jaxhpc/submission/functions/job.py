"""A submitit Job whose state is true, and whose `result()` never waits on a job that will not run."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from jaxhpc.files import read_tail
from jaxhpc.private_apis.of_submitit import Job, UncompletedJobError
from jaxhpc.schedulers import scheduler_named
from jaxhpc.schedulers.states import ACTIVE, Batch, TaskState
from jaxhpc.schedulers.tools import SchedulerError
from jaxhpc.submission.watcher import Watcher
from jaxhpc.submitit_files import cancel_marker, private_folder, succeeded

R = TypeVar("R", covariant=True)

_WATCHERS: dict[str, Watcher] = {}
_ADVICE: dict[str | None, str] = {"memory": " Raise mem_gb.", "time": " Raise timeout_min."}
_STATE_NAMES = {"memory": "OUT_OF_MEMORY", "time": "TIMEOUT"}


def events_path(folder: str | Path, scheduler: str, batch_id: str) -> Path:
    return private_folder(folder) / f"{scheduler}-{batch_id}.events"


class ClusterJob(Job[R]):
    def __init__(
        self,
        folder: Path | str,
        job_id: str,
        tasks: Sequence[int] = (0,),
        scheduler: str = "htcondor",
        batch: Batch | None = None,
    ) -> None:
        batch_id, array, index = job_id.partition("_")
        self._scheduler, self._index = scheduler, int(index or 0)
        size = self._index + 1 if array else None
        self._batch = batch or Batch(batch_id, size, events_path(folder, scheduler, batch_id))
        super().__init__(folder, job_id, tasks)
        self.ranks = [type(self)(folder, job_id, (k,), scheduler, batch) for k in tasks if len(tasks) > 1]

    def _results(self) -> list[bool | None]:
        return [succeeded(job.paths) for job in self.ranks or [self]]

    def _scheduler_state(self, force: bool = False) -> TaskState:
        watcher = _WATCHERS.setdefault(self._scheduler, Watcher(self._scheduler))
        task = watcher.states(self._batch, force)[self._index]
        if self._batch.max_running and task.state != "completed" and cancel_marker(self.paths).exists():
            return TaskState("cancelled", "It was cancelled.")
        return task

    def _status(self, force: bool = False) -> TaskState:
        """A result outranks the scheduler, which hears of it later, and may have forgotten it."""
        results = self._results()
        if all(results):
            return TaskState("completed")
        return TaskState("failed") if False in results else self._scheduler_state(force)

    @property
    def state(self) -> str:
        return self.get_info("standard")["State"]

    def get_info(self, mode: str = "force") -> dict[str, str]:
        task = self._status(force=mode == "force")
        name = _STATE_NAMES[task.cause] if task.cause and task.state == "failed" else task.state.upper()
        return {"JobID": self.job_id, "State": name, "Reason": task.reason}

    def done(self, force_check: bool = False) -> bool:
        return None not in self._results() or self._scheduler_state(force_check).state not in ACTIVE

    def wait(self) -> None:
        while not self.done():
            time.sleep(0.25)

    def exception(self) -> UncompletedJobError | None:
        self.wait()
        # A task that was only cut short says less than the one that failed.
        failed = next((job for job in self.ranks if succeeded(job.paths) is False), None)
        return failed.exception() if failed else super().exception()

    def results(self) -> list[R]:
        if self.ranks and (error := self.exception()):
            raise error
        return super().results()

    def require_result(self) -> None:
        task = self._scheduler_state() if succeeded(self.paths) is None else None
        if task and task.state in ("completed", "failed"):
            # A network file system may show the result some time after the job has ended.
            deadline = time.monotonic() + (60 if task.state == "completed" else 3)
            while succeeded(self.paths) is None and time.monotonic() < deadline:
                time.sleep(0.25)
        if task is None or succeeded(self.paths) is not None:
            return
        log = self.paths.stderr if self.paths.stderr.exists() else self.paths.stdout
        tail = read_tail(log).strip()
        task = scheduler_named(self._scheduler).explain(task, tail)
        raise UncompletedJobError(
            f"Job {self.job_id} has no result (state: {self.state}). {task.reason}{_ADVICE.get(task.cause, '')}"
            + (f"\nThe end of {log}:\n{tail}" if tail else "")
        )

    def cancel(self, check: bool = True) -> None:
        if self._batch.max_running and None in self._results():
            cancel_marker(self.paths).touch()
        with suppress(*([] if check else [SchedulerError])):
            scheduler_named(self._scheduler).cancel(self._batch, self._index)
            self._scheduler_state(force=True)

    def __del__(self) -> None:
        if self.dies_with_its_handle and None in self._results():
            self.cancel(check=False)
