"""A sweep: the parameters of each task."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path

from jaxhpc.errors import BadInput
from jaxhpc.submission.sweep_file import MOST_TASKS, read_sweep_file
from jaxhpc.targets import parse_settings


@dataclass(frozen=True)
class Sweep:
    names: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=lambda: [[]])
    notes: list[str] = field(default_factory=list)

    def values(self) -> Iterable[dict[str, str]]:
        """Each value that a parameter takes, once."""
        for column, name in enumerate(self.names):
            yield from ({name: value} for value in dict.fromkeys(row[column] for row in self.rows))


def make_sweep(lists: Iterable[str], file: Path | None, settings: Mapping[str, str]) -> Sweep:
    """Every row of the file, with every combination of the lists."""
    names, rows, notes = read_sweep_file(file) if file else ([], [[]], [])
    factors = [rows]
    for name, text in parse_settings(lists, "--sweep").items():
        values = [value.strip() for value in text.split(",")]
        if not all(values):
            raise BadInput(f"--sweep {name}={text} has an empty value. Write --sweep {name}=A,B,C.")
        names.append(name)
        factors.append([[value] for value in values])
    for name in names:
        if name in settings or names.count(name) > 1:
            raise BadInput(
                f"{name!r} is given by more than one of --set, --sweep and --sweep-file. Keep one."
            )
    if (tasks := math.prod(map(len, factors))) > MOST_TASKS:
        raise BadInput(
            f"This sweep has {tasks:,} tasks, and the limit is {MOST_TASKS:,}. Give each task more to do."
        )
    return Sweep(names, [list(chain(*parts)) for parts in product(*factors)], notes)
