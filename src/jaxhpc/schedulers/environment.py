"""The variables by which a process knows its job. They go into a container, and stay out of the jobs that it submits."""

import os
import re
from binascii import a2b_base64

from jaxhpc._util.environment import PRELOAD, original_environment

LOCAL_JOB, HTCONDOR_JOB, SLURM_JOB = "JAXHPC_LOCAL_PLACE", "_CONDOR_JOB_AD", "SLURM_JOB_ID"
"""The variables by which a process knows that it is in a job."""
LOCAL_EVENTS = "JAXHPC_LOCAL_EVENTS"
"""The file in which the local site logs what happens to the job."""
JOB_AD_LINES = "JAXHPC_JOB_AD"
"""In a container: the lines of HTCondor's job ad that jaxhpc reads."""
OUTSIDE = "JAXHPC_OUTSIDE"
"""In a container: the job's variables as they are outside. See containers.py."""
TRUE_INDEX = "JAXHPC_ARRAY_INDEX"
"""The job's index in its Slurm array, where Slurm's own variable has been changed for submitit."""
UNKNOWN_TASK = (
    "this process cannot tell which task or rank it is, so it does nothing. It must be started by the scheduler, "
    "and a 'prefix' must pass the job's environment on. For Apptainer, use 'image' in the profile."
)

_OF_THIS_JOB = (
    r"SLURM_(?!CONF|JWT|CLUSTERS$).*|SLURMD_.*|SRUN_DEBUG|PMIX?_.*|SUBMITIT_(EXECUTOR|FOLDER|LOCAL_.*|HTCONDOR_.*)"
    r"|_CONDOR_(JOB_.*|MACHINE_AD|SCRATCH_DIR|SLOT.*|PROCNO|NPROCS|ANCESTOR_.*|CHIRP_CONFIG|REMOTE_SPOOL_DIR|Assigned.*)"
    r"|JAXHPC_JOINED|BATCH_SYSTEM|(CUDA|NVIDIA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    rf"|TMPDIR|TMP|TEMP|{LOCAL_JOB}|{LOCAL_EVENTS}|{JOB_AD_LINES}|((APPTAINER|SINGULARITY)ENV_)?{OUTSIDE}|{TRUE_INDEX}"
)


def submission_environment() -> dict[str, str]:
    environment = original_environment()
    if os.environ.get(PRELOAD):
        environment[PRELOAD] = ""  # the new job has a guard of its own
    if environment.keys().isdisjoint((LOCAL_JOB, HTCONDOR_JOB, SLURM_JOB)):
        return environment
    return {name: value for name, value in environment.items() if not re.fullmatch(_OF_THIS_JOB, name)}


def restore_job_variables() -> None:
    """Restores the job's variables, as the first thing inside a container. What the container has set itself stays."""
    if outside := os.environ.get(OUTSIDE):
        for entry in filter(None, a2b_base64(outside).split(b"\0")):
            name, _, value = entry.partition(b"=")
            os.environb.setdefault(name, value)
        # Once only, or a job that is started from this one would take it for its own.
        os.environ[OUTSIDE] = ""
