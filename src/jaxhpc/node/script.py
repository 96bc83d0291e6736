"""Runs a user's script, unchanged, as a child process."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxhpc.node.signals import forwarded


def run_script(
    path: Path, parameters: Mapping[str, str], arguments: Sequence[str], environment: Mapping[str, str]
) -> int:
    """Returns the exit code, which is minus the signal's number if one killed it."""
    options = [word for name, value in parameters.items() for word in (f"--{name}", value)]
    # Unbuffered, so that the log of a job that is killed holds what it printed.
    command = [sys.executable, "-u", "--", str(path), *arguments, *options]
    with subprocess.Popen(command, env=environment) as child, forwarded(child.send_signal):
        return child.wait()


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
