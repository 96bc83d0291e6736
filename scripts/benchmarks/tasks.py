"""What a task costs before it does anything, and what its frozen code takes on disk."""

import json
import resource
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from benchmarks import Figures, run

_ROUNDS = 30
_OPENS = """\
import json, os, sys, time
def seconds(paths, mode):
    began = time.perf_counter()
    for path in paths:
        open(path, mode).close()
    return (time.perf_counter() - began) / len(paths)
data = [f"data/{number}" for number in range(2000)]
result = {"read": seconds(data, "rb"), "write": seconds([f"new-{number}" for number in range(2000)], "wb")}
open("data/log", "a").close()
json.dump(result | {"checked": seconds(data, "rb")}, open("result.json", "w"))
"""


def _submit(*options: str) -> Path:
    command = [sys.executable, "-m", "jaxhpc", "submit", "empty.py", "--site=local", "--wait", "--json"]
    return Path(json.loads(run(*command, *options))["folder"])


def _cpu_seconds(*command: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(*command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _cpu_seconds_of_task(folder: Path, job: int) -> float:
    """Starts a whole task as a scheduler would."""
    shutil.rmtree(folder / "tasks")  # or else it has completed, and does nothing
    shutil.rmtree(folder / "attempts")
    context = f"JAXHPC_LOCAL_PLACE={json.dumps({'job': str(job), 'index': 0})}"
    return _cpu_seconds("env", context, sys.executable, "-P", "-m", "jaxhpc.node.task", folder, 1)


def _without_a_working_folder(folder: Path) -> Path:
    """Makes the run's task start its frozen script where it lies. Even --no-isolate lays out a mirror."""
    order = json.loads((folder / "orders/1.json").read_text())
    order["code"]["project"] = None
    (folder / "orders/1.json").write_text(json.dumps(order))
    return folder


def _write_project() -> None:
    """It has 30 entries at its top: modules, configs, data files, and folders of data and outputs."""
    names = ["empty.py", *(f"module{n}.py" for n in range(9)), *(f"config{n}.yaml" for n in range(5))]
    names += [f"table{n}.npy" for n in range(9)]
    names += [
        f"{folder}/{n}.npy" for folder in ("data", "outputs", "logs", "notes", "more") for n in range(5)
    ]
    for path in map(Path, names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("# nothing\n")
    Path("runs").mkdir()


def _bytes_of_code() -> int:
    files = (path.stat() for path in Path("runs").rglob("*") if path.is_file() and "code" in str(path.parent))
    return sum({status.st_ino: status.st_size for status in files}.values())


def _cost_of_guard() -> Figures:
    """Once a task has written among the data, each read of a file as new as these is checked. That is the worst case."""
    Path("data").mkdir()
    for number in range(2000):
        Path(f"data/{number}").touch()
    Path("empty.py").write_text(_OPENS)
    in_task = json.loads((_submit("--sweep=i=0,1", "--max-running=1") / "tasks/0/result.json").read_text())
    run(sys.executable, "empty.py")
    by_hand = json.loads(Path("result.json").read_text())
    for key, name in [("read", "a read"), ("checked", "a checked read"), ("write", "a write")]:
        yield f"what the guard adds to opening a file for {name} / 1 ms", in_task[key] - by_hand[key], 0.001


def measure() -> Figures:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("small").mkdir()
        with chdir("small"):
            _write_project()
            runs = [_without_a_working_folder(_submit("--no-isolate")), _submit(), _submit("--sweep=i=0,1")]
            rounds = [
                [_cpu_seconds(sys.executable, "-c", ""), *(_cpu_seconds_of_task(one, job) for one in runs)]
                for job in range(_ROUNDS)
            ]
            python, without, alone, in_sweep = (sum(times) / _ROUNDS for times in zip(*rounds, strict=True))
            yield "CPU time of an empty task / of an empty Python", alone, python
            yield "with a working folder of 30 entries / with none", alone, without
            yield "the same in a sweep", in_sweep, without
            yield (
                "links left behind / entries",
                len(run("find", "runs", "-type", "l").split()),
                len(list(Path().iterdir())),
            )
        Path("opens").mkdir()
        with chdir("opens"):
            yield from _cost_of_guard()
        Path("large").mkdir()
        with chdir("large"):
            for number in range(1000):
                Path(f"module{number}.py" if number else "empty.py").write_text(f"# {number}\n" * 200)
            _submit()
            first = _bytes_of_code()
            _submit()
            yield "bytes of code that a second submit stores / the first", _bytes_of_code() - first, first
