"""The committed job files, on real schedulers."""

import json
import os
import re
import sys
from itertools import cycle, product
from pathlib import Path

import pytest
from drivers import DRIVERS
from support import (
    AWKWARD,
    CORE,
    TUTORIALS,
    eventually,
    finished,
    in_this_process,
    jaxhpc,
    logs,
    record_of,
    run,
    shorten,
    slow_but,
    status,
    write,
)

pytestmark = pytest.mark.cluster
SITES = ["htcondor", "orangegrid", "slurm"]
WHOLE_IN_CI = {("orangegrid", "install")}
SHORT_IN_CI = [*CORE, "jobs", "pipeline", "heat"]
LAUNCHING = {"multi_node": 2, "checkpoints": 1}  # their job files run a script, on this many nodes


@pytest.fixture(autouse=True)
def project(clean_start):
    in_this_process("init", "my project")
    os.chdir("my project")


def submit_and_wait(path):
    """Returns the job's log, and whether the scheduler saw it succeed."""
    if str(path).endswith(".sbatch"):
        job = run("sbatch", "--parsable", path).stdout.strip()
        eventually(lambda: not run("squeue", "-h", "-j", job).stdout, 280)
        succeeded = "JobState=COMPLETED" in run("scontrol", "show", "job", job).stdout
    else:
        run("condor_submit", path)
        (events,) = Path("logs").glob("*.events")
        run("condor_wait", "-wait", "280", events)
        succeeded = set(re.findall(r"\((return value \d+|signal \d+)\)", events.read_text())) == {
            "return value 0"
        }
    return "".join(log.read_text() for log in sorted(Path("logs").glob("*.log"))), succeeded


def job_file(site, name):
    (path,) = Path("jobs", site).glob(f"{name}.*")
    return path


def job_file_cases():
    """CI takes some lessons, each on one site. One command writes all of the files, and test_tutorials.py checks that.

    Most have a shortened notebook, since test_tutorials.py has run it whole.
    """
    names = [name for name in TUTORIALS if name not in [*LAUNCHING, "language_model"]]
    turns = set(zip(cycle(["slurm", "orangegrid", "htcondor"]), SHORT_IN_CI))
    for site, name in product(SITES, names):
        if site == "slurm" and name in ["parallelism", "pipeline"]:
            continue  # they ask for four GPUs, and a node of the practice Slurm has two
        is_whole = (site, name) in WHOLE_IN_CI
        if (site, name) in turns:
            yield pytest.param(site, name, False, id=f"{site}-{name}-short")
        yield pytest.param(site, name, True, marks=[] if is_whole else pytest.mark.slow, id=f"{site}-{name}")


@pytest.mark.tutorial
@pytest.mark.parametrize(("site", "name", "whole"), list(job_file_cases()))
def test_a_committed_job_file_gets_its_gpus_and_leaves_its_report(use_cluster, site, name, whole):
    use_cluster(site)
    if not whole:
        shorten(name)
    log, succeeded = submit_and_wait(job_file(site, name))
    assert succeeded, log
    (report,) = Path("runs").glob(f"{name}-*/{TUTORIALS[name].name}")
    record, wanted = record_of(report), json.loads(report.read_text())["metadata"]["jaxhpc"]["gpus"]
    assert (
        record["error"] is None
        and record["simulated"] == bool(wanted)
        and report.with_suffix(".html").exists()
    )
    # HTCondor may reuse a slot that has more.
    assert len(record["assigned"]) >= wanted


@pytest.mark.slow
@pytest.mark.tutorial
@pytest.mark.parametrize(
    "case", slow_but([f"{site}/{name}" for site, name in product(SITES, LAUNCHING)], "slurm/multi_node")
)
def test_a_committed_job_file_trains_the_transformer(use_cluster, case):
    site, name = case.split("/")
    use_cluster("orangegrid-parallel" if site == "orangegrid" and LAUNCHING[name] > 1 else site)
    log, succeeded = submit_and_wait(job_file(site, name))
    assert succeeded, log
    assert log.count(f"the mesh is {{'data': {2 * LAUNCHING[name]}}}") == LAUNCHING[name]
    (result,) = Path("runs").glob(f"{name}-*/tasks/0/result.json")
    assert json.loads(result.read_text())["loss"] < 3.5


@pytest.mark.slow
@pytest.mark.tutorial
@pytest.mark.parametrize("site", SITES)
def test_a_committed_job_file_fine_tunes_the_courses_own_model_with_no_network(use_cluster, site):
    printed = run(sys.executable, "tutorials/pretrained.py", env={"HF_HUB_OFFLINE": "1"}).stdout
    assert "could not be downloaded" in printed and "a small model is trained now" in printed
    use_cluster("orangegrid-parallel" if site == "orangegrid" else site)
    log, succeeded = submit_and_wait(job_file(site, "language_model"))
    assert succeeded, log
    (result,) = (
        json.loads(path.read_text()) for path in Path("runs").glob("language_model-*/tasks/0/result.json")
    )
    assert result["after"] < result["before"]


@pytest.mark.sampled
@pytest.mark.parametrize("site", SITES)
def test_without_simulation_the_job_fails_and_says_why(use_cluster, site):
    use_cluster(site)
    del os.environ["JAXHPC_SIMULATE_GPUS"]
    log, succeeded = submit_and_wait(job_file(site, "meshes"))
    assert not succeeded and "Asked for 2 GPUs, but JAX sees none" in log
    assert "Asked for 2 GPUs" in finished("meshes", 1)[0]["reason"]


