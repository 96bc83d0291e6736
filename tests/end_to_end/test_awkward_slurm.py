"""A real Slurm with a production cluster's rules: a GPU partition, an account, a job limit and two models of GPU."""

import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from support import (
    eventually,
    finished,
    in_this_process,
    jaxhpc,
    logs,
    run,
    shorten,
    shown,
    status,
    submit,
    write,
)

import jaxhpc as package

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("awkward")]
GPU = ["--partition=gpu", "--account=physics"]


@pytest.fixture
def awkward(use_cluster):
    use_cluster("slurm-awkward")
    write("s.sh", 'echo "on $SLURMD_NODENAME of $SLURM_JOB_PARTITION for $SLURM_JOB_ACCOUNT: $*"')
    yield
    run("scancel", "--me")
    eventually(lambda: not run("squeue", "-h").stdout)


def test_the_readmes_commands_need_two_tries_with_no_profile():
    in_this_process("init", ".")
    shorten("meshes")
    refusal = run(*shown("README.md", "jaxhpc submit doctor").split(), status=1).stderr
    assert (
        "The default partition cpu has no node with 1 GPU. These partitions can run this job: gpu, urgent."
        in refusal
    )
    run(*shlex.split(re.search("jaxhpc retry .*", refusal)[0]), "--wait")

    options = re.search("Add (.*) to the command", refusal)[1].split()
    assert "sbatch --partition=NAME --account=NAME" in Path("jobs/slurm/meshes.sbatch").read_text()
    run("sbatch", "jobs/slurm/meshes.sbatch", status=1)
    run("sbatch", *options, "jobs/slurm/meshes.sbatch")
    write("jaxhpc.toml", "".join(re.findall(r"(?m)^  (\w+ = .*\n)", refusal)))
    run(*shown("README.md", "jaxhpc submit tutorials").split(), "--wait")
    eventually(
        lambda: any(">completed<" in page.read_text() for page in Path("runs").glob("meshes-*/index.html"))
    )


@pytest.mark.slow
def test_the_doctor_lists_partitions_and_writes_a_profile_that_works():
    printed = jaxhpc("doctor").stdout
    assert re.search(r"gpu +3 +4 x a100, 2 x v100l +4 h +4 +physics\n", printed)
    assert re.search(r"cpu \(default\) +1 +none +none +4 +general, physics\n", printed)
    assert "needs --partition=gpu --account=physics" in printed
    in_this_process("doctor", "--write-profile")
    text = Path("jaxhpc.toml").read_text()
    assert tomllib.loads(text) == {"scheduler": "slurm", "partition": "gpu", "account": "physics"}
    assert "already there" in jaxhpc("doctor", "--write-profile", status=2).stderr
    name = submit("s.sh", "--gpus=1", "--gpu-type=V100", "--gpu-memory=32G", "--qos=normal", "--wait")
    assert "on node3 of gpu for physics" in logs(name) and Path("jaxhpc.toml").read_text() == text


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--partition=gpu", "The partition gpu does not take your default account"),
        ("--partition=gpus --account=physics", "There is no partition gpus"),
        ("--partition=gpu --account=maths", "Add --partition=gpu --account=physics to"),
        ("--partition=gpu --account=physics --time=5h", "Add --partition=urgent --account=physics to"),
        ("--partition=gpu --account=physics --qos=fast", "Choose another --qos"),
        ("--partition=gpu --account=physics --mem=900G", "Ask for less with --mem"),
    ],
)
def test_a_refusal_says_what_to_change(options, words):
    assert words in jaxhpc("submit", "s.sh", "--gpus=1", *options.split(), status=1).stderr


