"""Any command as a target: its placeholders, the program that it names, and the script that it runs."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from jaxhpc._util.processes import SHELLS
from jaxhpc.errors import BadInput, suggest
from jaxhpc.model.project import SHELL_SUFFIXES

Words = Sequence[str]

# ${name} belongs to a shell or to Hydra, and {{name}} is how to write {name} itself.
_PLACEHOLDER = re.compile(r"\{\{([^\W\d][\w.-]*)\}\}|(?<!\$)\{([^\W\d][\w.-]*)\}")
OUTPUT = "output"
"""The placeholder for the task's folder."""
_OUTPUT_VARIABLE = re.compile(r"(^|(?<==))\$(JAXHPC_OUTPUT|\{JAXHPC_OUTPUT\})(?=/|$)")
_PYTHONS = ("python", "python3", f"python3.{sys.version_info.minor}")
_OWN_PROGRAMS = Path(sys.executable).parent


def placeholders(words: Words) -> list[str]:
    return list(
        dict.fromkeys(found[2] for word in words for found in _PLACEHOLDER.finditer(word) if found[2])
    )


def filled(words: Words, parameters: Mapping[str, str]) -> list[str]:
    """Fills a command's placeholders. A value stays within its word, and is not searched for further placeholders."""
    return [_PLACEHOLDER.sub(lambda f: parameters[f[2]] if f[2] else f"{{{f[1]}}}", word) for word in words]


def with_output(text: str, output: str) -> str:
    """Puts the task's folder in place of {output} or $JAXHPC_OUTPUT, in a parameter or a script's argument."""
    text = _PLACEHOLDER.sub(lambda found: output if found[2] == OUTPUT else found[0], text)
    return _OUTPUT_VARIABLE.sub(lambda _: output, text)


def with_output_variable(words: Words, output: str) -> list[str]:
    """Fills in $JAXHPC_OUTPUT where it starts a path, and no shell is there to do that."""
    program = shell_program(words)
    return [
        word if n == program else _OUTPUT_VARIABLE.sub(lambda _: output, word) for n, word in enumerate(words)
    ]


def shell_program(words: Words) -> int | None:
    """Finds the position of the text that follows `bash -c`."""
    shell = next((n for n, word in enumerate(words) if Path(word).name in SHELLS), len(words))
    options = (n for n in range(shell + 1, len(words) - 1) if re.fullmatch(r"-[a-z]*c[a-z]*", words[n]))
    return next((n + 1 for n in options), None)


def without_placeholders(words: Words) -> list[str]:
    """Doubles the braces in words that are to reach the program as they are."""
    return [
        _PLACEHOLDER.sub(lambda found: f"{{{found[0]}}}" if found[2] else found[0], word) for word in words
    ]


def check_placeholders(words: Words, names: Collection[str]) -> None:
    for name in placeholders(words):
        if name not in names:
            nearest = f"{suggest(name, names)} " if names else ""
            raise BadInput(
                f"The command has the placeholder {{{name}}}, and no --set or sweep gives it a value. {nearest}"
                f"If the braces are meant for the program, write {{{{{name}}}}}."
            )


def check_values(words: Words, parameters: Mapping[str, str]) -> None:
    """Refuses to put a value that a shell would act on into the text of `bash -c`."""
    program = shell_program(words)
    for name in placeholders([words[program]] if program else ()):
        if name in parameters and shlex.quote(value := parameters[name]) != value:
            shell = next(word for word in words if Path(word).name in SHELLS)
            raise BadInput(
                f"The value {value!r} of {{{name}}} would be read by {shell} as part of its program. "
                f"""Give it as an argument: {shell} -c '... "$1"' - {{{name}}}"""
            )


def is_python(words: Words) -> bool:
    """Says whether a command starts the job's Python.

    A bare `python` is the job's own, which is the one whose GPUs were checked.
    """
    return words[0] in _PYTHONS


def is_entry_point(words: Words) -> bool:
    """Says whether it is a console script of this environment."""
    return "/" not in words[0] and (_OWN_PROGRAMS / words[0]).is_file()


def python_program(words: Words) -> tuple[str, str]:
    """Says what Python is told to run: ("-m", module), ("-c", code), or ("", script). Both are "" if it is not Python."""
    rest = iter(words[1:] if is_python(words) else ())
    for word in rest:
        if found := re.fullmatch(r"-[A-VYZa-z]*?([mc])(.*)", word, re.DOTALL):
            return f"-{found[1]}", found[2] or next(rest, "")
        if word in ("-X", "-W"):
            next(rest, "")
        elif not word.startswith("-"):
            return "", word
    return "", ""


