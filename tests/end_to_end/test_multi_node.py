"""Two ranks of real JAX, and real evictions."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import sample_work
from support import (
    ROOT,
    eventually,
    finished,
    jaxhpc,
    logs,
    run,
    slow_but,
    status,
    submit,
    wait_for,
    write,
    write_notebook,
    written,
)

import jaxhpc as package

pytestmark = pytest.mark.cluster
everywhere = pytest.mark.parametrize(
    "site", slow_but(["local", "htcondor", "slurm"], "htcondor", "slurm"), indirect=True
)

SUM = """\
import jaxhpc
node = jaxhpc.initialize()
import jax, numpy as np, os, signal, time
from jax.experimental.multihost_utils import process_allgather
def total():
    return int(process_allgather(np.int32(jax.process_index() + 1)).sum())
gpus = jax.config.values["jax_cuda_visible_devices"]
print(f"sum {total()} devices {jax.device_count()} gpus {gpus}\\n", end="", flush=True)
"""
# Each rank has a random key of its own, which must come back to it.
TRAIN = """\
import jaxhpc
jaxhpc.initialize()
import jax, os, pathlib, time
from jax.experimental.multihost_utils import process_allgather
key = jax.random.key(jax.process_index())
with jaxhpc.Checkpointer(every_steps=1000) as checkpoints:
    key, step = checkpoints.restore(key)
    print("start", step, flush=True)
    assert key == jax.random.fold_in(jax.random.key(jax.process_index()), step) or step == 0
    while not process_allgather(step > 0 and pathlib.Path("go").exists()).any():
        step += 1
        time.sleep(0.05)
        checkpoints.update(step, jax.random.fold_in(jax.random.key(jax.process_index()), step))
        pathlib.Path("stepped").touch()
