"""A sweep: the parameters of each task."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path

from jaxhpc.errors import BadInput
from jaxhpc.parameters import parse_settings
from jaxhpc.submission.sweep_file import MOST_TASKS, read_sweep_file


@dataclass(frozen=True)
class Sweep:
    names: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=lambda: [[]])
    notes: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """The words of a command line that make this sweep again."""

    def row(self, index: int) -> dict[str, str]:
        if index >= len(self.rows):
            raise BadInput(
                f"This is task {index}, but the sweep now has only {len(self.rows)}. Write the job file again."
            )
        return dict(zip(self.names, self.rows[index], strict=True))

    def values(self) -> Iterable[dict[str, str]]:
        """Each value that a parameter takes, once."""
        for column, name in enumerate(self.names):
            yield from ({name: value} for value in dict.fromkeys(row[column] for row in self.rows))


def make_sweep(lists: Sequence[str], file: Path | None, settings: Mapping[str, str]) -> Sweep:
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
    options = [f"--sweep-file={file}"] * bool(file) + [f"--sweep={text}" for text in lists]
    return Sweep(names, [list(chain(*parts)) for parts in product(*factors)], notes, options)
