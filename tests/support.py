"""Helpers that the tests share."""

import glob
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TUTORIALS = {path.stem[3:]: path for path in sorted((ROOT / "tutorials").glob("[0-9][0-9]_*.ipynb"))}
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    "CHANGELOG.md",
    *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md"))),
]
SOFTWARE = Path(f"/tmp/jaxhpc-{os.getuid()}-software")
CORE = ["install", "jit", "offloading", "meshes"]
AWKWARD = [
    "two words",
    "it's",
    'say "hi"',
    "$(x) $HOME $ENV(HOME) `id`",
    "#1; 50%j",
    "back\\slash\\",
    "é 日本",
    "",
    "--flag=a,b",
]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def slow_but(cases, *in_ci):
    """Cases that differ little. CI takes those named, and `-m slow` the rest."""
    return [case if case in in_ci else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def run(*command, env=None, status=0, timeout=300, **options):
    """Runs a command with `env` laid over the environment, and checks its exit status."""
    environment = {name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    done = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=timeout, **options
    )
    assert status is None or done.returncode == status, (
        f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    )
    return done


def jaxhpc(*arguments, **options):
    done = run(sys.executable, "-m", "jaxhpc", *arguments, **options)
    assert 'jaxhpc/cli/__init__.py", line' not in done.stderr, done.stderr
    return done


def python(code, **options):
    return run(sys.executable, "-c", code, **options)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert asked < deadline, f"still false after {seconds} s"
        time.sleep(min(2, 0.2 + 2 * (time.monotonic() - asked)))  # a costly look must not starve the job


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_notebook(path, *sources, parameters=None, **metadata):
    tagged = [(parameters, ["parameters"])] * bool(parameters) + [(source, []) for source in sources]
    unrun = {"cell_type": "code", "outputs": [], "execution_count": None}
    cells = [
        {**unrun, "id": f"cell-{number}", "source": source, "metadata": {"tags": tags}}
        for number, (source, tags) in enumerate(tagged)
    ]
    return write(
        path, json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}, indent=1)
    )


def shorten(tutorial):
    """Keeps a tutorial's text and its first cell, which checks the GPUs."""
    notebook = json.loads((path := Path("tutorials", TUTORIALS[tutorial].name)).read_text())
    for cell in [cell for cell in notebook["cells"] if cell["cell_type"] == "code"][1:]:
        cell["source"] = []
    path.write_text(json.dumps(notebook))


def record_of(notebook):
    return json.loads(Path(notebook).read_text())["metadata"]["jaxhpc_run"]


def process_exists(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def spy_on(*tools):
    """Puts wrappers first on PATH that log each call of the real tools. Returns a function that reads the log."""
    log = write("spies/calls", "").absolute()
    for tool in tools:
        write(f"spies/{tool}", f'#!/bin/sh\necho {tool} >>"{log}"\nexec {shutil.which(tool)} "$@"\n').chmod(
            0o755
        )
    os.environ["PATH"] = f"{log.parent}:{os.environ['PATH']}"
    return lambda: log.read_text().split()


def in_this_process(*arguments, status=0):
    """What a command prints. Starting Python for each of the thousands of looks at a run would take minutes."""
    from typer.testing import CliRunner  # not at the top: the GPU tests need only pytest

    from jaxhpc.cli import app

    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, f"{arguments}\n{done.output[-3000:]}"
    return done.stdout


def submit(*arguments, **options):
    return json.loads(jaxhpc("submit", "--json", *arguments, **options).stdout)["run"]


def status(run_name):
    return json.loads(in_this_process("status", run_name, "--json"))


def finished(run_name, exit_status=0):
    return json.loads(in_this_process("wait", run_name, "--json", status=exit_status))["tasks"]


def logs(run_name):
    return in_this_process("logs", run_name)


def examples(page):
    """The language and text of each fenced block of a page. Its path is absolute, or starts at the repository."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text())


def shown(page, start):
    """The command of a page that starts so, without its comment."""
    (line,) = {
        line.partition(" #")[0].strip()
        for _, text in examples(page)
        for line in text.replace("- run: ", "").splitlines()
        if line.strip().startswith(start)
    }
    return line


@contextmanager
def queue_closed():
    """In tests/workdir: jobs that are submitted in this block start when it has ended."""
    closed = Path(os.environ["JAXHPC_SITE"]).with_name("closed")
    closed.touch()
    try:
        yield
    finally:
        closed.unlink()


def script(path, code):
    """Writes a script that knows nothing of jaxhpc. It has `x`, its first parameter, and `report(**result)`."""
    top = "import json, os, sys\nfrom pathlib import Path\nx = (sys.argv[2:] or [''])[0]\n"
    top += "def report(**result): Path('result.json').write_text(json.dumps(result))\n"
    return write(path, top + textwrap.dedent(code))


def results(run_name):
    return [task["result"] for task in finished(run_name)]


def crowd(folder):
    """Makes a folder too large to be mirrored."""
    for number in range(100):
        write(f"{folder}/{number}.npy", "")


def links_in(folder):
    return run("find", folder, "-type", "l").stdout.splitlines()


def written(name):
    """The file that a task, or a program that was run by hand, has written by this relative path. None until then."""
    running = Path().glob(f"runs/*/.work/*/root{glob.escape(str(Path.cwd()))}/{name}")
    places = [Path(name), *running, *Path().glob(f"runs/*/tasks/*/{name}")]
    return next(filter(Path.exists, places), None)


def wait_for(name, seconds=120):
    return eventually(lambda: written(name), seconds)