"""


@everywhere
def test_two_jobs_on_one_host_each_meet_with_all_their_gpus(site):
    name = submit(
        write("s.py", SUM), "--nodes", "2", "--gpus", 2 if site == "local" else 1, "--sweep", "i=0,1"
    )
    finished(name)
    assert (
        jaxhpc("logs", name).stdout.count("sum 3 devices 4" if site == "local" else "sum 3 devices 2 gpus 0")
        == 4
    )


@pytest.mark.sampled
@pytest.mark.parametrize("site", ["slurm"], indirect=True)
@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("-N2 --gpus-per-node=2", ["0,1", "0,1"]),
        ("-N1 -n2 --gpus-per-node=2", ["0", "1"]),
        ("-N1 -n2 --gpus-per-task=1", ["0", "0"]),
    ],
)
def test_in_a_users_own_srun(site, options, gpus):
    printed = run("srun", *options.split(), sys.executable, write("s.py", SUM)).stdout
    # The ranks share one stream, so a line may start in the middle of one of gloo's.
    assert sorted(re.findall(r"sum 3 devices \d+ gpus ([\d,]+)", printed)) == gpus, printed


@pytest.mark.parametrize("site", ["htcondor", "slurm"], indirect=True)
def test_under_plain_submitit(site):
    code = "import submitit\ne = submitit.AutoExecutor('logs')\ne.update_parameters(nodes=2, gpus_per_node=2, mem_gb=2)\n"
    code += f"job = e.submit(exec, {SUM!r}, {{}})\njob.results()\nprint(job.stdout())"
    assert run(sys.executable, "-c", code).stdout.count("sum 3 devices 4 gpus 0,1") == 2


@everywhere
@pytest.mark.parametrize(
    ("rank", "failure", "reason"),
    [
        (1, "raise ValueError('a bad ' + 'value')", "ValueError: a bad value"),
        pytest.param(
            0, "raise ValueError('a bad ' + 'value')", "ValueError: a bad value", marks=pytest.mark.slow
        ),
        (1, "os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
    ],
)
def test_one_ranks_failure_ends_the_job_and_is_the_one_that_is_shown(site, driver, rank, failure, reason):
    code = (
        SUM
        + f"if jax.process_index() == {rank}:\n    open('failed', 'w').close()\n    {failure}\ntotal()\ntime.sleep(999)"
    )
    name = submit(write("s.py", code), "--nodes", "2")
    wait_for("failed")
    job = status(name)["tasks"][0]["job"]
    eventually(lambda: not driver.has(job), 60)  # plain JAX would stay for 300 s
    (task,) = finished(name, 1)
    assert task["reason"].startswith(f"Rank {rank} failed") and reason in task["reason"]
    assert reason in jaxhpc("logs", name).stdout


def losses(name):
    path = Path("runs", name, "tasks/0/losses.csv")
    return (
        [line.split(",") for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]
        if path.exists()
        else []
    )


def starts(name):
    return len({row[2] for row in losses(name)})


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("site", "interruptions"),
    [
        ("htcondor", "evict evict"),
        ("slurm", "evict time"),
        pytest.param("slurm", "evict evict", marks=pytest.mark.slow),
        pytest.param("slurm", "time time", marks=pytest.mark.slow),
    ],
    indirect=["site"],
)
@pytest.mark.tutorial
@pytest.mark.timeout(900)
def test_a_two_node_run_that_is_interrupted_twice_is_bit_identical(site, driver, interruptions):
    source = (ROOT / "tutorials/train_transformer.py").read_text()
    script = write("train.py", source.replace("sleep(pause)", "sleep(pause * os.path.exists('slow'))"))
    for module in ["gpt.py", "corpus.py"]:
        shutil.copy(ROOT / "tutorials" / module, ".")
    # The limit leaves a busy machine time to start JAX, and the pauses make the run outlast it.
    steps = 60 + 60 * interruptions.count("time")
    options = [script, "--nodes", "2", "--gpus", "1", "--set", f"steps={steps}", "--set", "interval=1"]
    options.append("--cache")  # a program from the cache must not hang a resumed rank
    write("slow", "")
    name = submit(*options, "--set", "pause=1.5", "--time", "2m" if "time" in interruptions else "10m")
    for start, how in enumerate(interruptions.split(), 1):
        eventually(lambda start=start: starts(name) == start, 240)
        if how == "evict":
            driver.evict(status(name)["tasks"][0]["job"])
        if start == 1:  # it runs while the other waits to start again
            baseline = submit(*options, "--site", "local")
    eventually(lambda: starts(name) == 3, 240)
    Path("slow").unlink()
    finished(name)
    finished(baseline)
    assert [row[:2] for row in losses(name)] == [row[:2] for row in losses(baseline)]
    assert len(losses(name)) == steps
    assert logs(name).count("told to leave") == interruptions.count("evict")


@pytest.mark.slow
@everywhere
def test_a_cancelled_job_stays_cancelled_and_retry_resumes(site, driver):
    name = submit(write("s.py", TRAIN), "--nodes", "2")
    wait_for("stepped")
    jaxhpc("evict", name)
    eventually(lambda: logs(name).count("\nstart ") == 4)
    job = status(name)["tasks"][0]["job"]
    jaxhpc("cancel", name)
    eventually(lambda: not driver.has(job), 60)
    assert finished(name, 1)[0]["state"] == "cancelled"
    write("go", "")
    jaxhpc("retry", name, "--wait")
    assert "resuming from step" in jaxhpc("logs", name).stdout


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("site", "path"), [("htcondor", "job.sub"), ("slurm", "job.sbatch")], indirect=["site"]
)
def test_a_stand_alone_job_file_resumes_a_notebook(site, driver, path):
    Path("logs").mkdir()
    write(path, jaxhpc("jobfile", write_notebook("n.ipynb", TRAIN)).stdout)
    job = (
        run(*(["condor_submit", "-terse"] if site == "htcondor" else ["sbatch", "--parsable"]), path)
        .stdout.split(".")[0]
        .strip()
    )
    wait_for("stepped")
    driver.evict(job)
    eventually(lambda: "resuming from step" in "".join(log.read_text() for log in Path("logs").glob("*.log")))
    write("go", "")
    eventually(lambda: not driver.has(job))
    (report,) = Path("runs").glob("*/n.ipynb")
    assert json.loads(report.read_text())["metadata"]["jaxhpc_run"]["error"] is None


@pytest.mark.parametrize("site", ["local"], indirect=True)
def test_a_checkpointer_comes_before_submitits_checkpoint(site):
    job = package.executor().submit(sample_work.RunsCode(), TRAIN + "print('finished')")
    wait_for("stepped")
    os.kill(int(written("supervisor").read_text()), signal.SIGUSR2)
    eventually(lambda: "resuming from step" in job.stdout())
    write("go", "")
    job.result()
    assert "finished" in job.stdout() and not written("checkpointed")


@pytest.mark.slow
@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_a_job_that_is_preempted_with_grace_time_leaves_at_once_and_completes_once(site, driver):
    write("lab.toml", 'scheduler = "slurm"\npartition = "graceful"\n[add]\nexport = "NONE"')
    add = f'setup = ["export JAXHPC_SIMULATE_GPUS=1 SLURM_CONF={os.environ["SLURM_CONF"]} PATH={os.environ["PATH"]}"]\n'
    write("lab.toml", add + Path("lab.toml").read_text())
    name = submit(write("s.py", TRAIN), "--nodes", "2", "--gpus", "1", "--site", "lab.toml")
    wait_for("stepped")
    job = status(name)["tasks"][0]["job"]
    driver.evict(job)
    eventually(lambda: "resuming from step" in logs(name), 100)
    write("go", "")
    finished(name)
    eventually(lambda: not driver.has(job))
    assert jaxhpc("logs", name).stdout.count("\nstart ") == 4


# Each rank has data of its own. Its worker ignores SIGTERM, as the docs advise for several ranks.
OWN_DATA = """\
import multiprocessing, pathlib, signal, time
from concurrent.futures import ProcessPoolExecutor

