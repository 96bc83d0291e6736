"""Errors that a user can act on. Each message names the event, the cause and the next step."""

from collections.abc import Iterable
from difflib import get_close_matches


class JaxhpcError(RuntimeError):
    """The work failed."""

    exit_status = 1


class BadInput(JaxhpcError, ValueError):
    """Something that the user typed or saved cannot be used."""

    exit_status = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    choices = list(choices)
    if nearest := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from."
