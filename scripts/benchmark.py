"""The speed targets, each a ratio of two things measured side by side in this run.

    python scripts/benchmark.py [GROUP...]

The groups are the modules in scripts/benchmarks/. Those that need a scheduler start a practice cluster of their own.
As a job:  jaxhpc submit scripts/benchmark.py --gpus 2 --cpus 2 --mem 16G -- top_k nonzero gmres
The exit status is 1 if a target is missed.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

from jaxhpc._util.text import duration, size
from jaxhpc._util.versions import installed_versions
from jaxhpc.hardware.host import describe_cpu

# What is measured, what it is compared with, and the most that their ratio may be.
TARGETS = {
    "tutorials": {
        "eigenvalues, tuned / the NumPy loop": 1 / 1.8,
        "fused energy under jit / NumPy": 1 / 5,
    },
    "tasks": {
        "CPU time of an empty task / of an empty Python": 9.6,
        "with a working folder of 30 entries / with none": 1.2,
        "the same in a sweep": 1.2,
        "links left behind / entries": 0,
        "what the guard adds to opening a file for a read / 1 ms": 0.05,
        "what the guard adds to opening a file for a checked read / 1 ms": 1,
        "what the guard adds to opening a file for a write / 1 ms": 1,
        "bytes of code that a second submit stores / the first": 0,
    },
    "jobs": {
        "map_array of 1,000 / bare condor_submit": 5,
        "sweep of 1,000 / bare condor_submit": 5,
        "status of one run / import jax": 0.5,
        "status of 10,000 tasks / of 1,000": 12,
    },
    "analysis": {
        "status of 1,000 runs in one table / 1 CPU-second": 3,
        "the same with --where, --sort and --json / 1 CPU-second": 3,
        "the list of 1,000 runs / 1 CPU-second": 3,
        "curves of 1,000,000 rows / 1 CPU-second": 5,
    },
    "sweeps": {
        "Hydra multirun of 100 / hydra-submitit-launcher": 1.5,
        "200 empty tasks with --pack 50 / without": 1 / 5,
    },
    "laptop": {
        "bytes that a second submit sends / that the first sent": 0,
        "status from a laptop / on the login node": 2,
    },
    "checkpoints": {
        "a 50 ms step with update / without, on 2 processes": 1.02,
        "the same in 1 process, with 300 arrays and a generator": 1.02,
        "the same with a NumPy table of 256 MiB": 1.02,
        "save of 1 GiB / plain Orbax": 1.25,
        "restore of 1 GiB / plain Orbax": 1.25,
        "most bytes in live arrays with donate=True / the state": 1.1,
    },
    "preflight": {
        "preflight of 64 layers / a bare compile in a fresh process": 1.5,
        "preflight of a Flax script / a bare compile of its step": 1.5,
        "its memory / 1 GB": 1.5,
        "the same at ten times the width": 1.5,
        "a sweep of 8 cases / one of them": 5,
    },
    "telemetry": {
        "a 50 ms step in a task, with log / by hand, without": 1.01,
        "a call of log / 1 µs": 50,
        "log of 5 values not yet computed / a 50 ms step": 0.01,
        "one of 1,000,000 steps with log / a 50 ms step": 0.01,
        "status after 1,000,000 steps / after 10": 1.2,
        "memory of its report / 1 MB": 500,
    },
    "report": {
        "memory of a report of 500 tasks of 100,000 steps / 1 MB": 500,
        "its CPU time / that of only reading the logged values": 1.5,
        "its page / 1 MB": 15,
        "until its curves are drawn in Chromium / 1 s": 3,
    },
    "model": {
        "small: a step of gpt.py / of Flax NNX": 1,
        "the same, with memory kept between steps": 1,
    },
    "top_k": {
        "float32: ops.top_k / lax.top_k": 1 / 3,
        "float32: ops.top_k / one max": 2,
        "int32: ops.top_k / lax.top_k": 1 / 10,
        "bfloat16: ops.top_k / lax.top_k": 1 / 20,
        "worst shape: ops.top_k / lax.top_k": 1.2,
    },
    "nonzero": {
        "ops.nonzero / np.nonzero": 1 / 5,
        "ops.nonzero / the same on a quarter of the elements": 5,
        "the first call of ops.nonzero / np.nonzero": 0.5,
    },
    "gmres": {"ops.gmres / SciPy at restart 30": 1 / 15},
    "nufft": {
        f"ops.nufft{kind} / {other}": most
        for kind in (1, 2)
        for other, most in (("plain jit, sharded", 1 / 1.6), ("one device", 1 / 0.85))
    },
}


def main(groups: list[str]) -> int:
    if unknown := set(groups) - TARGETS.keys():
        print(f"There is no group {unknown.pop()!r}. Choose from: {', '.join(TARGETS)}", file=sys.stderr)
        return 2
    print(
        describe_cpu(), "|", ", ".join(f"{name} {version}" for name, version in installed_versions().items())
    )
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for the sharded cases, where there are no GPUs
    ratios, missed = {}, 0
    for group in groups or TARGETS:
        print(f"\n{group}", flush=True)
        for name, ours, theirs in import_module(f"benchmarks.{group}").measure():
            ratios[name], most = ours / theirs, TARGETS[group].get(name)
            verdict = (
                "" if most is None else f"  target {most:.3g}: {'met' if ratios[name] <= most else 'MISSED'}"
            )
            missed += "MISSED" in verdict
            shown = size if isinstance(ours, int) else duration
            print(
                f"  {name:58} {shown(ours):>9} / {shown(theirs):<9} = {ratios[name]:.3g}{verdict}",
                flush=True,
            )
    if output := os.environ.get("JAXHPC_OUTPUT"):
        Path(output, "ratios.json").write_text(json.dumps(ratios, indent=1))
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
