import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from stand_in_node import put_on_path, stand_in_node
from support import TUTORIALS, finished, jaxhpc, python, run, shorten, submit, write, write_notebook

from jaxhpc.hardware.host import usable_cores

pytestmark = pytest.mark.lengthy

SHOW = "import jax, os; print('loaded', jax.libcuda()[1][1], os.environ['LD_LIBRARY_PATH'])"
COUNT_HITS = """\
import jax, json, os, sys
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
jax.jit(lambda rate: rate * 2)(float(sys.argv[2]))
with open(os.environ["JAXHPC_OUTPUT"] + "/result.json", "w") as file:
    json.dump(sum(name.endswith("/cache_hits") for name in events), file)
"""
NODES = [
    ({"driver": "535.104.05"}, 595),
    ({"driver": "580.95.05"}, 580),
    ({"driver": "535.104.05", "cuda": 12}, 535),
    ({"driver": "535.104.05", "cuda": 12, "gpu": "Quadro RTX 6000", "capability": 75}, 535),
]


@pytest.mark.sampled
@pytest.mark.parametrize("door", ["run", "initialize"])
@pytest.mark.parametrize("already_on_path", [False, True])
@pytest.mark.parametrize(("node", "loads"), NODES)
def test_cuda_compat_is_used_only_where_it_is_needed(node, loads, already_on_path, door):
    compat = stand_in_node(**node, compat="595.45.04")
    put_on_path("/my/libs")
    expected = (f"{compat}:" if loads == 595 else "") + os.environ["LD_LIBRARY_PATH"]
    if already_on_path:
        put_on_path(compat)
    if door == "run":
        done = jaxhpc("run", write("s.py", SHOW), "--gpus", "2")
    else:
        done = python(f"import jaxhpc; assert jaxhpc.initialize(gpus=2).on_gpu; {SHOW}")
    assert done.stdout.endswith(f"loaded {loads} {expected}\n")


def test_the_registered_kernel_passes_through_start_up():
    stand_in_node(driver="535.104.05", compat="595.45.04")
    os.environ["JUPYTER_DATA_DIR"] = str(Path("jupyter").absolute())
    run(sys.executable, "-m", "jaxhpc.node.kernel", "--register", "mine")
    write_notebook("a.ipynb", SHOW, kernelspec={"name": "mine", "display_name": "mine"})
    assert (
        "loaded 595"
        in run("jupyter", "nbconvert", "--execute", "--to", "markdown", "--stdout", "a.ipynb").stdout
    )


def test_by_hand_an_unusable_gpu_is_an_error_with_the_doctors_diagnosis():
    stand_in_node(driver="535.104.05")
    error = python("import jaxhpc; jaxhpc.initialize(gpus=2)", status=1).stderr
    assert (
        f"Asked for 2 GPUs, but JAX sees none on {os.uname().nodename}: Driver 535 is too old for jax[cuda13]"
        in error
    )
    assert "cuda-compat=13.2" in error


ONE_GPU = {"STAND_IN_COUNT": "1", "CUDA_VISIBLE_DEVICES": "0"}


@pytest.mark.parametrize(
    ("lesson", "gets"),
    [*((name, "2 True cpu") for name in ("meshes", "nonzero", "nufft")), ("heat", "1 False cuda,cpu")],
)
def test_a_lesson_for_two_gpus_starts_in_a_job_with_one(lesson, gets):
    stand_in_node()
    cells = json.loads(TUTORIALS[lesson].read_text())["cells"]
    first = next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    show = "import os; print(node.gpus, node.simulated, os.environ['JAX_PLATFORMS'])"
    script, in_a_job = write("s.py", f"{first}\n{first}\n{show}"), ONE_GPU | {"SLURM_JOB_ID": "1"}
    assert run(sys.executable, script, env=in_a_job).stdout.splitlines()[-1] == gets
    assert jaxhpc("run", script, "--gpus=1", env=in_a_job).stdout.splitlines()[-1] == gets


def test_on_a_machine_with_one_gpu_only_a_lesson_takes_fewer_than_it_asks_for():
    stand_in_node()
    shutil.copytree(TUTORIALS["meshes"].parent, "tutorials")
    shorten("meshes")
    assert "2 simulated GPUs" in jaxhpc("run", "meshes", env=ONE_GPU).stdout
    own = write_notebook("own.ipynb", "", jaxhpc={"gpus": 2})
    assert "Asked for 2 GPUs" in jaxhpc("run", own, env=ONE_GPU, status=1).stderr


def test_a_job_that_was_given_gpus_must_be_able_to_use_them_even_without_the_option():
    in_a_job = {"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
    stand_in_node(driver="535.104.05")
    assert "Asked for 2 GPUs" in jaxhpc("run", write("s.py", ""), env=in_a_job, status=1).stderr


@pytest.mark.slow
@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_xlas_threads_match_the_cores_granted():
    count = "sum('Eigen' in open(path).read() for path in glob.glob('/proc/self/task/*/comm'))"
    write("s.py", f"import glob, jax; jax.numpy.ones(9).sum().item(); print('threads', {count})")
    for granted in (1, usable_cores()):
        in_a_job = {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": str(granted)}
        assert jaxhpc("run", "s.py", env=in_a_job).stdout.endswith(f"threads {granted}\n")


@pytest.mark.slow
def test_a_sweep_hits_the_cache_and_survives_a_damaged_entry():
    write("s.py", COUNT_HITS)

    def hits():
        name = submit("s.py", "--site", "local", "--sweep", "rate=1,2,3", "--max-running", "1", "--cache")
        tasks = finished(name)
        assert "Warning" not in jaxhpc("logs", name).stdout
        return [task["result"] for task in tasks]

    assert hits() == [0, 1, 1]
    (entry,) = Path("runs/.cache").glob("*-cache")
    os.truncate(entry, 100)
    assert hits() == [0, 1, 1]
