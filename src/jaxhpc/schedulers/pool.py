"""The machines of a cluster, as far as it describes them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str | None = None
    capability: float | None = None
    memory_mb: int | None = None
    cuda: float | None = None
    """The newest CUDA that its driver runs natively."""
    flat: bool = False
    """HTCondor describes it only in the old way, as in CUDACapability, which require_gpus cannot match."""


@dataclass(frozen=True)
class Machine:
    name: str
    cpus: int
    memory_mb: int
    gpus: tuple[Gpu, ...] = ()
    most_seconds: int | None = None
