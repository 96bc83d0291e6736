"""Real Apptainer, on real schedulers. Python and JAX are inside the image, and the schedulers' commands are not."""

import os
from pathlib import Path

import pytest
from support import AWKWARD, crowd, eventually, finished, jaxhpc, logs, run, status, submit, write, written

from jaxhpc.workdir.preload import find_library

pytestmark = pytest.mark.cluster
on_both = pytest.mark.parametrize("site", ["htcondor-apptainer", "slurm-apptainer"], indirect=True)

WHERE = """\
import json, os, shutil, sys
assert sys.prefix == "/opt/python" and not shutil.which("scontrol")
result = {"arguments": sys.argv[1:], "data": open("data").read(), "variable": os.environ["WORDS"]}
json.dump(result, open(os.environ["JAXHPC_OUTPUT"] + "/result.json", "w"))
"""
TRAIN = """\
import os, time, jaxhpc
jaxhpc.initialize()
import jax
with jaxhpc.Checkpointer() as checkpoints:
    total, start = checkpoints.restore(jax.numpy.zeros(1000))
    for step in range(start, 10**6):
        print("step", step, "of", jax.process_count(), "with", float(total[0]), flush=True)
        total += 1
        time.sleep(0.1)
        checkpoints.update(step + 1, total)
        if start:
            break
"""
LEAVE_ONCE = """\
import os
from jaxhpc.runtime import signals
if not os.path.exists("left"):
    open("left", "w")
    signals.Eviction().leave()
"""


@pytest.mark.sampled
@on_both
@pytest.mark.parametrize("way", ["image", "prefix"])
def test_each_task_of_a_sweep_knows_itself_inside(site, image, way):
    Path("my, project").mkdir()
    os.chdir("my, project")
    write("where.py", WHERE)
    write("data", "seen")
    if way == "image":
        write("jaxhpc.toml", f'scheduler = "{site}"\nsetup = "export APPTAINER_NO_MOUNT=tmp,home,cwd"')
    else:
        folders = f'"--bind={Path.cwd().parent}", "--pwd={Path.cwd()}"'
        prefix = f'["apptainer", "exec", "--containall", {folders}, "{image}"]'
        write("jaxhpc.toml", f'scheduler = "{site}"\npython = "python"\nprefix = {prefix}')
    options = ["--image", image] if way == "image" else []
    name = submit("where.py", *options, "--gpus=1", "--sweep=i=0,1", "--env=WORDS=$(id) `id`", "--", *AWKWARD)
    assert [task["result"] for task in finished(name)] == [
        {"arguments": [*AWKWARD, "--i", i], "data": "seen", "variable": "$(id) `id`"} for i in "01"
    ]
    assert logs(name).count("1 simulated GPU") == 2


@pytest.mark.sampled
@on_both
def test_two_ranks_are_evicted_inside_and_lose_no_step(site, image):
    name = submit(write("train.py", TRAIN), "--image", image, "--nodes=2", "--gpus=1", "--time=10m")
    eventually(lambda: logs(name).count("step 5 of 2") == 2 or status(name)["state"] == "failed", 240)
    jaxhpc("evict", name)
    finished(name)
    first_rank = logs(name).partition("rank 1 <==")[0]
    steps = [line for line in first_rank.splitlines() if line.startswith("step ")]
    assert steps == [f"step {step} of 2 with {step}.0" for step in range(len(steps))], logs(name)
    assert "resuming from step" in first_rank and status(name)["tasks"][0]["evictions"] == 1


@pytest.mark.parametrize("site", ["slurm-apptainer"], indirect=True)
def test_a_job_requeues_itself_with_no_scontrol_and_a_cancelled_one_does_not(site, image):
    leaving = submit(write("leave.py", LEAVE_ONCE), "--image", image)
    waiting = submit(write("wait.py", "import time; print('waits'); time.sleep(300)"), "--image", image)
    eventually(lambda: "waits" in logs(waiting))
    run("scancel", status(waiting)["tasks"][0]["job"])
    assert finished(leaving)[0]["starts"] == 2
    assert [(task["state"], task["starts"]) for task in finished(waiting, 1)] == [("cancelled", 1)]


@pytest.mark.parametrize("site", ["htcondor-apptainer"], indirect=True)
def test_a_task_that_cannot_tell_which_it_is_fails_and_a_bad_image_is_refused(site, image):
    write("s.py", "open('ran', 'w')")
    write("bare.toml", 'scheduler = "htcondor"\nprefix = "env -i _CONDOR_JOB_AD=/nowhere"')
    name = submit("s.py", "--site=bare.toml", "--sweep=i=0,1")
    assert [task["state"] for task in finished(name, 1)] == ["failed"] * 2
    assert "cannot tell which task" in logs(name) and not written("ran")
    write("other.toml", f'scheduler = "htcondor"\nimage = "{image}"\npython = "python9"')
    for options, words in [
        ("--image=none.sif", "There is no image"),
        ("--image=docker://python", "apptainer pull"),
        ("--site=other.toml", "has no `python9`"),
    ]:
        assert words in jaxhpc("submit", "s.py", options, status=2).stderr


@pytest.mark.parametrize("site", ["slurm-apptainer"], indirect=True)
@pytest.mark.parametrize("started_by", ["jaxhpc", "the task", "the task, with a clean environment"])
def test_a_shell_is_guarded_inside(site, image, started_by):
    crowd("store")
    own = ["--", "apptainer", "exec", f"--bind={Path.cwd()},{Path(find_library()).parent}"]
    words = {
        "jaxhpc": ["--image", image, "--", "sh", "-c", "printf {x} > store/state"],
        "the task": [*own, image, "sh", "-c", "printf {x} > store/state"],
    }.get(started_by, [*own, "--cleanenv", image, "sh", "-c", "printf {x} > $0", "store/state"])
    if started_by != "jaxhpc":
        del os.environ["APPTAINER_NO_MOUNT"]
    first, second = finished(submit("--sweep=x=1,5", "--max-running=1", *words), 1)
    assert first["state"] == "completed" and "--share store/state" in second["reason"]
    assert Path("store/state").read_text() == "1"
