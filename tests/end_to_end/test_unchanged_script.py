"""A script that knows nothing of jaxhpc gets a true table, with no option."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import crowd, eventually, finished, jaxhpc, links_in, logs, run, script, submit, write

pytestmark = pytest.mark.cluster

TRAIN = """\
import argparse, json, os, pickle, time, tomllib
import numpy as np, orbax.checkpoint as ocp
from tensorboardX import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--seed", type=int)
options = parser.parse_args()
config = tomllib.load(open("config.toml", "rb"))
x, y = np.load("data/x.npy"), np.load("data/y.npy")
w = np.random.default_rng(options.seed).normal(size=3)
with ocp.CheckpointManager(os.path.abspath("ckpt")) as manager, SummaryWriter() as board:
    start = manager.latest_step() or 0
    if start:
        w = manager.restore(start, args=ocp.args.StandardRestore({"w": w}))["w"]
    print("starts at", start)
    for step in range(start + 1, config["steps"] + 1):
        w = w - options.rate * (x.T @ (x @ w - y) / len(x) + config["decay"] * w)
        board.add_scalar("loss", loss := float(np.mean((x @ w - y) ** 2)), step)
        if step % 10 == 0:
            manager.save(step, args=ocp.args.StandardSave({"w": w}))
            manager.wait_until_finished()
            print("saved", step, flush=True)
        while step == 15 and not start and os.path.exists(f"slow-{options.rate}-{options.seed}"):
            time.sleep(0.1)
pickle.dump(w, open("model.pkl", "wb"))
json.dump({"loss": loss}, open("result.json", "w"))
"""


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_each_row_of_a_sweep_equals_the_same_command_alone_in_a_clean_copy(site):
    write("project/train.py", TRAIN)
    write("project/config.toml", "steps = 30\ndecay = 0.01")
    Path("project/data").mkdir()
    np.save("project/data/x.npy", x := np.random.default_rng(0).normal(size=(32, 3)))
    np.save("project/data/y.npy", x.sum(1))
    shutil.copytree("project", "clean")
    os.chdir("project")
    write("slow-0.01-0", "")
    write("../gate.toml", 'scheduler = "slurm"\nsetup = "until [ -e ../go ]; do sleep 0.1; done"')
    name = submit(
        "train.py", "--sweep=rate=0.01,0.1", "--sweep=seed=0,1", env={"JAXHPC_SITE": "../gate.toml"}
    )
    write("config.toml", "steps = 5\ndecay = 9")
    write("../go", "")
    eventually(lambda: "saved 10" in logs(name).partition("task 1")[0], 240)
    jaxhpc("evict", name, "--task=0")
    tasks = finished(name)
    assert [task["evictions"] for task in tasks] == [1, 0, 0, 0] and logs(name).count("starts at 10") == 1
    for task in tasks:
        alone, folder = Path(shutil.copytree("../clean", f"../alone-{task['task']}")), Path(task["folder"])
        run(sys.executable, "train.py", *(f"--{k}={v}" for k, v in task["parameters"].items()), cwd=alone)
        assert task["result"] == json.loads((alone / "result.json").read_text())
        assert (
            pickle.loads((folder / "model.pkl").read_bytes())
            == pickle.loads((alone / "model.pkl").read_bytes())
        ).all()
        assert len(list(folder.glob("runs/*/events.out.tfevents.*"))) == task["starts"]
    assert len({task["result"]["loss"] for task in tasks}) == 4 and not links_in("runs")
    assert sorted(os.listdir()) == ["config.toml", "data", "runs", "slow-0.01-0", "train.py"]  # noqa: PTH208


@pytest.mark.everyday
@pytest.mark.parametrize("site", ["local", "htcondor", "slurm"], indirect=True)
def test_a_sweep_gets_the_submitters_variables_and_each_file_lands_where_it_should(site):
    write("config.toml", "old")
    Path("outputs").mkdir()
    write("gate.toml", f'scheduler = "{site}"\nsetup = "until [ -e go ]; do sleep 0.1; done"')
    code = """
        for path in ["model.pkl", f"outputs/{x}", "outputs/same"]: Path(path).write_text(x)
        report(seed=os.environ.get("SEED"), config=open("config.toml").read())
    """
    first = submit(script("s.py", code), "--sweep=x=a,b", "--site=gate.toml", env={"SEED": "7"})
    write("config.toml", "new")
    write("go", "")
    tasks = finished(first)
    assert [task["result"] for task in tasks] == [{"seed": "7", "config": "old"}] * 2
    for path in ["model.pkl", "outputs/same"]:
        assert [Path(task["folder"], path).read_text() for task in tasks] == ["a", "b"]
    assert sorted(os.listdir("outputs")) == ["a", "b"] and not links_in("runs")  # noqa: PTH208


@pytest.mark.parametrize("site", ["htcondor", "slurm"], indirect=True)
@pytest.mark.every_site
def test_a_shell_gets_its_own_file_or_stops_before_it_overwrites_anothers(site):
    crowd("store")
    write("state", "0")
    code = 'put() { printf "$1" > "$2"; }; cat state > result.json; put "$2" state; put "$2" store/state'
    tasks = finished(submit(write("s.sh", code), "--sweep=x=1,5"), 1)
    completed, failed = sorted(tasks, key=lambda task: task["state"])
    assert Path("store/state").read_text() == completed["parameters"]["x"] and completed["result"] == 0
    assert (
        "--share store/state" in failed["reason"] and Path(failed["folder"], "result.json").read_text() == "0"
    )
