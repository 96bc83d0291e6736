import ast
from pathlib import Path

import pytest
from support import python, write

import jaxhpc

PACKAGE = Path(jaxhpc.__file__).parent
MAY_IMPORT = {
    "cli": {"submission", "schedulers", "node", "doctor"},
    "submission": {"schedulers", "doctor"},
    "schedulers": set(),
    "node": {"doctor", "schedulers"},
    "doctor": set(),
    "perf": set(),
    "ops": set(),
}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    imported = set()
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxhpc"):
                imported |= {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
    assert imported & MAY_IMPORT.keys() <= MAY_IMPORT[layer] | {layer}


@pytest.mark.parametrize(
    "command",
    [
        ["--help"],
        ["init", "x"],
        ["jobfile", "jit", "--site", "slurm"],
        ["run", "s.py"],
        ["submit", "s.py", "--site", "local", "--wait"],
        ["status"],
    ],
)
def test_commands_do_not_import_jax(command):
    write("s.py", "")
    code = f"from jaxhpc.cli import app; app({command}, standalone_mode=False)\n"
    code += "import sys; print('jax' in sys.modules)"
    assert python(code).stdout.endswith("False\n")
