"""Node start-up: checks the GPUs that were asked for, and prepares the environment. It never starts JAX."""

import json
import os
import socket
from dataclasses import asdict, dataclass
from pathlib import Path

from jaxhpc import environment
from jaxhpc.doctor.probe import probe_jax
from jaxhpc.errors import JaxhpcError
from jaxhpc.processor import describe_cpu
from jaxhpc.wording import counted

_CHECKED = "JAXHPC_CHECKED"


@dataclass(frozen=True, repr=False)
class Node:
    """The hardware that the work runs on."""

    host: str
    cpu: str
    gpus: int | None = None
    """How many were asked for, real or simulated; None if nothing was said."""
    cards: tuple[str, ...] = ()
    """The model of each real GPU that JAX can use."""
    assigned: tuple[str, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return bool(self.cards)

    @property
    def in_job(self) -> bool:
        return environment.scheduler_of_job() is not None

    @property
    def simulated(self) -> bool:
        return bool(self.gpus) and not self.cards

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Node":
        fields = json.loads(text)
        return cls(**fields | {"cards": tuple(fields["cards"]), "assigned": tuple(fields["assigned"])})

    def __repr__(self) -> str:
        if self.cards:
            return f"{self.gpus} x {' / '.join(sorted(set(self.cards)))} on {self.host}"
        if self.gpus:
            return f"{counted(self.gpus, 'simulated GPU')} on the CPU of {self.host} ({self.cpu})"
        if self.gpus is None:
            return f"no GPU asked for, on {self.host} ({self.cpu})"
        return f"the CPU of {self.host} ({self.cpu})"


def this_node(gpus: int | None, cards: tuple[str, ...] = ()) -> Node:
    return Node(socket.gethostname(), describe_cpu(), gpus, cards, environment.assigned_gpus())


def prepare(gpus: int | None) -> tuple[Node, dict[str, str | None]]:
    """Returns the hardware, and the changes to the environment that make JAX use it."""
    in_job = environment.scheduler_of_job() is not None
    if gpus is None and not in_job:
        return this_node(None), {}
    if not gpus:
        # Left alone, the CUDA plugin prints a traceback on a node with no card.
        return this_node(gpus), {"JAX_PLATFORMS": "cpu"}
    if environment.simulation_wanted() or not (in_job or _has_card()):
        return this_node(gpus), {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(gpus)}

    changes: dict[str, str | None] = {"JAX_PLATFORMS": "cuda,cpu"}
    probe = probe_jax(environment.changed_environment(changes))
    if len(probe.cards) < gpus:
        cause = probe.failure or ("it has no more" if probe.cards else "it has no NVIDIA card")
        raise JaxhpcError(
            f"Asked for {counted(gpus, 'GPU')}, but JAX sees {len(probe.cards) or 'none'} on "
            f"{socket.gethostname()}: {cause}. To practise on the CPU, set {environment.SIMULATE}=1."
        )
    return this_node(gpus, probe.cards), changes


def start_up(gpus: int | None, output: Path | None = None) -> tuple[Node, dict[str, str | None]]:
    """Returns the hardware, and the changes to the environment in which to start the user's code."""
    node, changes = prepare(gpus)
    changes[_CHECKED] = None if gpus is None else node.to_json()
    if output:
        changes[environment.OUTPUT] = str(output.absolute())
    return node, changes


def already_checked() -> Node | None:
    """What start-up found before it started this process, unless that was for another machine or job."""
    if _CHECKED not in os.environ:
        return None
    node = Node.from_json(os.environ[_CHECKED])
    return node if (node.host, node.assigned) == (socket.gethostname(), environment.assigned_gpus()) else None


def _has_card() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))
