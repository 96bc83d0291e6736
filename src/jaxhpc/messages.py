"""Remarks and errors. They go to stderr, so that stdout holds only what was asked for."""

import sys
from contextlib import suppress

from jaxhpc.wording import printable


def say(text: str) -> None:
    with suppress(OSError):  # a job's log may be on a full disk
        print(printable(f"jaxhpc: {text}\n"), end="", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")
