"""Keeps text as text in a submit file, or refuses it."""

import re
from collections.abc import Iterable

from jaxhpc.errors import BadInput
from jaxhpc.schedulers.job import Pattern, Slot
from jaxhpc.schedulers.shell import one_line

_MACROS = {Slot.JOB: "$(Cluster)", Slot.INDEX: "$(Process)", Slot.NODE: "$(Node)"}
# These have no escape that works everywhere, and one attempt at it has crashed a schedd.
_UNCARRIED = re.compile(r"\$\$|\$\(DOLLAR", re.IGNORECASE)


def _escaped(text: str, what: str) -> str:
    if found := _UNCARRIED.search(one_line(text, what)):
        raise BadInput(f"{what} holds {found.group()!r}, which HTCondor cannot carry: {text!r}. Remove it.")
    return text.replace("$", "$(DOLLAR)")


def bare(text: str | Pattern, what: str) -> str:
    """A path or a name. These take no quotes: a quote would become part of it."""
    parts = [text] if isinstance(text, str) else text
    value = "".join(_MACROS[part] if isinstance(part, Slot) else _escaped(part, what) for part in parts)
    if value != value.strip() or value.endswith("\\"):
        raise BadInput(
            f"{what} starts or ends with a space, or ends with a backslash, "
            f"which HTCondor cannot carry: {value!r}. Remove it."
        )
    return value


def _word(text: str, what: str) -> str:
    escaped = _escaped(text, what).replace("'", "''").replace('"', '""')
    return escaped if re.fullmatch(r"[\w./:=,+@-]+", text, re.ASCII) else f"'{escaped}'"


def arguments(words: Iterable[str]) -> str:
    return '"' + " ".join(_word(word, "An argument") for word in words) + '"'
