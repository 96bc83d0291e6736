"""A job, described in no scheduler's language."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """Resources for each node. None leaves the choice to a default, or to the scheduler."""

    gpus: int | None = None
    nodes: int | None = None
    cpus: int | None = None
    memory_mb: int | None = None
    seconds: int | None = None
    gpu_memory_mb: int | None = None
    gpu_type: str | None = None

    def over(self, defaults: "Request") -> "Request":
        return replace(defaults, **{name: value for name, value in asdict(self).items() if value is not None})

    @property
    def spans_nodes(self) -> bool:
        return (self.nodes or 1) > 1

    @property
    def memory(self) -> str | None:
        """As both schedulers, and people, write it."""
        if self.memory_mb is None:
            return None
        return f"{self.memory_mb}M" if self.memory_mb % 1024 else f"{self.memory_mb // 1024}G"


@dataclass(frozen=True)
class Site:
    """A cluster's rules. docs/sites.md explains each."""

    name: str
    scheduler: str
    source: str = ""
    """The name or path by which it is found again."""
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    gpu_request: str | None = None
    gpu_attributes: str = "nested"
    cuda13_capability: float = 7.5
    requirements: str | None = None
    gpu_requirements: str | None = None
    setup: Sequence[str] = ()
    python: str | None = None
    prefix: Sequence[str] = ()
    add: Mapping[str, str | bool] = field(default_factory=dict)
    drop: Sequence[str] = ()
    defaults: Request = Request()
    lab_address: str = "loopback"
    login_host: str | None = None


@dataclass(frozen=True)
class CardRules:
    """What a card and its driver must be, for the installed JAX."""

    capability: float | None = None
    cuda: float | None = None
    bridged: tuple[float, ...] = ()
    """Older CUDA levels that cuda-compat makes up for."""
    unbridged_names: str = ""
    """A pattern for the cards on which it does not."""


class Slot(Enum):
    """A part of a path that the scheduler fills in."""

    JOB = "job"
    INDEX = "index"
    NODE = "node"


Pattern = Sequence[str | Slot]


@dataclass(frozen=True)
class Job:
    name: str
    arguments: Sequence[str]
    """For the Python interpreter."""
    request: Request
    site: Site
    output: Pattern
    events: Pattern
    """Where HTCondor logs what happens to the job."""
    comments: Sequence[str] = ()
    python: str | None = None
    """None takes it from the environment that is active at submission."""
    folder: Path | None = None
    """Where it starts; None is where it is submitted from."""
    cards: CardRules = CardRules()
    errors: Pattern | None = None
    """Where stderr goes, if not with stdout."""
    log_folder_missing: bool = False
    """The log's folder is named after the job, so it cannot be made beforehand."""
    environment: Mapping[str, str] = field(default_factory=dict)
    array: int | None = None
    max_running: int | None = None
    after: str | None = None
    """A job that must end before this one starts."""
    tasks_per_node: int = 1
    excluded_nodes: Sequence[str] = ()
    supervised: bool = False
    """Its command keeps the time limit itself, and may exit with the status REQUEUE."""

    @property
    def scheduler_seconds(self) -> int | None:
        """The limit to give the scheduler, where that is only a backstop."""
        seconds = self.request.seconds
        return seconds + 120 if seconds and self.supervised else seconds


def fill(pattern: Pattern, job: str, index: int | None, node: int) -> Path:
    slots = {Slot.JOB: job, Slot.INDEX: str(index or 0), Slot.NODE: str(node)}
    return Path("".join(slots[part] if isinstance(part, Slot) else part for part in pattern))
