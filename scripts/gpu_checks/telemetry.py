"""Runs a task with a known fault, and compares what NVML, JAX and the profiler say of it with the truth."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_checks import GPUS, SIMULATED, Outcome, needs

_PROGRAM = Path(__file__).with_name("programs") / "wasteful.py"


def check(fault: str) -> Outcome:
    needs("msgspec", "pathspec", "psutil", "pynvml", "rich", "typer", "_jaxhpc_preload")
    gpus = min(GPUS, 2) if fault == "none" else 1
    command = [sys.executable, "-m", "jaxhpc", "submit", str(_PROGRAM), "--site=local", f"--gpus={gpus}"]
    command += [
        "--profile",
        "--wait",
        "--json",
        "--",
        fault,
        *(["256", "6"] if SIMULATED else ["8192", "18"]),
    ]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAXHPC_RUNS": folder}
        done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
        (task,) = json.loads(done.stdout)["tasks"]
        trace = json.loads(next(Path(folder).glob("*/attempts/*/trace-0/summary.json")).read_text())
    usage, warnings = task["usage"], " ".join(task["warnings"])
    figures = {"usage": usage, "warnings": warnings, "trace": trace}
    assert task["progress"]["step"] > 1 and trace["programs"], figures
    if SIMULATED:
        return "it ran, with no GPU to sample", figures

    first, traced = usage["gpus"][0], 100 * trace["busy_seconds"] / trace["seconds"]
    summary = (
        f"NVML saw {first['percent']:.0f}% use and the trace {traced:.0f}%; "
        f"JAX used {usage['jax_peak_mb']:,} MB of the {first['used_mb']:,} held"
    )
    assert trace["device"] == "GPU" and abs(traced - first["percent"]) < 25, summary
    assert 1024 <= usage["jax_peak_mb"] < min(4096, first["used_mb"]), summary
    if fault == "loader":
        assert "time.sleep(0.2)" in warnings, f"{summary}; {warnings or 'no warning'}"
    else:
        assert first["percent"] > 70 and warnings.startswith("Only 1 of 2") == (gpus == 2), (
            f"{summary}; {warnings}"
        )
        assert "idle" not in warnings, warnings
    return summary, figures
