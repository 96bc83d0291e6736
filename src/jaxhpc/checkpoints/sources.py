"""Digests of the user's own code: its modules, the config files that it names, and a notebook's cells.

Comments, docstrings and layout do not count. Names do not depend on where the project lies.
"""

import ast
import inspect
import math
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import psutil
import xxhash

from jaxhpc._util.source import is_library
from jaxhpc.checkpoints.callers import inline_program, names_in, parse
from jaxhpc.checkpoints.settings import as_text

_MODULE, _PROGRAM = "the module ", "the main program"
_LARGEST_CONFIG = 2**20
_CONFIG = re.compile(r"(?i).*\.(toml|gin|ini|cfg)|.*(conf|cfg|param|setting).*\.(ya?ml|json)")
# Programs also write these, so a file of another name counts only while it stays as it is.
_MAY_BE_A_CONFIG = (".yaml", ".yml", ".json")
_OUTPUT = re.compile(r"(?i)(?<![a-z])(out|output|result|log|save|best|final|metric)s?(?![a-z])")


def digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


class Sources:
    """The digests by name. Each module is read once, when it is first seen."""

    def __init__(self, own_package: str) -> None:
        """`own_package` opens the Checkpointer, so it counts even if it is installed."""
        self.digests: dict[str, str] = {}
        self._own_package = own_package
        self._began = _process_start()
        self._doubtful: dict[str, tuple[Path, float]] = {}
        """The files that may be the program's own outputs, and the time of each."""
        self._seen: set[str] = {"__mp_main__"}  # multiprocessing's second name for the main program
        if program := inline_program():
            self._add_source(_PROGRAM, program, Path())
        self.add_loaded_modules()

    def add_loaded_modules(self) -> None:
        for name, module in sys.modules.copy().items():
            if name not in self._seen:  # statically, or a lazy module would be imported
                self._add_module(name, inspect.getattr_static(module, "__file__", None))

    def add_modules_named_in(self, names: Iterable[str]) -> None:
        """Adds those that an earlier start had imported, and that this one has not imported yet."""
        for name in names:
            module = name.removeprefix(_MODULE)
            if module != name and module not in self._seen and (file := _find_module(module)):
                self._add_module(module, file)

    def _add_module(self, name: str, file: object) -> None:
        self._seen.add(name)
        package = name.partition(".")[0]
        if not (isinstance(file, str) and file.endswith(".py")) or package == "hydra_plugins":
            return
        if not is_library(file) or package == self._own_package != "__main__":
            with suppress(OSError):
                label = _PROGRAM if name == "__main__" else _MODULE + name
                self._add_source(label, Path(file).read_bytes(), Path(file).parent)

    def _add_source(self, label: str, source: str | bytes, folder: Path) -> None:
        self.digests[label] = _digest_of_code(parse(source))
        self._add_configs_named_in(parse(source), folder)

    def _add_configs_named_in(self, code: ast.AST, folder: Path) -> None:
        for node in ast.walk(code):
            text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
            if len(text) >= 200:
                continue
            is_config = bool(_CONFIG.fullmatch(text))
            if (is_config or text.endswith(_MAY_BE_A_CONFIG)) and not _OUTPUT.search(Path(text).name):
                self.add_config(f"the file {text}", Path(text), folder / text, is_certain=is_config)

    def add_configs_among(self, arguments: dict[str, str]) -> None:
        for option, value in arguments.items():
            for word in value.split():
                is_config = word.endswith((".yaml", ".yml")) or bool(_CONFIG.fullmatch(f"{option} {word}"))
                is_output = _OUTPUT.search(f"{option} {Path(word).name}")
                if (is_config or word.endswith(_MAY_BE_A_CONFIG)) and not is_output:
                    self.add_config(
                        f"the file {Path(word).name} in {option}", Path(word), is_certain=is_config
                    )

    def forget_outputs(self) -> None:
        """Drops the doubtful files that have been written since they were read."""
        for label, (path, changed_at) in self._doubtful.items():
            with suppress(OSError):
                if path.stat().st_mtime != changed_at:
                    self.digests.pop(label, None)

    def add_config(self, label: str, *places: Path, is_certain: bool = True) -> None:
        for path in places:
            with suppress(OSError, ValueError):
                status = path.stat()
                # One that changed after this process began may be the program's own record of its settings.
                if status.st_size <= _LARGEST_CONFIG and status.st_mtime < self._began:
                    lines = re.sub(r"(?m)(^|\s)#.*", "", path.read_text()).splitlines()
                    self.digests.setdefault(
                        as_text(label), digest("\n".join(filter(None, map(str.rstrip, lines))))
                    )
                    if not is_certain:
                        self._doubtful.setdefault(as_text(label), (path.absolute(), status.st_mtime))
                return

    def add_notebook(self, cells: list[str]) -> str:
        """Adds the definitions that the running cell uses, and returns the digest of that cell.

        `cells` are those that have run, in order. Only the text of a definition counts, and not its value,
        so a cell that is run again changes nothing.
        """
        running, definitions = parse(cells[-1]), _definitions(cells)
        self.digests[_PROGRAM] = "a notebook"
        self._began = math.inf  # people edit their configs while a kernel lives
        seen = {name for statement in running.body for name in _assigned_by(statement)}
        waiting: list[ast.stmt] = list(running.body)
        while waiting:
            statement = waiting.pop()
            self._add_configs_named_in(statement, Path())
            for name in _globals_used_by(statement) & definitions.keys() - seen:
                seen.add(name)
                digests = sorted({*map(_digest_of_code, definitions[name])})
                self.digests[f"the notebook's `{name}`"] = digest(" ".join(digests))
                waiting += definitions[name]
        return _digest_of_code(running)


