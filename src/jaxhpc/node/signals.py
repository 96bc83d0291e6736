"""Signals that schedulers send, and where they go."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FROM_SCHEDULERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


@contextmanager
def forwarded(send: Callable[[int], object]) -> Iterator[None]:
    """Passes signals on to the user's code, which decides what they mean."""
    # One that is ignored, as SIGHUP is under nohup, stays so.
    numbers = [number for number in _FROM_SCHEDULERS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda received, _: send(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
