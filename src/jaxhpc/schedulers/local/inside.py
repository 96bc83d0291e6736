"""The local site, as a process of the job sees it."""

import json
import os
import signal

from jaxhpc.environment import LOCAL_PLACE
from jaxhpc.schedulers.states import Place


def place() -> Place:
    return Place(**json.loads(os.environ[LOCAL_PLACE]))


def requeue(evicted: bool) -> None:
    """The exit status is enough: the runner starts the task again."""


def will_run_again(signal_number: int) -> bool:
    return signal_number == signal.SIGUSR2


def limit_was_raised(seconds: float) -> bool:
    return False


def failed_rank() -> int | None:
    """The runner ends the others."""