def name_of(words: Words) -> str:
    option, program = python_program(words)
    if option == "-m":
        return program
    return Path(words[script_position(words) or 0]).stem or "command"


def script_position(words: Words) -> int | None:
    """Returns the first word that names a script of the user's own."""
    if python_program(words)[0]:
        return None
    for position, word in enumerate(words):
        # os.path, since Path's own raises for a word that is too long to be a path.
        if not os.path.isfile(word) or (position == 0 and "/" not in word) or _is_installed(Path(word)):  # noqa: PTH113
            continue
        if Path(word).suffix in (".py", *SHELL_SUFFIXES) or (
            position == 0 and _first_line(word).startswith(b"#!")
        ):
            return position
    return None


def _is_installed(file: Path) -> bool:
    folder = file.absolute().parent
    return folder.name == "bin" and any(
        (folder.parent / mark).exists() for mark in ("pyvenv.cfg", "conda-meta")
    )


def _first_line(file: str) -> bytes:
    with Path(file).open("rb") as opened:
        return opened.readline(300)


def search_path() -> str:
    """Returns PATH for a command. The job's own environment comes first, even if nobody activated it."""
    return os.pathsep.join([str(_OWN_PROGRAMS), *os.get_exec_path()])


def find_program(word: str) -> str | None:
    """Returns the word by which to start it. A file in this folder needs no ./ before it."""
    path = Path(os.path.expanduser(word))  # noqa: PTH111 (Path's own raises on an unknown user)
    if word in _PYTHONS or ("/" not in word and shutil.which(word, path=search_path())):
        return word
    if os.path.isfile(path) and (os.access(path, os.X_OK) or path.suffix in SHELL_SUFFIXES):  # noqa: PTH113
        return str(path) if "/" in str(path) else f"./{path}"
    return None


def what_is_missing(words: Words, import_paths: Sequence[Path]) -> str | None:
    """Says why the command could not start here, in a sentence or two."""
    if not find_program(words[0]):
        if os.path.isfile(words[0]):  # noqa: PTH113
            return f"{words[0]} is not executable. Put its interpreter before it, or: chmod +x {shlex.quote(words[0])}"
        return f"The command {words[0]!r} was not found. Check its spelling, and that it is installed."
    option, program = python_program(words)
    if words[0] in SHELLS and len(words) > 1 and not words[1].startswith("-"):
        program = words[1]
    if placeholders([program]) or option == "-c" or not program:
        return None
    if option == "-m" and not _has_module(program, import_paths):
        return f"Python has no module {program!r} to run. Submit from your project's folder, or: pip install -e ."
    return None if option or os.path.exists(program) else f"There is no file {program}. Check the path."  # noqa: PTH110


def _has_module(name: str, import_paths: Sequence[Path]) -> bool:
    """Says whether a module can be found. It imports nothing, since a package's __init__ may well import JAX."""
    top, *parts = name.split(".")
    if not all([top, *parts]):
        return False
    spec = PathFinder.find_spec(top, [*map(str, import_paths), *sys.path]) or find_spec(top)
    places = list(spec.submodule_search_locations or ()) if spec else []
    for part in parts:
        packages = [str(folder) for place in places if (folder := Path(place, part)).is_dir()]
        if not (packages or any(any(Path(place).glob(f"{part}.*")) for place in places)):
            return False
        places = packages
    return spec is not None


def check_script(path: Path) -> None:
    if path.suffix != ".py" and _first_line(str(path)).endswith(b"\r\n"):
        raise BadInput(
            f"{path} has Windows line endings, which a shell cannot read. "
            f"Convert them: sed -i 's/\\r$//' {shlex.quote(str(path))}"
        )


def to_start(words: Words, frozen: bool) -> list[str]:
    """Returns the words for the operating system. With `frozen`, Python must not import from the current folder."""
    program, *arguments = words
    if is_python(words):
        return [sys.executable, "-u", *(["-P"] if frozen and python_program(words)[0] else []), *arguments]
    is_shell_script = "/" in program and Path(program).suffix in SHELL_SUFFIXES and Path(program).is_file()
    if is_shell_script and not (os.access(program, os.X_OK) and _first_line(program).startswith(b"#!")):
        return ["bash", *words]
    return list(words)
