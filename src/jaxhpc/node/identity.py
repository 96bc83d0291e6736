"""Says what a task runs: its words, and the digests of its program and experiment, by which its checkpoints are known."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from jaxhpc.model.work import Command, Function, arguments_of
from jaxhpc.runs.folder import Run
from jaxhpc.runs.records import Order
from jaxhpc.targets import commands

_ASKS_FOR_A_CHECKPOINT = re.compile(
    r"(?i)(resume|restore|load|continue)([_-]\w+)*|(init|start)[_-]from"
    r"|eval(uate)?([_-]only)?|test|predict|sample|generate|infer(ence)?"
)


def words_of(order: Order, position: int) -> list[str]:
    """Lists what was typed for a task, and its parameters."""
    typed = order.work.words if isinstance(order.work, Command) else arguments_of(order.work)
    parameters = order.swept.row(position) | order.settings
    return [*typed, *(f"{name}={value}" for name, value in parameters.items())]


def is_python(order: Order) -> bool:
    return not isinstance(order.work, Command) or commands.is_python(order.work.words)


def program_of(order: Order, words: Sequence[str]) -> str:
    """Digests what the task runs, without its settings.

    With a word such as `--resume` or `mode=eval` a script is another program, which is meant to read what it finds.
    """
    work = order.work
    if order.code and order.code.target:
        name = order.code.target.partition("/")[2]
    elif isinstance(work, Command):
        first_words = takewhile(lambda word: not word.startswith("-") and "=" not in word, work.words)
        name = " ".join([*first_words, *commands.python_program(work.words)])
    else:
        name = order.name
    parts = {part.lstrip("+-").rpartition(".")[2] for word in words for part in word.split("=")}
    return _digest(name, sorted(filter(_ASKS_FOR_A_CHECKPOINT.fullmatch, parts)))


def experiment_of(run: Run, order: Order, task: int, words: Sequence[str]) -> str:
    """Digests the task's code, arguments and variables."""
    call = ""
    if isinstance(order.work, Function):
        with suppress(OSError), run.call_file(task).open("rb") as file:
            call = hashlib.file_digest(file, "sha256").hexdigest()
    variables = sorted(run.variables(order.submission).given.items())
    return _digest(order.code and order.code.digest, list(words), variables, call)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