def _process_start() -> float:
    """Returns a time after this process began, and before it could write a file."""
    began = psutil.Process().create_time() + 0.01
    if (
        sys.platform == "linux"
    ):  # there psutil counts from the machine's start, which it knows only to a second
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return began


def _definitions(cells: list[str]) -> dict[str, list[ast.stmt]]:
    """Finds each name's newest definition and the changes since, such as `config["rate"] = 1` or `rate *= 2`."""
    found: dict[str, list[ast.stmt]] = {}
    for statement in (statement for cell in cells for statement in parse(cell).body):
        for name in _assigned_by(statement):
            is_change = isinstance(statement, ast.AugAssign) or (
                isinstance(statement, ast.Assign) and name in names_in([statement])
            )
            found[name] = [*found.get(name, []), statement] if is_change else [statement]
    return found


def _assigned_by(statement: ast.stmt) -> set[str]:
    """Lists the names that a statement defines. What a loop or a `with` block assigns is a result, and no definition."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.If):
        return set()
    containers = [
        node.value
        for node in ast.walk(statement)
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]
    return names_in([statement], ast.Store) | names_in(containers)


def _globals_used_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef):
        return names_in(statement.bases).union(*map(_globals_used_by, statement.body))
    if not isinstance(statement, ast.FunctionDef):
        return names_in([statement])
    own = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
    own |= names_in([statement], ast.Store)
    return names_in(statement.body) - own | names_in([statement.args, *statement.decorator_list])


def _digest_of_code(code: ast.AST) -> str:
    """Makes a digest of code.

    ast.dump would differ between versions of Python, and recurse too deeply for a long formula.
    """
    words, waiting = [], [code]
    while waiting:
        node = waiting.pop()
        words.append(type(node).__name__)
        for name, value in ast.iter_fields(node):
            for item in value if isinstance(value, list) else [value]:
                if item is None or (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):
                    continue  # the second is a docstring
                if isinstance(item, ast.AST):
                    waiting.append(item)
                words.append(name if isinstance(item, ast.AST) else f"{name}={item!r}")
    return digest(" ".join(words))


def _find_module(name: str) -> str | None:
    """Returns the file that an import would load. It imports nothing, not even the module's packages."""
    top, *inner = name.split(".")
    with suppress(ImportError, ValueError):
        spec = find_spec(top)
        for part in inner:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        return spec.origin if spec else None
    return None
