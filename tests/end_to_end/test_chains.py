"""Runs that start after other runs, and tasks that share a job."""

import os
import shutil
from pathlib import Path

import pytest
from support import eventually, finished, in_this_process, jaxhpc, python, run, status, submit, write

pytestmark = pytest.mark.cluster
on_each_scheduler = pytest.mark.parametrize("site", ["local", "htcondor", "slurm"], indirect=True)

# It notes its start, waits while there is a file `wait-NAME`, and fails while there is a file `fail-NAME`.
STEP = """\
echo "$1" >>started
echo "the log of $1, after $JAXHPC_AFTER"
echo "{\\"name\\": \\"$1\\"}" >"$JAXHPC_OUTPUT/result.json"
while [ -e "wait-$1" ]; do sleep 0.1; done
[ ! -e "fail-$1" ]
"""


@pytest.fixture(autouse=True)
def step(home):
    write("step.sh", STEP)
    write("started", "")


def started():
    return Path("started").read_text().split()


def submit_step(name, *options):
    return submit("step.sh", "--name", name, "--mem", "200M", *options, "--", name)


@on_each_scheduler
def test_a_chain_waits_says_why_it_did_not_start_and_comes_back_with_one_retry(site, driver):
    write("wait-a", "")
    write("fail-a", "")
    a = submit_step("a")
    b = submit_step("b", "--after", a, "--gpus", "1")
    c = submit_step("c", "--after", "last")
    eventually(started)
    assert status(b)["tasks"][0]["reason"] == f"It waits for {a} to complete."
    Path("wait-a").unlink()
    assert f"did not start, because a task of {b} failed" in finished(c, 1)[0]["reason"]
    assert f"jaxhpc status {a}" in finished(b, 1)[0]["reason"]
    if site != "local":
        eventually(lambda: not driver.jobs_from(Path.cwd()))
    Path("fail-a").unlink()
    assert jaxhpc("retry", b).stdout.count("Submitted") == 3
    finished(c)
    assert started() == ["a", "a", "b", "c"] and f"after {Path('runs', a).absolute()}\n" in in_this_process(
        "logs", b
    )


@on_each_scheduler
def test_a_task_that_is_retried_while_its_sweep_runs_takes_the_later_run_along(site):
    for name in ("wait-0", "fail-0", "wait-1"):
        write(name, "")
    first = submit("step.sh", "--sweep", "i=0,1", "--mem", "200M", "--", "{i}")
    later = submit_step("later", "--after", first)
    Path("wait-0").unlink()
    finished(later, 1)
    Path("fail-0").unlink()
    assert later in jaxhpc("retry", first).stdout
    eventually(lambda: status(first)["tasks"][0]["state"] == "completed")
    assert status(later)["state"] == "pending" and "later" not in started()
    Path("wait-1").unlink()
    finished(later)
    assert started().count("later") == 1


def test_a_run_after_one_that_has_ended_or_is_cancelled():
    os.environ["JAXHPC_SITE"] = "local"
    write("fail-a", "")
    finished(a := submit_step("a"), 1)
    kept, dropped = submit_step("kept", "--after", a), submit_step("dropped", "--after", a)
    assert "did not start" in finished(kept, 1)[0]["reason"]
    assert "Cancelled 1 task" in jaxhpc("cancel", dropped).stdout
    Path("fail-a").unlink()
    jaxhpc("retry", a)
    finished(kept)
    finished(submit_step("late", "--after", a, "--after", kept))
    assert started() == ["a", "a", "kept", "late"] and status(dropped)["state"] == "cancelled"
    assert "There is no run" in jaxhpc("submit", "step.sh", "--after", "nothing", status=2).stderr


def test_a_retry_that_is_refused_retries_no_earlier_run():
    os.environ["JAXHPC_SITE"] = "local"
    write("fail-a", "")
    finished(a := submit_step("a"), 1)
    later = submit("step.sh", "--after", a, "--sweep", "i=0,1", "--", "{i}")
    assert "is swept" in jaxhpc("retry", later, "--set=i=2", status=2).stderr
    assert status(a)["tasks"][0]["attempts"] == 1


