"""The launchers in jobs/submitit, and the lesson on submitit, on real schedulers."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import TUTORIALS, eventually, in_this_process, jaxhpc, process_exists, run, shorten, write

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def project(clean_start):
    in_this_process("init", "my project")
    os.chdir("my project")


def launch(launcher, *arguments, **options):
    done = run(sys.executable, f"jobs/submitit/{launcher}.py", *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def job_file(name):
    (path,) = Path("runs").glob(f"{name}-*/job.sbatch")
    return path.read_text()


@pytest.mark.parametrize("site", [pytest.param("local", marks=pytest.mark.slow), "htcondor", "slurm-awkward"])
def test_a_lesson_runs_with_its_own_request_and_the_sites_profile(use_cluster, site):
    scheduler = use_cluster(site)
    if site == "local":  # a laptop needs no setting
        del os.environ["JAXHPC_SIMULATE_GPUS"]
    if scheduler == "slurm":
        write("jaxhpc.toml", 'scheduler = "slurm"\npartition = "gpu"\naccount = "physics"')
    shorten("meshes")
    done = launch("tutorial", "meshes")
    assert f" to {scheduler};" in done.stdout
    assert "2 simulated GPUs" in Path(re.search("Report: (.*)", done.stdout)[1]).read_text()
    if scheduler == "slurm":
        assert "--mem=16G" in job_file("meshes") and "wckey" not in job_file("meshes")


@pytest.mark.slow
def test_a_refusal_names_the_options_that_work(use_cluster):
    use_cluster("slurm-awkward")
    refusal = launch("sweep", status=1).stderr
    options = re.search("Add (.*) to the command", refusal)[1].split()
    assert "#SBATCH" not in refusal
    assert launch("sweep", *options).stdout.endswith("best: 0.3\n")


def test_a_lesson_that_is_about_a_script_runs_that_script():
    notebook = json.loads((path := Path("tutorials", TUTORIALS["training"].name)).read_text())
    notebook["metadata"]["jaxhpc"]["job"] = {"script": "mine.py", "gpus": 0, "mem": "1G"}
    path.write_text(json.dumps(notebook))
    write("tutorials/mine.py", "import corpus, sys\nprint(__name__, sys.argv[1:])\nsys.exit(0)")
    assert "__main__ ['--steps=3']" in launch("tutorial", "training", "--set", "steps=3").stdout


def test_a_mistake_ends_with_a_message():
    assert "meshes" in launch("tutorial", "mesh", status=2).stderr
    assert "lots" in launch("tutorial", "jit", "--mem", "lots", status=1).stderr
    failed = launch("tutorial", "jit", "--set", "lrage=True", status=1)
    assert "Did you mean 'large'?" in failed.stdout and "jaxhpc status jit-" in failed.stderr


@pytest.mark.slow
@pytest.mark.tutorial
@pytest.mark.parametrize(
    ("site", "nodes"),
    [
        ("htcondor", 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("local", 1), ("slurm", 2)]),
    ],
)
def test_the_model_trains(use_cluster, site, nodes):
    use_cluster(site)
    folder = re.search("are in (.*)", launch("train", nodes).stdout)[1]
    assert json.loads(Path(folder, "result.json").read_text())["loss"] < 3.5  # it starts at log(256) = 5.5


@pytest.mark.slow
@pytest.mark.parametrize("site", ["local", "htcondor"])
def test_the_sweep_finds_the_best_rate(use_cluster, site):
    use_cluster(site)
    assert launch("sweep").stdout.endswith("best: 0.3\n")


@pytest.mark.slow
@pytest.mark.tutorial
@pytest.mark.timeout(900)
@pytest.mark.parametrize("site", ["htcondor", "slurm-awkward"])
def test_the_lesson_on_submitit_uses_the_cluster_and_submits_nothing_twice(use_cluster, site):
    scheduler = use_cluster(site)
    where = ["--set=partition=gpu", "--set=account=physics"] if scheduler == "slurm" else []
    for out in ["first", "second"]:  # the second has a new kernel
        jaxhpc("run", "submitit", *where, "--out", out, timeout=800)
        printed = Path(out, TUTORIALS["submitit"].name).read_text()
        assert f"Jobs go to: {scheduler}" in printed and "started 2 times, at steps [0, 200]" in printed
        assert len(list(Path("scratch/submitit").glob("*/*result.pkl"))) == 6
        assert len(list(Path("runs").glob("rates-*"))) == 1


A_CELL = """
import os, time, submitit
from submit_once import once, wait

def work():
    while not os.path.exists("go"):
        time.sleep(0.05)
    return 7

job = once(submitit.AutoExecutor("jobs", cluster="local").submit, work)
print("job", job.job_id, flush=True)
wait(job)
print("gave", job.result())
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_with_no_scheduler_a_job_is_submitted_again_only_if_it_died_with_its_kernel(ending):
    command = [sys.executable, write("tutorials/cell.py", A_CELL)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as kernel:
        first = kernel.stdout.readline()
        os.killpg(kernel.pid, ending)  # as Jupyter does
    if ending == signal.SIGKILL:
        eventually(lambda: not process_exists(first.split()[1]))
    write("go", "")
    second = run(*command).stdout
    assert second.endswith("gave 7\n") and (first in second) == (ending == signal.SIGINT)