def test_htcondor_refuses_at_once_when_no_environment_is_active(use_cluster):
    use_cluster("htcondor")
    done = run("condor_submit", "jobs/htcondor/jit.sub", env={"VIRTUAL_ENV": None}, status=1)
    assert "Activate the environment" in done.stderr
    conda = {"VIRTUAL_ENV": None, "CONDA_PREFIX": "/my envs/jax"}
    dry_run = run("condor_submit", "-dry-run", "-", "jobs/htcondor/jit.sub", env=conda)
    assert 'Cmd="/my envs/jax/bin/python"' in dry_run.stdout
    in_venv = run("condor_submit", "-dry-run", "-", "jobs/htcondor/jit.sub", env={"VIRTUAL_ENV": "/my/venv"})
    assert "typo" not in in_venv.stdout + in_venv.stderr


@pytest.mark.sampled
@pytest.mark.parametrize("more", [[], ["a\nb", "$$", "$(DOLLAR)"]])
@pytest.mark.parametrize(("site", "path"), [("htcondor", "job.sub"), ("slurm", "job.sbatch")])
def test_a_job_file_keeps_text_as_text(use_cluster, site, path, more):
    use_cluster(site)
    write("s.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
    write(path, jaxhpc("jobfile", "s.py", "--name", 'a "b" #$(c) 5%', "--", *AWKWARD, *more).stdout)
    log, succeeded = submit_and_wait(path)
    assert succeeded and json.loads(log.splitlines()[-1]) == [*AWKWARD, *more]


@pytest.mark.parametrize(
    ("site", "path"), [("local", "job.sh"), ("htcondor", "job.sub"), ("slurm", "job.sbatch")]
)
def test_a_job_file_can_hold_a_sweep(use_cluster, site, path):
    use_cluster(site)
    write(
        "s.py", "import os, sys; print(*sys.argv[1:], file=open(os.environ['JAXHPC_OUTPUT'] + '/args', 'w'))"
    )
    write("my rows.csv", "a\n1\n2\n")
    sweep = ["--sweep-file", "my rows.csv", "--sweep", "b=x y,z", "--max-running", "2"]
    write(path, jaxhpc("jobfile", "s.py", "--site", site, *sweep).stdout)
    run({"local": "bash", "htcondor": "condor_submit", "slurm": "sbatch"}[site], path)
    expected = [f"--a {a} --b {b}\n" for a in "12" for b in ["x y", "z"]]
    eventually(lambda: [args.read_text() for args in sorted(Path("runs").glob("*/tasks/*/args"))] == expected)
    assert len(list(Path("logs").glob("*.log"))) == 4
    assert [task["parameters"]["a"] for task in finished("s")] == list("1122")


BY_HAND = """\
import jaxhpc, os, pathlib, time
print("starts", flush=True)
jaxhpc.log(1, loss=0.5)
with open("starts", "a") as file: file.write("x")
while not os.path.exists("go"): time.sleep(0.1)
"""


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("site", "path", "options"),
    [
        ("htcondor", "job.sub", []),
        ("slurm", "job.sbatch", ["--nodes=2"]),
        ("slurm", "job.sbatch", ["--sweep=i=0,1"]),
    ],
)
def test_a_job_that_is_submitted_by_hand_is_a_run_like_any_other(use_cluster, site, path, options):
    use_cluster(site)
    write(path, jaxhpc("jobfile", write("s.py", BY_HAND), "--mem=512M", "--time=10m", *options).stdout)
    run("sbatch" if site == "slurm" else "condor_submit", path)
    eventually(lambda: list(Path("runs").glob("s-*/run.json")))
    eventually(lambda: all(task["progress"] and task["state"] == "running" for task in status("s")["tasks"]))
    job, processes = status("s")["tasks"][0]["job"], 2 if options else 1
    eventually(lambda: logs("s").count("starts\n") == processes)
    assert "Cancelled" in jaxhpc("cancel", "s").stdout
    eventually(lambda: not DRIVERS[site].has(job))
    assert {task["state"] for task in finished("s", 1)} == {"cancelled"}
    write("go", "")
    assert "512M of memory" in (said := jaxhpc("retry", "s").stdout) and "at most 10 min" in said
    assert (
        "completed" in jaxhpc("watch", "s").stdout
        and "<h3>loss" in Path(jaxhpc("report", "s").stdout.partition(": ")[2].strip()).read_text()
    )
    starts = [Path(task["folder"], "starts").read_text() for task in finished("s")]
    assert "".join(starts) == "xx" * processes


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_each_element_of_a_users_own_array_is_a_run_of_its_own(site, driver):
    write("s.py", BY_HAND)
    line = "--wrap=exec jaxhpc run s.py --batch --set seed=$SLURM_ARRAY_TASK_ID"
    job = run("sbatch", "--parsable", "--array=3,4", "--mem=500M", line).stdout.strip()
    eventually(lambda: len(list(Path("runs").glob("s-*/attempts/0.1"))) == 2)
    jaxhpc("cancel", f"s-{job}_3")
    write("go", "")
    assert (
        finished(f"s-{job}_4")[0]["parameters"] == {"seed": "4"}
        and status(f"s-{job}_3")["state"] == "cancelled"
    )


@pytest.mark.parametrize("site", ["htcondor", "slurm"])
def test_a_practice_cluster_listens_on_loopback_only(use_cluster, site):
    use_cluster(site)
    sockets = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path("/proc/net", name).read_text().splitlines()[1:]
    ]
    setting = os.environ["CONDOR_CONFIG" if site == "htcondor" else "SLURM_CONF"].encode()
    inodes = set()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if setting in (process / "environ").read_bytes():
                inodes |= {str(link.readlink()) for link in (process / "fd").iterdir()}
        except OSError:
            continue
    listening = {
        fields[1].split(":")[0]
        for fields in sockets
        if fields[3] == "0A" and f"socket:[{fields[9]}]" in inodes
    }
    assert listening and all(len(address) == 8 and address.endswith("7F") for address in listening)