def test_a_sweep_over_the_job_limit_runs_to_its_end():
    run("sbatch", "--hold", "--wrap=true")
    done = jaxhpc("submit", "s.sh", *GPU, "--gpus=1", "--time=3h", "--sweep=i=range(10)", "--", "{i}")
    assert "room for 3 more jobs" in done.stderr and "up to 4 tasks in turn" in done.stdout
    tasks = finished("last")
    assert len({task["job"] for task in tasks}) == 3
    assert re.findall(r"physics: (\d)", logs("last")) == list("0123456789")
    assert "--time=04:00:00" in Path("runs", status("last")["run"], "job.sbatch").read_text()
    for _ in range(3):
        eventually(lambda: run("sbatch", "--hold", "--wrap=true", status=None).returncode == 0)
    assert "as many jobs in the queue as the site allows" in jaxhpc("submit", "s.sh", status=1).stderr


@pytest.mark.slow
def test_a_pack_with_too_little_time_left_goes_back_to_the_queue():
    write("one.toml", 'scheduler = "slurm"\nmax_jobs = 1')
    name = submit("s.sh", "--site=one.toml", *GPU, "--nodes=2", "--time=4h", "--sweep=i=0,1", "--", "{i}")
    assert [task["state"] for task in finished(name)] == ["completed"] * 2
    assert any("goes back to the queue" in log.read_text() for log in Path("runs", name, "logs").iterdir())
    assert sorted(re.findall(r"physics: (\d)", logs(name))) == list("0011")


@pytest.mark.slow
def test_functions_over_the_job_limit_keep_their_own_ids_logs_and_results():
    def work(number):
        import submitit

        print("out", number)
        print("err", number, file=sys.stderr)
        return submitit.JobEnvironment().job_id, 1 / number

    jobs = package.executor(folder="logs/%j", partition="gpu", account="physics")
    with pytest.warns(UserWarning, match="room for 4 more jobs"):
        jobs = jobs.map_array(work, range(6))
    assert "ZeroDivisionError" in str(jobs[0].exception())
    assert [job.result() for job in jobs[1:]] == [(job.job_id, 1 / n) for n, job in enumerate(jobs) if n]
    assert len({job.job_id for job in jobs}) == 6 and (jobs[5].stdout(), jobs[5].stderr()) == (
        "out 5\n",
        "err 5\n",
    )


def test_several_nodes_get_one_model_and_equal_shares():
    write("total.toml", 'scheduler = "slurm"\ngpu_request = "gpus"\n[add]\nmem-per-gpu = true')
    write("s.sh", 'echo "has $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_MEM_PER_GPU"')
    name = submit("s.sh", "--site=total.toml", *GPU, "--nodes=2", "--gpus=1", "--mem=3G", "--wait")
    assert re.findall("has (.*)", logs(name)) == ["node1 0 3072", "node2 0 3072"]
    text = Path("runs", name, "job.sbatch").read_text()
    assert "--gpus=a100:2\n" in text and "--gpus-per-node=a100:1\n" in text


def test_a_job_on_a_named_cluster_is_found_and_cancelled():
    """Slurm is real. The wrappers make it hide the job unless the cluster is named, as another cluster would."""
    for tool in ("squeue", "scancel", "sacct"):
        real = run("which", tool).stdout.strip()
        write(f"bin/{tool}", f'#!/bin/sh\ncase "$*" in *--clusters=practice*) exec {real} "$@";; esac').chmod(
            0o755
        )
    write("far.toml", 'scheduler = "slurm"\n[add]\nclusters = "all"\nbegin = "now+1hour"')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
        name = submit("s.sh", "--site=far.toml")
        assert status(name)["state"] == "pending" and "Nothing to retry" in jaxhpc("retry", name).stderr
        jaxhpc("cancel", name)
    assert not run("squeue", "-h").stdout


def test_a_shell_among_four_tasks_is_alone_and_a_program_is_not():
    write(
        "s.py",
        "from jaxhpc.schedulers.current import job_context\nprint('ranks', job_context().ranks, flush=True)",
    )

    def on_a_terminal(command, typed=""):
        return run(
            "script", "-qec", f"srun -n 4 --pty {command}", os.devnull, input=typed, status=None
        ).stdout

    assert "ranks 1" in on_a_terminal("bash", f"{sys.executable} s.py; exit\n")
    assert "ranks 4" in on_a_terminal(f"{sys.executable} s.py")
