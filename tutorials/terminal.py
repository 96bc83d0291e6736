"""Lets a notebook type jaxhpc's commands, and show the scripts that lie beside it."""

import shlex
import subprocess
import sys
from pathlib import Path

from IPython.display import Code, display

HERE = Path(__file__).absolute().parent


def show(script: str) -> None:
    display(Code(filename=str(HERE / script)))


def shell(command: str, quiet: bool = False) -> str:
    """Prints a command, runs it, and returns its output. It prints that too, unless it is `quiet`."""
    print("$", command)
    words = [str(HERE / word) if word.endswith(".py") else word for word in shlex.split(command)]
    done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr + done.stdout)
    remarks = "" if "wait" in words else done.stderr
    print(remarks if quiet else done.stdout.replace(f"{HERE}/", ""), end="")
    return done.stdout
