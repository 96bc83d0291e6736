"""The run folder, which is the only record of a run. docs/run-folder.md describes its format."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from jaxhpc.errors import BadInput, JaxhpcError, suggest
from jaxhpc.files import runs_folder, write_atomically
from jaxhpc.schedulers.job import Request, Slot, fill
from jaxhpc.schedulers.states import Batch, Cause, State

FORMAT = 1
Record = TypeVar("Record")


@dataclass(frozen=True)
class Description:
    """What was asked for, once and for all of the run's tasks."""

    name: str
    target: str
    """A script's or notebook's path, or the name of one of our own programs."""
    arguments: list[str]
    folder: str
    tasks: int
    created: float


@dataclass(frozen=True)
class Code:
    """Paths in the run folder."""

    target: str
    import_paths: list[str]


@dataclass(frozen=True)
class Submission:
    """One job file, and the tasks that its array indices stand for. A retry adds more."""

    number: int
    tasks: list[int]
    array: bool
    site: str
    scheduler: str
    request: Request
    settings: dict[str, str]
    code: Code | None
    max_running: int | None
    submitted: float
    provenance: dict[str, Any] = field(default_factory=dict)
    cache: bool = False
    job: str | None = None
    error: str | None = None
    cancelled: bool = False


@dataclass(frozen=True)
class Outcome:
    """What one rank of a task says of itself."""

    submission: int
    job: str
    host: str
    started: float
    state: State = "running"
    exit_code: int | None = None
    reason: str = ""
    cause: Cause | None = None
    failed_rank: int | None = None
    signalled: bool = False
    seconds: float | None = None
    peak_mb: int | None = None


def write_record(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **content}) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads(path.read_bytes()))
        newer = content.pop("format") > FORMAT
    except (ValueError, KeyError, TypeError):
        raise JaxhpcError(f"{path} is damaged. The run's logs and outputs are still in its folder.") from None
    if newer:
        raise JaxhpcError(f"{path} was written by a newer jaxhpc. Upgrade to read it.")
    return content


def _load(kind: type[Record], content: Mapping[str, Any], path: Path) -> Record:
    known = {f.name for f in fields(kind)}  # type: ignore[arg-type]
    try:
        return kind(**{name: value for name, value in content.items() if name in known})
    except TypeError:
        raise JaxhpcError(
            f"{path} is incomplete. The run's logs and outputs are still in its folder."
        ) from None


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @cached_property
    def description(self) -> Description:
        return _load(Description, read_record(path := self.folder / "run.json"), path)

    @cached_property
    def _sweep(self) -> dict[str, Any]:
        return read_record(self.folder / "parameters.json")

    def create(self, description: Description, names: list[str], rows: list[list[str]]) -> None:
        for part in ("submissions", "logs", "outcomes", "tasks"):
            (self.folder / part).mkdir()
        write_record(self.folder / "parameters.json", {"names": names, "rows": rows})
        write_record(self.folder / "run.json", asdict(description))  # last, since it is what makes this a run

    def parameters(self, task: int, submission: Submission | None) -> dict[str, str]:
        swept = dict(zip(self._sweep["names"], self._sweep["rows"][task], strict=True))
        return {**swept, **(submission.settings if submission else {})}

    def submission(self, number: int) -> Submission:
        content = read_record(path := self.folder / "submissions" / f"{number}.json")
        content["request"] = _load(Request, content.get("request", {}), path)
        content["code"] = content.get("code") and _load(Code, content["code"], path)
        return _load(Submission, content, path)

    def submissions(self) -> list[Submission]:
        if not self.folder.is_dir():
            raise JaxhpcError(
                f"{self.folder} has been deleted. Its jobs may still be in the scheduler's queue."
            )
        numbers = (path.stem for path in (self.folder / "submissions").glob("[0-9]*.json"))
        return [self.submission(number) for number in sorted(map(int, filter(str.isdigit, numbers)))]

    def save_submission(self, submission: Submission) -> None:
        write_record(self.folder / "submissions" / f"{submission.number}.json", asdict(submission))

    @staticmethod
    def outcome_name(task: int, rank: int) -> str:
        return f"{task}-rank{rank}.json" if rank else f"{task}.json"

    def outcome(self, task: int, rank: int) -> Outcome | None:
        path = self.folder / "outcomes" / self.outcome_name(task, rank)
        try:
            return _load(Outcome, read_record(path), path)
        except (OSError, JaxhpcError):
            return None  # the scheduler's word stands in for it

    def save_outcome(self, task: int, rank: int, outcome: Outcome) -> None:
        write_record(self.folder / "outcomes" / self.outcome_name(task, rank), asdict(outcome))

    def output(self, task: int) -> Path:
        return self.folder / "tasks" / str(task)

    def log_pattern(self, submission: Submission) -> list[str | Slot]:
        index: list[str | Slot] = ["_", Slot.INDEX] if submission.array else []
        rank: list[str | Slot] = ["-rank", Slot.NODE] if submission.request.spans_nodes else []
        return [f"{self.folder}/logs/{submission.number}-", Slot.JOB, *index, *rank, ".log"]

    def events_pattern(self, submission: Submission) -> list[str | Slot]:
        return [f"{self.folder}/logs/{submission.number}-", Slot.JOB, ".events"]

    def batch(self, submission: Submission, job: str) -> Batch:
        size = len(submission.tasks) if submission.array else None
        return Batch(job, size, fill(self.events_pattern(submission), job, None, 0), submission.max_running)


def all_runs() -> Iterator[Run]:
    """Newest first."""
    records = sorted(runs_folder().glob("*/run.json"), key=lambda path: path.stat().st_mtime, reverse=True)
    return (Run(path.parent) for path in records)


def find_run(word: str) -> Run:
    """`word` is a run's name, its folder, the start of just one run's name, or `last`."""
    for folder in (runs_folder() / word, Path(word).absolute()):
        if word and (folder / "run.json").is_file():
            return Run(folder.resolve())
    runs = list(all_runs())
    matches = runs[:1] if word == "last" else [run for run in runs if word and run.name.startswith(word)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise BadInput(
            f"{word!r} starts {len(matches)} runs' names. Give one in full, such as {matches[0].name}."
        )
    if word and (runs_folder() / word).is_dir():
        raise BadInput(
            f"{runs_folder() / word} has no run.json, so nothing was submitted from it. It can be deleted."
        )
    advice = (
        suggest(word, [run.name for run in runs[:10]])
        if runs
        else "Go to the folder that you submitted from."
    )
    raise BadInput(f"There is no run {word!r} in {runs_folder()}. {advice}")
