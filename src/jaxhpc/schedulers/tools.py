"""Runs a site's own command-line tools."""

import shlex
import shutil
import subprocess
from pathlib import Path

from jaxhpc.environment import submission_environment
from jaxhpc.errors import JaxhpcError


class SchedulerError(JaxhpcError):
    """The scheduler refused, or did not answer."""


def run_tool(*command: str | Path, seconds: float = 60) -> str:
    words = [str(word) for word in command]
    shown = shlex.join(words)[:300]
    if not shutil.which(words[0]):
        raise SchedulerError(
            f"{words[0]} is not on PATH. Run this on the cluster's login node, or choose another site."
        )
    # These would change which jobs are listed, and how.
    environment = {
        k: v
        for k, v in submission_environment().items()
        if not k.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))
    }
    try:
        done = subprocess.run(
            words,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            start_new_session=True,  # Ctrl-C must not stop it between queueing a job and saying so
        )
    except subprocess.TimeoutExpired:
        raise SchedulerError(
            f"`{shown}` did not answer in {seconds:g} s. The scheduler may be busy or down."
        ) from None
    if done.returncode:
        raise SchedulerError(f"`{shown}` failed:\n{(done.stderr + done.stdout).strip()[:2000]}")
    return done.stdout
