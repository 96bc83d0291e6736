"""Finds the paths that a task's code evidently writes where no audit hook sees it: in a shell, or in a C library."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property

WRITTEN_IN_C = re.compile(
    r"\.(h5|hdf5|nc|mat|keras|pth?|safetensors|parquet|feather|arrow|vt[kiu]|xdmf|mp4)$"
)

_LONGEST_PATH = 200
_VARIABLE = r"\$\{?(\w+)\}?|\{[^{}\s]*\}|%\w"
_PATH = rf"(?P<path>(?:[\w./+*-]|{_VARIABLE})+)"
_OUTPUT = r"(?<![a-z])(?:out|outputs?|save|dest|log)(?:[_-]?(?:dir|file|path|to|name))?(?![a-z])"
_IN_A_SHELL = [
    rf"(?<![>=-])>\|? *{_PATH}",  # and not >>, which overwrites nothing
    rf"(?:\btee +(?!-)|\bof=|\s-o[ ,]+){_PATH}",
    rf"(?i){_OUTPUT}[ =,]+{_PATH}",
    rf"\b(?:cp|mv|rsync) [^;&|]* {_PATH} *(?:$|[;&|)])",
]
_IN_PYTHON = [
    rf"""\b(?:save|write|dump|export|to_)\w*\([^"']*["']{_PATH}""",
    rf"""["']{_PATH}["'], *(?:mode=)?["'](?:w|a|r\+)["']""",
    rf"""(?i){_OUTPUT}["']?[ =:,]+(?:default=|Path\()?f?["']?{_PATH}""",
]
_STARTS_A_PROGRAM = re.compile(
    rb"(?s)(?:os\.system\(|os\.popen\(|subprocess\.\w+\(|\bc(?:md|ommand) = ).{0,400}"
)


class UnseenWrites:
    """Every path is relative to the folder in which the task starts. A `*` stands for a variable's value."""

    def __init__(self, shell_text: bytes, other_text: bytes) -> None:
        self._shell_text, self._other_text = shell_text, other_text
        self._patterns: dict[str, list[list[str]]] = {}

    def reach_into(self, folder: str) -> bool:
        """Says whether the work writes this folder, or something in it."""
        parts = folder.split("/")
        return any(len(pattern) >= len(parts) and _fits(parts, pattern) for pattern in self._of(parts[0]))

    def may_hit(self, file: str) -> bool:
        """Says whether the work writes this file for some value of its variables."""
        parts = file.split("/")
        return any(len(pattern) == len(parts) and _fits(parts, pattern) for pattern in self._of(parts[0]))

    def hit(self, file: str) -> bool:
        parts = file.split("/")
        return parts in self._of(parts[0])

    def _of(self, top: str) -> list[list[str]]:
        """Lists the written paths that start with one name. Only its lines are searched, since a project may be large."""
        if top not in self._patterns:
            in_python = _paths(_IN_PYTHON, _lines_with(top, self._other_text))
            found = [
                *_paths(_IN_A_SHELL, _lines_with(top, self._commands)),
                *filter(WRITTEN_IN_C.search, in_python),
            ]
            self._patterns[top] = [parts for parts in (path.split("/") for path in found) if parts[0] == top]
        return self._patterns[top]

    @cached_property
    def _commands(self) -> bytes:
        """The shell's lines, with no quotes, and with the value of each variable that they set."""
        text = b"\n".join([self._shell_text, *_STARTS_A_PROGRAM.findall(self._other_text)])
        lines, values = [], dict[str, str]()

        def value_of(variable: re.Match[str]) -> str:
            return values.get(variable[1], variable[0])

        for written in re.sub(r"""(?m)["']|^\s*#.*|\\\n""", "", os.fsdecode(text)).splitlines():
            line = re.sub(_VARIABLE, value_of, written)
            lines.append(line)
            for found in re.finditer(rf"(?<!\S)(\w+)={_PATH}", line):
                values[found[1]] = found["path"][:_LONGEST_PATH]
        return os.fsencode("\n".join(lines))


def _lines_with(name: str, text: bytes) -> Iterator[str]:
    for found in re.finditer(re.escape(os.fsencode(name)), text):
        before = text[max(0, found.start() - _LONGEST_PATH) : found.start()].rpartition(b"\n")[2]
        yield os.fsdecode(before + text[found.start() : found.end() + _LONGEST_PATH].partition(b"\n")[0])


def _paths(forms: list[str], lines: Iterable[str]) -> Iterator[str]:
    for line in set(lines):
        for form in forms:
            for found in re.finditer(form, line):
                yield os.path.normpath(re.sub(_VARIABLE, "*", found["path"]))


def _fits(parts: list[str], pattern: list[str]) -> bool:
    return all(map(fnmatchcase, parts, pattern))
