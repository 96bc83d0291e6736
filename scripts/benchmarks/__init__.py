"""Each module's `measure()` yields a name, our seconds, and the seconds that they are compared with."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator

Figures = Iterator[tuple[str, float, float]]


def side_by_side(
    *calls: Callable[[], object], rounds: int = 5, between: Callable[[], object] = lambda: None
) -> list[float]:
    """Each call's median time. They take turns, so that a busy moment falls on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
            between()
    return [statistics.median(samples) for samples in times]


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
