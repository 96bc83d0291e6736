"""What we import, we ask for. A package that comes only with another can go with its next release."""

import json
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from support import ROOT

MANIFEST = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = MANIFEST["project"]


def package_in(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_by(path):
    """By pattern, since the answers to exercises are in Markdown."""
    text = path.read_text()
    if path.suffix == ".ipynb":
        text = "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    return set(re.findall(r"(?m)^ *(?:import|from(?= \S+ import )) (\w+)", text))


@pytest.mark.parametrize(
    ("folder", "extras"),
    [
        ("src", "finufft hydra"),
        ("tutorials", "finufft course"),
        ("jobs", ""),
        ("scripts", "test"),
        ("tests", "test"),
    ],
)
def test_every_import_is_a_declared_dependency(folder, extras):
    requirements = [
        *PROJECT["dependencies"],
        *(r for e in extras.split() for r in PROJECT["optional-dependencies"][e]),
    ]
    declared = {PROJECT["name"], *map(package_in, requirements)}
    provided = {
        module
        for module, packages in packages_distributions().items()
        if declared & set(map(package_in, packages))
    }
    beside = {path.stem for pattern in ("*", "*/src/*") for path in (ROOT / folder).glob(pattern)}
    beside |= {path.stem for pattern in ("tutorials/*.py", "jobs/*/*.py") for path in ROOT.glob(pattern)}
    if folder == "scripts":  # the build hook
        provided |= set(map(package_in, MANIFEST["build-system"]["requires"]))
    files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".ipynb")]
    imported = set().union(*map(imported_by, files))
    assert imported & provided
    undeclared = imported - provided - beside - sys.stdlib_module_names - {"jaxhpc"}
    assert undeclared == set(), "add it to pyproject.toml"
