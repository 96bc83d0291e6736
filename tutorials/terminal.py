"""Lets a notebook type jaxhpc's commands, and show the scripts that lie beside it."""

import json
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from IPython.display import Code, display

HERE = Path(__file__).absolute().parent


def show(script: str, first: str = "", last: str = "") -> None:
    """Shows a script, or its lines from the one that holds `first` to the one that holds `last`."""
    lines = (HERE / script).read_text().splitlines()
    start = next(number for number, line in enumerate(lines) if first in line)
    end = max(number for number, line in enumerate(lines) if last in line)
    display(Code(textwrap.dedent("\n".join(lines[start : end + 1])), language="python"))


def shell(command: str, quiet: bool = False, may_fail: bool = False) -> str:
    """Prints a command, runs it, and returns its output. It prints that too, unless it is `quiet`."""
    print("$", command)
    words = [
        str(HERE / word) if word.endswith(".py") and (HERE / word).exists() else word
        for word in shlex.split(command)
    ]
    done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
    if done.returncode and not may_fail:
        raise RuntimeError(done.stderr + done.stdout)
    remarks = "" if "wait" in words or "--wait" in words else done.stderr
    print(remarks if quiet else done.stdout.replace(f"{HERE}/", "") or done.stderr, end="")
    return done.stdout


def ask(command: str) -> dict:
    """Runs a command that has --json, and returns its answer."""
    return json.loads(shell(command, quiet=True))
