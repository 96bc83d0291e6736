"""jaxhpc's environment variables, and how to change the environment in a way that can be undone."""

import json
import os
from collections.abc import Mapping
from functools import cache

from jaxhpc.errors import BadInput

SIMULATE = "JAXHPC_SIMULATE_GPUS"
OUTPUT = "JAXHPC_OUTPUT"
ARGUMENTS = "JAXHPC_ARGUMENTS"
"""The work's parameters and arguments, as typed."""
CODE = "JAXHPC_CODE"
"""A hash of the attempt's frozen code and configs."""
RESUME = "JAXHPC_RESUME"
"""Lets a Checkpointer resume a checkpoint that was made with other arguments, code or settings."""
AFTER = "JAXHPC_AFTER"
JOB = "JAXHPC_JOB"
"""The id of the job, with its index in an array."""
MIRROR = "JAXHPC_MIRROR"
"""A task's mirror and its project's path, as JSON."""
ROOT = "JAXHPC_ROOT"
"""A task's mirror, in which a stored environment finds its editable packages."""
GUARD = "JAXHPC_GUARD"
"""The file with the settings of workdir/guard.py."""
PRELOAD = "JAXHPC_PRELOAD"
"""The settings of the library in workdir/native/. It passes them on to every program, unless they are set to nothing."""
PREFLIGHT = "JAXHPC_PREFLIGHT"
"""In a script that preflight is examining, the one folder that it may write."""
RUNS = "JAXHPC_RUNS"
VERBOSE = "JAXHPC_VERBOSE"
WARNINGS = "JAXHPC_WARNINGS"
"""The file in which a task's warnings are kept."""
TELEMETRY = "JAXHPC_TELEMETRY"
"""The folder on the node in which a task's processes report."""
PROFILE = "JAXHPC_PROFILE"
"""The folder for a trace, if one is wanted."""
SEND_AT = "JAXHPC_SEND_AT"
"""Where no disk is shared: when a Checkpointer should have its checkpoint sent away from the node."""
ENDS_AT = "JAXHPC_ENDS_AT"
"""Where no disk is shared: when the job's time on this machine is up, however often it has restarted here."""
DETACHED = "JAXHPC_DETACHED"
"""Has a new value in processes that are meant to outlive the one that started them."""
_UNDO = "JAXHPC_UNDO"

# What HTCondor and Slurm put in CUDA_VISIBLE_DEVICES to mean "no GPU".
_NO_GPU = {"", "-1", "10000", "none", "NoDevFiles"}


def gpu_names(listing: str) -> tuple[str, ...]:
    """Returns the names in a CUDA_VISIBLE_DEVICES. They are opaque: HTCondor's look like GPU-1a2b3c4d."""
    return tuple(name for name in map(str.strip, listing.split(",")) if name not in _NO_GPU)


def assigned_gpus() -> tuple[str, ...]:
    return gpu_names(os.environ.get("CUDA_VISIBLE_DEVICES", ""))


def simulation_wanted() -> bool:
    return is_on(SIMULATE, "simulate GPUs")


def is_on(name: str, purpose: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "no", "1", "true", "yes"):
        raise BadInput(f"{name} is {value!r}. Set it to 1 to {purpose}, or unset it.")
    return value in ("1", "true", "yes")


def original_environment() -> dict[str, str]:
    """Returns the environment as it was before node start-up changed it."""
    environment = dict(os.environ)
    return _apply(environment, json.loads(environment.pop(_UNDO, "{}")))


def changed_environment(changes: Mapping[str, str | None], on_top: bool = False) -> dict[str, str]:
    """Returns the original environment with `changes` (None unsets), and a note of how to undo them.

    Without the note, a CPU job's JAX_PLATFORMS=cpu would travel into a GPU job submitted from it.
    With `on_top`, earlier changes stay, such as those of this process's supervisor.
    """
    if on_top:
        changes = {name: os.environ.get(name) for name in json.loads(os.environ.get(_UNDO, "{}"))} | dict(
            changes
        )
    environment = original_environment()
    undo = json.dumps({name: environment.get(name) for name in changes})
    return _apply(environment, {**changes, _UNDO: undo})


def adopt(environment: Mapping[str, str]) -> None:
    """Makes `environment` this process's own."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def _apply(environment: dict[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**environment, **changes}.items() if value is not None}


@cache
def in_a_task() -> bool:
    """Says whether a supervisor takes this process's telemetry."""
    return TELEMETRY in os.environ and PREFLIGHT not in os.environ
