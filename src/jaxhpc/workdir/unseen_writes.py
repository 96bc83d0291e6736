"""Finds the paths that a task's code evidently writes where no audit hook sees it: in a shell, or in a C library."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property

_SUFFIX_OF_C = r"\.(h5|hdf5|nc|mat|keras|pth?|safetensors|parquet|feather|arrow|vt[kiu]|xdmf|mp4)\b"
WRITTEN_IN_C = re.compile(_SUFFIX_OF_C + "$")

_LONGEST_LINE = 500
_VARIABLE = r"\$\{?(\w++)\}?|\{[^{}\s]*\}|%\w"
_PATH = rf"(?P<path>(?:[\w./+*-]|{_VARIABLE})++)"
_OUTPUT = r"(?<![a-z])(?:out|outputs?|save|dest|log)(?:[_-]?(?:dir|file|path|to|name))?(?![a-z])"
_BY_A_SHELL = [
    rf"(?<![>=-])>\|? *{_PATH}",  # and not >>, which overwrites nothing
    rf"(?:\btee +(?!-)|\bof=){_PATH}",
    rf"\b(?:cp|mv|rsync) [^;&|]* {_PATH} *(?:$|[;&|)])",
]
_BY_A_PROGRAM = [rf"\s-o[ ,]+{_PATH}", rf"(?i){_OUTPUT}[ =,]+{_PATH}"]
_BY_A_LIBRARY = [
    rf"""\b(?:save|write|dump|export|to_)\w*\([^"']*["']{_PATH}""",
    rf"""["']{_PATH}["'], *(?:mode=)?["'](?:w|a|r\+)["']""",
    rf"""(?i){_OUTPUT}["']?[ =:,]+(?:default=|Path\()?f?["']?{_PATH}""",
]
_COMMAND_IN_PYTHON = r"(?s)(?:os\.system\(|os\.popen\(|subprocess\.\w+\(|cmd = |command = ).{0,400}"


class UnseenWrites:
    """Every path is relative to the folder in which the task starts."""

    def __init__(self, shell_text: bytes, all_text: bytes) -> None:
        self._shell_text, self._all_text = shell_text, all_text

    def reach_into(self, folder: str) -> bool:
        """Says whether the work writes this folder, or something in it."""
        parts = folder.split("/")
        return any(len(pattern) >= len(parts) for pattern in self._that_fit(parts))

    def may_hit(self, file: str) -> bool:
        """Says whether the work writes this file for some value of its variables."""
        parts = file.split("/")
        return any(len(pattern) == len(parts) for pattern in self._that_fit(parts))

    def hit(self, file: str) -> bool:
        """Says whether the work writes this very file."""
        return file.split("/") in self._patterns

    def _that_fit(self, parts: list[str]) -> Iterator[list[str]]:
        # A path that starts with a variable could be anywhere, so it says nothing.
        with_same_top = (pattern for pattern in self._patterns if pattern[0] == parts[0])
        return (pattern for pattern in with_same_top if all(map(fnmatchcase, parts, pattern)))

    @cached_property
    def _patterns(self) -> list[list[str]]:
        """The written paths, each as its parts. A `*` stands for a variable's value."""
        text, paths = os.fsdecode(self._all_text), set[str]()
        commands = re.findall(_COMMAND_IN_PYTHON, text)
        for line in _shell_lines("\n".join([os.fsdecode(self._shell_text), *commands])):
            paths.update(_paths(_BY_A_SHELL, line))
            is_guarded = re.search(r"\bpython[\d.]*\b", line)
            given = _paths(_BY_A_PROGRAM, line)
            paths.update(filter(WRITTEN_IN_C.search, given) if is_guarded else given)
        for found in re.finditer(_SUFFIX_OF_C, text):
            before = text[max(0, found.start() - _LONGEST_LINE) : found.start()].rpartition("\n")[2]
            after = text[found.start() : found.start() + 30].partition("\n")[0]
            paths.update(filter(WRITTEN_IN_C.search, _paths(_BY_A_LIBRARY, before + after)))
        return [path.split("/") for path in paths]


def _shell_lines(text: str) -> Iterator[str]:
    """Yields the lines with no quotes or comments, and with the value of each variable that they set."""
    values = {"PWD": ".", "SLURM_SUBMIT_DIR": "."}

    def value_of(variable: re.Match[str]) -> str:
        return values.get(variable[1], variable[0])

    for written in re.sub(r"""(?m)["']|^ *#.*|\\\n""", "", text).splitlines():
        line = re.sub(_VARIABLE, value_of, written)
        for found in re.finditer(rf"(?<!\S)(\w+)={_PATH}", line):
            values[found[1]] = found["path"][:_LONGEST_LINE]
        yield line


def _paths(forms: list[str], line: str) -> Iterator[str]:
    for form in forms:
        for found in re.finditer(form, line):
            yield os.path.normpath(re.sub(_VARIABLE, "*", found["path"]))
