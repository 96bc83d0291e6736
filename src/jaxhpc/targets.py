"""What is to be run: a tutorial, a notebook or a script, and the parameters that it takes."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxhpc import course
from jaxhpc.errors import BadInput, suggest
from jaxhpc.files import read_saved_text

_PARAMETER_NAME = re.compile(r"[^\W\d][\w.-]*")
_NOT_A_LITERAL = object()


@dataclass(frozen=True)
class Target:
    name: str
    path: Path
    module: str | None = None
    """For one of our own programs, which has no file to freeze."""
    checks_gpus: bool = True
    request: Mapping[str, object] | None = None
    """What it asks for, if it has no metadata to say so."""

    @property
    def is_notebook(self) -> bool:
        return self.path.suffix == ".ipynb"

    @cached_property
    def notebook(self) -> dict[str, Any]:
        try:
            content = json.loads(read_saved_text(self.path))
        except json.JSONDecodeError as error:
            raise BadInput(
                f"{self.path} is not a notebook: line {error.lineno}: {error.msg}. "
                "Look for a merge conflict or a cut-off copy, or save it again from Jupyter."
            ) from None
        cells = content.get("cells") if isinstance(content, dict) else None
        if not isinstance(cells, list) or not all(isinstance(c, dict) and "cell_type" in c for c in cells):
            raise BadInput(f"{self.path} holds no notebook cells. Open it in Jupyter and save it again.")
        return dict(content)

    @property
    def declared_request(self) -> object:
        """The resources that a notebook asks for in its metadata."""
        declared = (
            self.notebook.get("metadata", {}).get("jaxhpc", {}) if self.is_notebook else self.request or {}
        )
        return (
            {name: v for name, v in declared.items() if name != "job"}
            if isinstance(declared, dict)
            else declared
        )

    def as_job(self) -> "Target":
        """A notebook that itself launches a script names it under "job", and as a job it is that script."""
        declared = self.notebook.get("metadata", {}).get("jaxhpc") if self.is_notebook else None
        job = declared.get("job") if isinstance(declared, dict) else None
        if job is None:
            return self
        if not isinstance(job, dict) or not (script := self.path.parent / str(job.get("script"))).is_file():
            raise BadInput(
                f"The 'job' in the metadata of {self.path} must name a 'script' that lies beside it."
            )
        return Target(
            self.name, script, request={name: value for name, value in job.items() if name != "script"}
        )

    @cached_property
    def parameters_cell(self) -> int | None:
        cells = enumerate(self.notebook["cells"])
        return next(
            (i for i, cell in cells if "parameters" in cell.get("metadata", {}).get("tags", ())), None
        )

    @cached_property
    def _defaults(self) -> dict[str, object]:
        if self.parameters_cell is None:
            raise BadInput(
                f"{self.path} takes no parameters, because no cell is tagged 'parameters'. "
                "Put the defaults in one cell, and add that tag in JupyterLab's property inspector."
            )
        source = "".join(self.notebook["cells"][self.parameters_cell]["source"])
        try:
            statements = ast.parse(re.sub(r"(?m)^[%!].*", "", source)).body
        except SyntaxError as error:
            raise BadInput(f"The parameters cell of {self.path}, line {error.lineno}: {error.msg}.") from None
        defaults = {}
        for statement in statements:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        defaults[node.id] = _literal(statement.value)
        return defaults

    def assignments(self, parameters: Mapping[str, str]) -> list[str]:
        """Python lines that give a notebook its parameters. A value is data and never code."""
        lines = []
        for name, text in parameters.items():
            if name not in self._defaults:
                raise BadInput(f"{self.path.name} has no parameter {name!r}. {suggest(name, self._defaults)}")
            lines.append(f"{name} = {_source(name, text, self._defaults[name])}")
        return lines

    def check(self, parameters: Mapping[str, str], arguments: Sequence[str] = ()) -> None:
        """Refuses now what would otherwise fail after the wait in the queue."""
        if self.is_notebook:
            if arguments:
                raise BadInput(
                    f"{self.path.name} is a notebook, so it takes no arguments. Use --set NAME=VALUE."
                )
            self.assignments(parameters)

    def check_syntax(self) -> None:
        if self.path.suffix == ".py":
            try:
                with warnings.catch_warnings(action="ignore"):
                    compile(self.path.read_bytes(), self.path, "exec", dont_inherit=True)
            except (SyntaxError, ValueError) as error:
                raise BadInput(
                    f"{self.path} would fail as it starts: {error}. Mend that, and submit again."
                ) from None


PROGRAMS = {
    "lab": Target(
        "lab", Path(), "jaxhpc.node.lab", request={"gpus": 1, "cpus": 2, "mem": "16G", "time": "4h"}
    ),
    "doctor": Target("doctor", Path(), "jaxhpc.cli.doctor_job", checks_gpus=False),
}


def find_target(word: str) -> Target:
    if word == "doctor":
        return PROGRAMS[word]
    path = Path(word).expanduser()
    if path.suffix in (".ipynb", ".py"):
        if not path.is_file():
            neighbours = sorted(str(p) for p in path.parent.glob(f"*{path.suffix}"))[:20]
            raise BadInput(
                f"There is no file {word}. {suggest(word, neighbours) if neighbours else 'Check the path.'}"
            )
        return Target(path.stem, path)
    tutorials = course.tutorials()
    for name, tutorial in tutorials.items():
        if word in (name, tutorial.stem):
            return Target(name, tutorial)
    raise BadInput(
        f"{word!r} is not a tutorial, an .ipynb notebook or a .py script. {suggest(word, tutorials)}"
    )


def is_parameter_name(name: str) -> bool:
    return bool(_PARAMETER_NAME.fullmatch(name))


def check_parameter_name(name: str, where: str) -> str:
    if not is_parameter_name(name):
        raise BadInput(
            f"{where}: {name!r} cannot name a parameter. "
            "Start with a letter, and use letters, digits, '_', '-' and '.'."
        )
    return name


def parse_settings(settings: Iterable[str], option: str = "--set") -> dict[str, str]:
    parameters: dict[str, str] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise BadInput(f"{option} {setting!r} has no '='. Write {option} NAME=VALUE.")
        name = check_parameter_name(name.strip(), option)
        if name in parameters:
            raise BadInput(f"{option} gives {name!r} twice. Keep one.")
        parameters[name] = value
    return parameters


def _literal(source: str | ast.expr | None) -> object:
    try:
        return _NOT_A_LITERAL if source is None else ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _NOT_A_LITERAL


def _source(name: str, text: str, default: object) -> str:
    """Reads `text` as the same kind of thing as the parameter's default."""
    if isinstance(default, str):
        return repr(text)
    word = text.strip().lower()
    if word in ("true", "false", "none"):
        return word.capitalize()
    if isinstance(default, bool):
        if word not in ("0", "1", "no", "yes"):
            raise BadInput(f"The parameter {name!r} is true or false, not {text!r}.")
        return str(word in ("1", "yes"))
    value = _literal(text.strip())
    if isinstance(default, int | float):
        try:
            number = value if isinstance(value, int | float) else float(word)
        except ValueError:
            raise BadInput(f"The parameter {name!r} is a number, such as {default}, not {text!r}.") from None
        # People write 1e6 for a count, and range(1e6) raises.
        if isinstance(default, int) and isinstance(number, float) and number.is_integer():
            number = int(number)
        return f"float('{number}')" if str(number).endswith(("inf", "nan")) else repr(number)
    return repr(text) if value is _NOT_A_LITERAL else ast.unparse(ast.parse(text.strip()))
