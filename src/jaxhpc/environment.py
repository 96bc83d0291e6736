"""What a process's environment says of the job that it is in, and how to keep that out of the next job."""

import json
import os
import re
from collections.abc import Mapping

from jaxhpc.errors import BadInput

SIMULATE = "JAXHPC_SIMULATE_GPUS"
OUTPUT = "JAXHPC_OUTPUT"
ARGUMENTS = "JAXHPC_ARGUMENTS"
"""The work's parameters and arguments, as typed."""
LOCAL_PLACE = "JAXHPC_LOCAL_PLACE"
_UNDO = "JAXHPC_UNDO"

# A job's own variables. Inherited by a job submitted from it, they would pass for that job's.
_OF_THIS_JOB = re.compile(
    r"SLURM_(?!CONF|JWT|CLUSTERS$).*|SLURMD_.*|SRUN_DEBUG|PMIX?_.*|SUBMITIT_(EXECUTOR|FOLDER|LOCAL_.*|HTCONDOR_.*)"
    r"|_CONDOR_(JOB_.*|MACHINE_AD|SCRATCH_DIR|SLOT.*|PROCNO|NPROCS|ANCESTOR_.*|CHIRP_CONFIG|REMOTE_SPOOL_DIR|Assigned.*)"
    rf"|JAXHPC_JOINED|BATCH_SYSTEM|(CUDA|NVIDIA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|TMPDIR|TMP|TEMP|{LOCAL_PLACE}"
)

# What HTCondor and Slurm put in CUDA_VISIBLE_DEVICES to mean "no GPU".
_NO_GPU = {"", "-1", "10000", "none", "NoDevFiles"}


def scheduler_of_job() -> str | None:
    """The scheduler that started this process; None for one started by hand."""
    if LOCAL_PLACE in os.environ:
        return "local"
    if "_CONDOR_JOB_AD" in os.environ:
        return "htcondor"
    return "slurm" if "SLURM_JOB_ID" in os.environ else None


def gpu_names(listing: str) -> tuple[str, ...]:
    """The names in a CUDA_VISIBLE_DEVICES. They are opaque: HTCondor's look like GPU-1a2b3c4d."""
    return tuple(name for name in map(str.strip, listing.split(",")) if name not in _NO_GPU)


def assigned_gpus() -> tuple[str, ...]:
    return gpu_names(os.environ.get("CUDA_VISIBLE_DEVICES", ""))


def simulation_wanted() -> bool:
    value = os.environ.get(SIMULATE, "").strip().lower()
    if value not in ("", "0", "false", "no", "1", "true", "yes"):
        raise BadInput(f"{SIMULATE} is {value!r}. Set it to 1 to simulate GPUs, or unset it.")
    return value in ("1", "true", "yes")


def original_environment() -> dict[str, str]:
    """The environment as it was before node start-up changed it."""
    environment = dict(os.environ)
    return _apply(environment, json.loads(environment.pop(_UNDO, "{}")))


def submission_environment() -> dict[str, str]:
    """The environment to submit from: this one, less whatever belongs to a job that we are in."""
    environment = original_environment()
    if scheduler_of_job() is None:
        return environment
    return {name: value for name, value in environment.items() if not _OF_THIS_JOB.fullmatch(name)}


def changed_environment(changes: Mapping[str, str | None], on_top: bool = False) -> dict[str, str]:
    """The original environment with `changes` (None unsets), and a note of how to undo them.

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
