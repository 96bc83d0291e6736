"""Finds the paths that a task's code evidently writes where no audit hook sees it: in a shell, or in a C library."""

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice

from jaxhpc.errors import BadInput
from jaxhpc.model.project import SHELL_SUFFIXES

_SUFFIX_OF_C = r"\.(h5|hdf5|nc|mat|keras|pth?|safetensors|parquet|feather|arrow|vt[kiu]|xdmf|mp4)\b"
WRITTEN_IN_C = re.compile(_SUFFIX_OF_C + "$")

MOST_IN_WRITTEN_FOLDERS = 10_000
"""Each entry costs every task a link."""
_LONGEST_LINE = 500
_VARIABLE = r"\$\{?(\w++)\}?|\{[^{}\s]*\}|%\w"
_PATH = rf"(?P<path>(?:[\w./+*-]|{_VARIABLE})++)"
_OUTPUT = r"(?<![a-z])(?:out|outputs?|save|dest|log)(?:[_-]?(?:dir|file|path|to|name))?(?![a-z])"
_BY_A_SHELL = [
    rf"(?<![>=-])>\|? *{_PATH}",  # and not >>, which overwrites nothing
    rf"(?:\btee +(?!-)|\bof=){_PATH}",
    rf"\b(?:cp|mv|rsync) [^;&|]* {_PATH} *(?:$|[;&|)])",
]
_APPENDED = [rf"(?:>>|\btee -a) *{_PATH}"]
_BY_A_PROGRAM = [rf"\s-o[ ,]+{_PATH}", rf"(?i){_OUTPUT}[ =,]+{_PATH}"]
_BY_A_LIBRARY = [
    rf"""\b(?:save|write|dump|export|to_)\w*\([^"']*["']{_PATH}""",
    rf"""["']{_PATH}["'], *(?:mode=)?["'](?:w|a|r\+)["']""",
    rf"""(?i){_OUTPUT}["']?[ =:,]+(?:default=|Path\()?f?["']?{_PATH}""",
]
_COMMAND_IN_PYTHON = r"(?s)(?:os\.system\(|os\.popen\(|subprocess\.\w+\(|cmd = |command = ).{0,400}"


class UnseenWrites:
    """Every path is relative to the folder in which the task starts."""

    def __init__(
        self, files: Mapping[str, bytes], arguments: str, is_python: bool, target: str | None
    ) -> None:
        """`files` has the content of each frozen file, and `target` is the one that the task runs."""
        self._files, self._target = files, target or ""
        self._arguments = "python " * is_python + arguments.replace("\n", " ")

    def folders(self) -> set[str]:
        """Lists the paths that may be folders in which the work writes."""
        return {
            "/".join(parts[:end]) for parts in self._patterns if parts[0] for end in range(1, len(parts) + 1)
        }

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

    def may_append_to(self, file: str) -> bool:
        """Says whether a shell appends to a file of this name. The folder is ignored, since a script may `cd`."""
        return os.path.basename(file) in map(os.path.basename, self._only_appended)

    def _that_fit(self, parts: list[str]) -> Iterator[list[str]]:
        # A path that starts with a variable could be anywhere, so it says nothing.
        with_same_top = (pattern for pattern in self._patterns if pattern[0] == parts[0])
        return (pattern for pattern in with_same_top if all(map(fnmatchcase, parts, pattern)))

    @cached_property
    def _patterns(self) -> list[list[str]]:
        """The written paths, each as its parts. A `*` stands for a variable's value."""
        text, paths = self._text, set[str]()
        for line in self._lines_of_shell:
            paths.update(_paths(_BY_A_SHELL, line))
            is_guarded = re.search(r"\bpython[\d.]*\b", line)
            given = _paths(_BY_A_PROGRAM, line)
            paths.update(filter(WRITTEN_IN_C.search, given) if is_guarded else given)
        for found in re.finditer(_SUFFIX_OF_C, text):
            before = text[max(0, found.start() - _LONGEST_LINE) : found.start()].rpartition("\n")[2]
            after = text[found.start() : found.start() + 30].partition("\n")[0]
            paths.update(filter(WRITTEN_IN_C.search, _paths(_BY_A_LIBRARY, before + after)))
        return [path.split("/") for path in paths - self._only_appended]

    @cached_property
    def _only_appended(self) -> set[str]:
        appended = {path for line in self._lines_of_shell for path in _paths(_APPENDED, line)}
        return appended - {path for line in self._lines_of_shell for path in _paths(_BY_A_SHELL, line)}

    @cached_property
    def _text(self) -> str:
        return os.fsdecode(b"\n".join([*self._files.values(), os.fsencode(self._arguments)]))

    @cached_property
    def _lines_of_shell(self) -> list[str]:
        """The task's command line, the commands in its Python, and the shell scripts that it may start."""
        commands = [self._arguments, *re.findall(_COMMAND_IN_PYTHON, self._text)]
        for path, content in self._files.items():
            name = os.path.basename(path)
            if name.endswith(SHELL_SUFFIXES) and (
                name == os.path.basename(self._target) or name in self._text
            ):
                commands.append(os.fsdecode(content))
        return list(_shell_lines("\n".join(commands)))


def count_within_limit(folder: str, name: str, room: int = MOST_IN_WRITTEN_FOLDERS) -> int:
    """Counts the entries at the top of a folder that the work writes in. Raises if there are too many to mirror."""
    with os.scandir(folder) as listing:
        count = len(list(islice(listing, room + 1)))
    if count > room:
        raise BadInput(
            f"A shell or a C library writes in {name}, which has too many files to keep the tasks apart: the limit is "
            f"{MOST_IN_WRITTEN_FOLDERS:,}. Write to a new folder or to {{output}}. If each task has file names of its "
            f"own, add: --share {name}"
        )
    return count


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
