"""Large sweeps, on the practice Slurm. It needs hydra-submitit-launcher."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import Figures, run, side_by_side
from benchmarks.clusters import practice_cluster

_APP = """\
import hydra

@hydra.main(version_base=None)
def main(config):
    return config.x

main()
"""
_CLOSED = "PartitionName=closed Nodes=node[1-2] State=DOWN\n"


def _seconds_until_queued(launcher: str) -> float:
    """From the start of Python until sbatch returns. Both launchers would then wait for the tasks."""
    (done := Path("queued")).unlink(missing_ok=True)
    command = [sys.executable, "app.py", "--multirun", "+x=range(100)", f"hydra/launcher={launcher}"]
    environment = os.environ | {
        "PATH": f"{Path('wrappers').absolute()}:{os.environ['PATH']}",
        "SBATCH_PARTITION": "closed",
    }
    began = time.time()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while not done.exists():
            if process.poll() is not None:
                raise SystemExit(f"The launcher {launcher} submitted nothing.")
            time.sleep(0.05)
        process.kill()
    run("scancel", "--partition=closed")
    return done.stat().st_mtime - began


def _sweep(*options: str) -> None:
    run(
        sys.executable,
        "-m",
        "jaxhpc",
        "submit",
        "empty.py",
        "--sweep=i=range(200)",
        "--mem=1G",
        "--wait",
        *options,
    )


def measure() -> Figures:
    with practice_cluster("slurm", _CLOSED):
        Path("app.py").write_text(_APP)
        Path("empty.py").touch()
        (wrapper := Path("wrappers/sbatch")).parent.mkdir()
        wrapper.write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@" && touch {Path("queued").absolute()}\n')
        wrapper.chmod(0o755)
        rounds = [[_seconds_until_queued(name) for name in ("jaxhpc", "submitit_slurm")] for _ in range(5)]
        ours, theirs = (sorted(times)[2] for times in zip(*rounds, strict=True))
        yield "Hydra multirun of 100 / hydra-submitit-launcher", ours, theirs

        # Each task would mirror the folders that the launchers have filled, and that is not what packing saves.
        print(f"    multirun/ had {len(list(Path('multirun').rglob('*'))):,} entries, and is removed.")
        shutil.rmtree("multirun")
        packed, apart = side_by_side(lambda: _sweep("--pack=50"), _sweep, rounds=3)
        yield "200 empty tasks with --pack 50 / without", packed, apart
