"""Runs a tutorial through submitit: on HTCondor or Slurm, or else on this machine.

From the folder that holds tutorials/:  python jobs/submitit/tutorial.py meshes
"""

import json
import subprocess
import sys
from pathlib import Path

import submitit


def run(notebook: Path) -> None:
    """Runs on the node. `jaxhpc run` checks the GPUs, executes the notebook and writes its report."""
    subprocess.run([sys.executable, "-m", "jaxhpc", "run", notebook], check=True)


notebooks = {path.stem[3:]: path for path in sorted(Path("tutorials").glob("*.ipynb"))}
if len(sys.argv) != 2 or sys.argv[1] not in notebooks:
    sys.exit(f"{__doc__}\nTutorials found: {', '.join(notebooks) or 'none'}")
notebook = notebooks[sys.argv[1]]
wants = json.loads(notebook.read_bytes())["metadata"]["jaxhpc"]
if "job" in wants:
    sys.exit("That tutorial launches a script of its own. Use jobs/submitit/train.py.")

executor = submitit.AutoExecutor("logs")
executor.update_parameters(
    name=sys.argv[1],
    gpus_per_node=wants["gpus"],
    cpus_per_task=wants["cpus"],
    mem_gb=int(wants["mem"].removesuffix("G")),
    timeout_min=int(wants["time"].removesuffix("m")),
    stderr_to_stdout=True,
)
job = executor.submit(run, notebook)
print(f"Submitted job {job.job_id} to {executor.cluster}; its log is {job.paths.stdout}", flush=True)
failure = job.exception()
print(job.stdout())
sys.exit(failure and str(failure))
