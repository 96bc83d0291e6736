"""What `Checkpointer.update` costs between saves. Run as a script, this file is the two-process job."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


def measure() -> Iterator[tuple[str, float, float]]:
    from benchmarks import run

    with tempfile.TemporaryDirectory() as folder:
        submit = ["submit", __file__, "--site", "local", "--nodes", "2", "--wait", "--json"]
        result = json.loads(run("env", f"JAXHPC_RUNS={folder}", sys.executable, "-m", "jaxhpc", *submit))[
            "tasks"
        ][0]["result"]
    yield "a 50 ms step with update / without, on 2 processes", result["with"], result["without"]


def _job() -> None:
    import jaxhpc

    jaxhpc.initialize()
    import jax

    state, step, seconds = jax.numpy.zeros(1000), 0, {"with": 0.0, "without": 0.0}
    with jaxhpc.Checkpointer(every_steps=10**6) as checkpoints:
        for kind in ["warm-up", *seconds, *seconds, *seconds]:
            start = time.perf_counter()
            for _ in range(50):
                time.sleep(0.05)  # a step of fixed length, so that only the difference varies
                if kind != "without":
                    checkpoints.update(step := step + 1, state)
            if kind in seconds:
                seconds[kind] += (time.perf_counter() - start) / 150
    if jax.process_index() == 0:
        Path(os.environ["JAXHPC_OUTPUT"], "result.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    _job()
