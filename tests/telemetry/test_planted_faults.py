"""Real tasks with a fault each. The GPU figures come from the stand-in driver."""

import os
import re
from pathlib import Path

import pytest
from stand_in_node import stand_in_node
from support import eventually, finished, in_this_process, logs, slow_but, status, submit, write

pytestmark = [pytest.mark.lengthy, pytest.mark.optimised]

# A step makes the stand-in GPUs busy. The loop goes on until the test has seen enough.
ON_STAND_IN_GPUS = """\
import itertools, os, pathlib, sys, time, jaxhpc
def load_batch():
    time.sleep(float(sys.argv[1]))
def train_step(gpus):
    for gpu in gpus: gpu.touch()
    time.sleep(0.02 if float(sys.argv[1]) else 1)
    for gpu in gpus: gpu.unlink()
for step in itertools.takewhile(lambda _: not os.path.exists("enough"), itertools.count()):
    load_batch()
    train_step([pathlib.Path(os.environ["STAND_IN_FOLDER"], f"busy-{n}") for n in sys.argv[2:]])
    jaxhpc.log(step, loss=1 / (step + 1))
"""


def on_stand_in_gpus(count, *arguments, visible=None):
    stand_in_node()
    visible = visible or ",".join(map(str, range(count)))
    os.environ.update(STAND_IN_COUNT="4", STAND_IN_USED_MB="30720", CUDA_VISIBLE_DEVICES=visible)
    os.environ["STAND_IN_FOLDER"] = str(Path.cwd())  # where the stand-in driver looks
    write("train.py", ON_STAND_IN_GPUS)
    return submit("train.py", "--site=local", f"--gpus={count}", "--", *arguments)


def task_of(name):
    return status(name)["tasks"][0]


def warnings_in_the_end(name):
    write("enough", "")
    return finished(name)[0]["warnings"]


def test_a_slow_loader_is_named_with_its_line():
    name = on_stand_in_gpus(1, 0.5, 0)
    eventually(lambda: task_of(name)["warnings"])
    assert re.search(
        r"running +\d+ +[\d.]+/s +loss=0\.\d+ +\d+% +30.0 GiB held", in_this_process("status", name)
    )
    (warning,) = warnings_in_the_end(name)
    assert re.match(r"The GPU was idle .* at train.py:3: time.sleep\(.*\nIf that is a data loader", warning)


def test_unused_gpus_are_named():
    name = on_stand_in_gpus(4, 0, 0)
    eventually(lambda: task_of(name)["warnings"])
    (warning,) = warnings_in_the_end(name)
    assert warning.startswith("Only 1 of 4 GPUs did any work.")
    assert re.search(
        "Next time, this is enough: --gpus 1 --cpus 1 --mem 4G --time 5m", in_this_process("status", name)
    )


def test_a_healthy_run_gets_no_warning_and_sees_only_its_own_gpus():
    name = on_stand_in_gpus(2, 0, 1, 2, visible="GPU-bbbb0003,GPU-bbbb0004")
    eventually(lambda: (task_of(name)["progress"] or {"step": 0})["step"] > 18)
    assert warnings_in_the_end(name) == []
    assert [gpu["percent"] > 60 for gpu in task_of(name)["usage"]["gpus"]] == [True, True]


@pytest.mark.parametrize("fault", ["hang", "crash"])
def test_a_broken_driver_does_not_harm_the_task(fault):
    write(fault, "")
    name = on_stand_in_gpus(1, 0, 0)
    eventually(lambda: (task_of(name)["progress"] or {"step": 0})["step"] > 4)
    assert warnings_in_the_end(name) == [] and task_of(name)["usage"]["gpus"] == []


def test_an_unchanged_script_that_compiles_at_every_step_is_named_and_not_told_to_ask_for_more_time():
    code = "import jax, numpy as np\nstep = jax.jit(lambda x: x + 1)\nfor n in range(1, 9999):\n    step(np.ones(n))\n"
    write("train.py", code)
    write("train.sh", "python train.py\n")
    name = submit("train.sh", "--site=local")
    (warning,) = eventually(lambda: task_of(name)["warnings"])
    in_this_process("cancel", name)
    assert re.match(
        r"Repeated compiles took .* <lambda> was compiled \d+ times, from train.py:4: step", warning
    )
    (record,) = Path("runs", name).glob("attempts/*/rank-0.json")
    timed_out = '"verdict": {"state": "failed", "cause": "time"}'
    record.write_text(re.sub(r'"verdict": \{.*?\}', timed_out, record.read_text()))
    for stop in Path("runs", name).glob("orders/*stop*"):
        stop.unlink()
    assert "More time may not help" in task_of(name)["reason"]


STUCK = """\
import jaxhpc
jaxhpc.initialize()
import jax, numpy as np, time
mesh = jax.sharding.Mesh(jax.devices(), "x")
x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("x")), np.ones(1))
total = jax.jit(lambda x: x.sum())
for step in range(99):
    if step == 5 and jax.process_index() == 1:
        time.sleep(9999)
    jaxhpc.log(step, total=total(x).block_until_ready())
"""


@pytest.mark.cluster
@pytest.mark.parametrize("site", slow_but(["local", "htcondor", "slurm"], "slurm"), indirect=True)
def test_a_stuck_rank_on_two_nodes_is_named_with_its_line(site):
    write("train.py", STUCK)
    name = submit("train.py", "--site", site, "--nodes=2", "--gpus=0", "--mem=1G", "--stall=15s")
    (task,) = finished(name, 1)
    assert "after step 4.\nRank 1 seems to be stuck at train.py:9: time.sleep(9999)" in task["reason"]
    assert "Rank 0 was at train.py:10" in task["reason"] and task["progress"]["values"] == {"total": 2.0}
    assert re.search(
        r"(?s)where rank 0 is.*line 10, in <module>.*where rank 1 is.*line 9, in <module>", logs(name)
    )


SLOW_TO_END = """\
import itertools, os, pathlib, signal, sys, time, jaxhpc
connection_lost = pathlib.Path(sys.argv[1])
if os.environ["SLURM_PROCID"] == "1":
    signal.signal(signal.SIGTERM, lambda *_: connection_lost.touch())
    jaxhpc.log(0)
    time.sleep(9999)
for step in itertools.count():
    jaxhpc.log(step)
    time.sleep(0.05)
    if connection_lost.exists():
        raise ValueError("Connection closed by peer")
"""


@pytest.mark.cluster
def test_a_rank_that_dies_while_a_stuck_one_is_stopped_is_not_blamed(use_cluster):
    use_cluster("slurm")
    write("train.py", SLOW_TO_END)
    lost = Path("lost").absolute()
    name = submit("train.py", "--site=slurm", "--nodes=2", "--gpus=0", "--mem=1G", "--stall=8s", "--", lost)
    assert "It was stopped by --stall" in finished(name, 1)[0]["reason"]


def test_a_process_that_holds_the_gil_still_shows_its_stack():
    write(
        "train.py",
        "import ctypes, jaxhpc\njaxhpc.log(1)\nimport time; time.sleep(2)\nctypes.PyDLL(None).sleep(999)\n"
        "ctypes.PyDLL(None).sleep(999)\n",
    )
    name = submit("train.py", "--site=local", "--stall=8s")
    assert "It was stopped by --stall" in finished(name, 1)[0]["reason"]
    assert 'train.py", line 4 in <module>' in logs(name)