if __name__ == "__main__":
    import jaxhpc
    jaxhpc.initialize()
    import grain, jax, numpy as np
    from jax.experimental.multihost_utils import process_allgather
    rank = jax.process_index()
    pool = ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=signal.signal, initargs=(signal.SIGTERM, signal.SIG_IGN)
    )
    sharding = jax.NamedSharding(jax.make_mesh((2,), "x"), jax.P("x"))
    keys = jax.jit(lambda: jax.random.split(jax.random.key(0)), out_shardings=sharding)()
    data = iter(grain.MapDataset.range(10**6))
    state = {"data": data, "rng": np.random.default_rng(rank), "name": "", "large": 0, "keys": keys}
    with jaxhpc.Checkpointer(keep_best="min", config={"rate": 1}) as checkpoints:
        state, step = checkpoints.restore(state, donate=True)
        print("start", step, flush=True)
        assert not step or (state["name"], state["large"]) == (f"rank {rank}", 2**100 * rank)
        while not process_allgather(step > 0 and pathlib.Path("go").exists()).any():
            pool.submit(time.sleep, 0.05).result()
            assert [next(data) for _ in range(rank + 1)][0] == step * (rank + 1)
            assert state["rng"].random() == np.random.default_rng(rank).random(step + 1)[-1]
            step += 1
            state |= {"name": f"rank {rank}", "large": 2**100 * rank}
            checkpoints.update(step, state, metric=step if rank == 0 else -step)
            pathlib.Path(f"stepped-{step}").touch()
    assert jaxhpc.load(checkpoints.folder, like={"name": ""}) == {"name": f"rank {rank}"}
"""


@pytest.mark.slow
@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_each_rank_gets_its_own_position_back_and_its_workers_outlive_the_signal(site, driver):
    name = submit(write("s.py", OWN_DATA), "--nodes", "2")
    wait_for("stepped-3")
    driver.evict(status(name)["tasks"][0]["job"])
    saved = int(eventually(lambda: re.search(r"told to leave; step (\d+) is saved", logs(name)))[1])
    wait_for(f"stepped-{saved + 1}")
    write("go", "")
    finished(name)
    assert logs(name).count(f"\nstart {saved}\n") == 2
    best = package.load(name, step="best")
    assert best["name"] == ["rank 0", "rank 1"] and best["data"] == [{"next_index": 1}, {"next_index": 2}]
    with pytest.raises(ValueError, match="differs on each of 2 ranks"):
        package.load(name, like={"name": ""})