def test_the_node_does_not_start_a_task_whose_earlier_run_is_gone():
    os.environ["JAXHPC_SITE"] = "local"
    write("wait-a", "")
    a = submit_step("a")
    write("slow.toml", 'scheduler = "local"\nsetup = "touch released; until [ -e go ]; do sleep 0.1; done"')
    b = submit_step("b", "--after", a, "--site", "slow.toml")
    Path("wait-a").unlink()
    eventually(Path("released").exists)
    shutil.rmtree(Path("runs", a))
    write("go", "")
    eventually(lambda: status(b)["tasks"][0]["starts"])
    assert "did not start" in finished(b, 1)[0]["reason"] and started() == ["a"]


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_a_held_run_holds_the_next_and_two_schedulers_cannot_be_chained(site, driver):
    write("held.toml", 'scheduler = "slurm"\n[add]\nhold = true')
    a = submit_step("a", "--site", "held.toml")
    assert "cannot wait" in jaxhpc("submit", "step.sh", "--site", "local", "--after", a, status=2).stderr
    b = submit_step("b", "--after", a)
    assert finished(b, 1)[0]["state"] == "held"
    jaxhpc("cancel", a, b)
    eventually(lambda: not driver.jobs_from(Path.cwd()))


@pytest.mark.slow
@pytest.mark.parametrize("site", ["htcondor"], indirect=True)
def test_a_capped_sweep_whose_dagman_is_removed_is_held_and_a_retry_brings_it_back(site):
    write("wait-a", "")
    a = submit_step("a")
    b = submit("step.sh", "--after", a, "--sweep", "i=0,1,2", "--max-running", "2", "--", "{i}")
    run("condor_rm", "-constraint", f'JaxhpcReleases =!= undefined && regexp("{b}", Iwd)')
    eventually(lambda: "DAGMan" in status(b)["tasks"][0]["reason"])
    assert [task["state"] for task in finished(b, 1)] == ["held"] * 3
    jaxhpc("retry", b)
    Path("wait-a").unlink()
    finished(b)
    assert sorted(started()) == list("012a")


@on_each_scheduler
def test_packed_tasks_keep_their_own_state_and_an_eviction_repeats_none_that_had_ended(site):
    for name in ("fail-1", "wait-2", "wait-4"):
        write(name, "")
    name = submit("step.sh", "--sweep", "i=range(7)", "--pack", "6", "--time", "5m", "--", "{i}")
    eventually(lambda: "2" in started() and status(name)["tasks"][6]["state"] == "completed")
    eventually(lambda: status(name)["tasks"][2]["state"] == "running")
    tasks = status(name)["tasks"]
    assert [task["state"] for task in tasks[:4]] == ["completed", "failed", "running", "pending"]
    assert len({task["job"] for task in tasks}) == 2 and "waits for its turn" in tasks[3]["reason"]
    jaxhpc("cancel", name, "--task", "3")
    jaxhpc("evict", name)
    eventually(lambda: started().count("2") == 2)
    Path("wait-2").unlink()
    eventually(lambda: "4" in started())
    jaxhpc("cancel", name, "--task", "4")
    states = [task["state"] for task in finished(name, 1)]
    assert states == ["completed", "failed", "completed", "cancelled", "cancelled", "completed", "completed"]
    assert sorted(started()) == list("0122456")
    assert in_this_process("logs", name, "--task", "5").count("the log of") == 1

    Path("fail-1").unlink()
    Path("wait-4").unlink()
    assert "3 tasks in turn" in jaxhpc("retry", name).stdout
    assert [task["result"]["name"] for task in finished(name)] == list("0123456")


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_each_packed_task_has_its_own_time_limit(site):
    write("wait-0", "")
    slow, quick = finished(
        submit("step.sh", "--sweep", "i=0,1", "--pack", "2", "--time", "3s", "--", "{i}"), 1
    )
    assert "time limit of 3 s" in slow["reason"] and quick["state"] == "completed"


def test_a_pack_checks_the_gpus_once():
    write("slow.toml", 'scheduler = "local"\nsetup = "exit"')
    folder = Path(
        "runs", submit("step.sh", "--site", "slow.toml", "--sweep", "i=0,1,2", "--pack", "3", "--", "{i}")
    )
    code = "import sys\nfrom jaxhpc.node import task; from jaxhpc.runtime import startup\nprepare = startup.prepare\n"
    code += "startup.prepare = lambda gpus: print(file=open('checks', 'a'), flush=True) or prepare(gpus)\n"
    python(
        f"{code}sys.exit(task.main({str(folder.absolute())!r}, '1'))",
        env={"JAXHPC_LOCAL_PLACE": '{"job": "1"}'},
    )
    assert started() == list("012") and Path("checks").read_text() == "\n"
