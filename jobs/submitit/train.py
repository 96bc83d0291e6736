"""Trains the tutorials' transformer through submitit, with two GPUs a node. It resumes if it is evicted.

From the folder that holds tutorials/:  python jobs/submitit/train.py NODES
With no GPU, put JAXHPC_SIMULATE_GPUS=1 in front.
"""

import runpy
import sys

import jaxhpc


def train() -> str:
    """Runs on every node."""
    output = runpy.run_path("tutorials/train_transformer.py")["train"]()
    return str(output)


if len(sys.argv) != 2 or not sys.argv[1].isdigit():
    sys.exit(__doc__)
executor = jaxhpc.executor(nodes=int(sys.argv[1]), gpus=2, cpus=2, mem="8G", time="15m", name="transformer")
job = executor.submit(train)
print(f"Submitted job {job.job_id} to {executor.cluster}", flush=True)
print("The losses are in", job.results()[0])
