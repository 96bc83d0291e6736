"""A real HTCondor whose jobs cannot see the folder that they were submitted from."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import (
    ROOT,
    eventually,
    finished,
    jaxhpc,
    logs,
    python,
    run,
    script,
    shorten,
    status,
    submit,
    write,
    write_notebook,
)

import jaxhpc as package

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.parametrize("site", ["htcondor-apptainer-no-shared-disk"], indirect=True, ids=[""]),
]

TRAIN = """\
import argparse, json, os, time
import jaxhpc, model, numpy as np
parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
options = parser.parse_args()
data, pauses = np.loadtxt("data/numbers.txt"), os.environ.get("PAUSES", "").split()
with jaxhpc.Checkpointer() as checkpoints:
    (x, step), turn = checkpoints.restore((np.zeros(3), 0))
    first = step
    while step < 20:
        if str(step) in pauses and step != first:  # until the program is started again
            time.sleep(0.1)
        else:
            print("step", step, file=open("steps.txt", "a"))
            print("step", step, flush=True)
            x, step = model.advance(x, data, options.rate), step + 1
        checkpoints.update(turn := turn + 1, (x, step))
json.dump({"state": x.tolist()}, open(os.environ["JAXHPC_OUTPUT"] + "/result.json", "w"))
"""
STEPS = [f"step {step}" for step in range(20)]
LOOK_AROUND = """\
import json, os, sys
print("to stdout", flush=True)
print("to stderr", file=sys.stderr, flush=True)
output = os.environ["JAXHPC_OUTPUT"]
result = {"sees_home": os.path.exists(sys.argv[1]), "read": [open(name).read() for name in sys.argv[2:]]}
result["found"] = sorted(os.listdir(output))
json.dump(result, open(output + "/result.json", "w"))
os.makedirs("plots", exist_ok=True)
open("plots/a.txt", "a").write("x")
open(output + "/mine", "w")
os.symlink("nowhere", output + "/dead link")
sys.exit(int(os.environ.get("STATUS", 0)))
"""


@pytest.fixture(autouse=True)
def project(site):
    hidden = Path(os.environ["CONDOR_CONFIG"]).with_name("work")
    (folder := Path(tempfile.mkdtemp(dir=hidden), "my, project")).mkdir()
    os.chdir(folder)
    write("jaxhpc.toml", f'scheduler = "htcondor"\nshared_disk = false\npython = "{sys.executable}"')
    write("train.py", TRAIN)
    write("model.py", "def advance(state, data, rate):\n    return state + rate * (data - state)\n")
    write("data/numbers.txt", "1 2 4")


def use_image(image):
    write("jaxhpc.toml", f'scheduler = "htcondor"\nshared_disk = false\nimage = "{image}"')


def steps_in(text):
    return [line for line in text.splitlines() if line.startswith("step ")]


@pytest.mark.slow
def test_a_sweep_in_an_image_is_evicted_and_ends_as_on_a_shared_disk(image):
    use_image(image)
    sweep = ["train.py", "--sweep=rate=0.1,0.3"]
    name = submit(*sweep, "--input=data", "--env=PAUSES=8", "--gpus=1", "--profile")
    eventually(lambda: steps_in(logs(name)).count("step 7") == 2 or status(name)["state"] == "failed", 300)
    assert status(name)["state"] == "running", logs(name)
    jaxhpc("evict", name)
    tasks, shared = finished(name), finished(submit(*sweep, "--site=local"))
    assert [task["result"] for task in tasks] == [task["result"] for task in shared]
    assert tasks[0]["result"] != tasks[1]["result"] and [task["evictions"] for task in tasks] == [1, 1]
    assert steps_in(logs(name)) == STEPS * 2 and logs(name).count("resuming from step") == 2
    assert steps_in(Path(tasks[0]["folder"], "steps.txt").read_text()) == STEPS
    assert package.load(tasks[1]["folder"])[0].tolist() == tasks[1]["result"]["state"]


@pytest.mark.slow
def test_a_script_resumes_from_its_own_checkpoint_after_an_eviction():
    code = """
        import time
        if not os.path.exists("ckpt/state"):
            os.mkdir("ckpt"); Path("ckpt/state").write_text("half")
            print("saved", flush=True); time.sleep(300)
        report(resumed_from=Path("ckpt/state").read_text())
    """
    name = submit(script("s.py", code))
    eventually(lambda: "saved" in logs(name), 240)
    jaxhpc("evict", name)
    (task,) = finished(name)
    assert (task["result"], task["evictions"], logs(name).count("saved")) == ({"resumed_from": "half"}, 1, 1)


def test_inputs_travel_and_outputs_return_after_a_failure_a_retry_and_a_rerun(tmp_path):
    write("../beside.txt", "beside")
    url = write(tmp_path / "fetched.txt", "fetched").as_uri()
    inputs = ["--input=data/", "--input=../beside.txt", f"--input={url}"]
    read = [Path.cwd(), "data/numbers.txt", "../beside.txt", "fetched.txt"]
    name = submit(write("look.py", LOOK_AROUND), *inputs, "--env=STATUS=3", "--", *read)
    (task,) = finished(name, 1)
    assert (task["state"], task["exit_code"]) == ("failed", 3) and "dead link" in task["warnings"][0]
    assert "to stdout\nto stderr\n" in logs(name)
    jaxhpc("retry", name, "--env=STATUS=0", "--resume")
    again = json.loads(jaxhpc("rerun", name, "--env=STATUS=0", "--json").stdout)["run"]
    finished(name)
    longer = json.loads(jaxhpc("rerun", name, "--resume", "--json").stdout)["run"]
    for one, found, written in [(name, True, "xx"), (again, False, "x"), (longer, True, "xxx")]:
        (task,) = finished(one)
        assert task["result"]["read"] == ["1 2 4", "beside", "fetched"] and not task["result"]["sees_home"]
        assert ("mine" in task["result"]["found"]) == found
        assert Path(task["folder"], "plots/a.txt").read_text() == written


def test_a_checkpoint_is_sent_now_and_then_and_a_cancel_loses_nothing():
    """The job waits at step 5 until its checkpoint is sent. The second start never sends one, and waits at step 10."""
    write(
        "train.py",
        "import os\nif os.path.exists('steps.txt'):\n"
        "    os.environ.update(JAXHPC_SEND_AT='inf', PAUSES=os.environ['PAUSES'].removeprefix('5'))\n"
        + TRAIN,
    )
    name = submit(
        "train.py", "--input=data", "--set=rate=0.1", "--env=PAUSES=5 10", "--env=JAXHPC_SEND_SECONDS=15"
    )
    eventually(lambda: "step 9" in steps_in(logs(name)) or status(name)["state"] == "failed", 240)
    assert steps_in(logs(name).partition("sent to safety")[2])
    jaxhpc("cancel", name)
    (task,) = finished(name, 1)
    assert (
        task["state"] == "cancelled" and steps_in(Path(task["folder"], "steps.txt").read_text()) == STEPS[:10]
    )
    jaxhpc("retry", name, "--env=PAUSES=", "--resume")
    finished(name)
    assert steps_in(logs(name)) == STEPS[10:]
    assert steps_in(Path(task["folder"], "steps.txt").read_text()) == STEPS


def test_a_sweep_gets_the_variables_and_its_files_come_back_to_where_they_would_be_by_hand():
    write("outputs/old", "mine")
    write("stats.json", "1")
    code = """
        for path in [f"outputs/model-{x}", "outputs/same", "outputs/old", "model"]: Path(path).write_text(x)
        if x == "a": Path("stats.json").write_text("2")
        report(seed=os.environ["SEED"], has_token="HF_TOKEN" in os.environ, key=os.environ["KEY"])
    """
    variables = {"SEED": "7", "HF_TOKEN": "secret"}
    name = submit(script("s.py", code), "--sweep=x=a,b", "--env=KEY=hunter2", env=variables)
    assert "hunter2" not in run("condor_q", "-long").stdout
    tasks = finished(name)
    assert [task["result"] for task in tasks] == [{"seed": "7", "has_token": False, "key": "hunter2"}] * 2
    assert {file.name: file.read_text() for file in Path("outputs").iterdir()} == {
        "model-a": "a",
        "model-b": "b",
        "old": "mine",
    }
    for path in ["model", "outputs/same", "outputs/old"]:
        assert [Path(task["folder"], path).read_text() for task in tasks] == ["a", "b"]
    assert Path("stats.json").read_text() == "2" and all(task["warnings"] for task in tasks)
    script("s.py", "open('outputs/model-a').read()")
    assert f"The run {name} wrote" in finished(submit("s.py", "--site=local"), 1)[0]["reason"]


def test_a_pack_shows_its_progress_keeps_its_tasks_apart_and_is_followed_by_another_run():
    write("stats.json", "1")
    script(
        "prepare.py", "os.mkdir('made'); Path('made/a').write_text('a'); Path('stats.json').write_text('2')"
    )
    code = """
        import jaxhpc, time
        is_again = os.path.exists("mine")
        Path("mine").write_text(x)
        print("the log of", x)
        jaxhpc.log(7, loss=0.5)
        time.sleep(300 * (x == "b" and not is_again))
        report(read=open("made/a").read() + open("stats.json").read(), is_again=is_again)
        sys.exit(x == "c" and not is_again or not os.path.isdir(os.environ["JAXHPC_AFTER"] + "/tasks/0"))
    """
    first = submit("prepare.py")
    name = submit(script("s.py", code), "--sweep=x=a,b,c", "--pack=3", f"--after={first}")
    eventually(lambda: status(name)["tasks"][1]["progress"] or status(name)["state"] == "failed", 240)
    assert [task["state"] for task in status(name)["tasks"]] == ["running", "running", "pending"]
    assert status(name)["tasks"][1]["progress"]["step"] == 7 and "\x1e" not in logs(name)
    assert "all the tasks of its job" in jaxhpc("cancel", name, "--task=2", status=2).stderr
    jaxhpc("evict", name)
    assert [task["state"] for task in finished(name, 1)] == ["completed", "completed", "failed"]
    jaxhpc("retry", name)
    tasks = finished(name)
    assert [task["result"] for task in tasks] == [
        {"read": "a2", "is_again": again} for again in (False, True, True)
    ]
    assert [Path(task["folder"], "mine").read_text() for task in tasks] == list("abc")
    assert jaxhpc("logs", name, "--task=0").stdout.count("the log of") == 1


@pytest.mark.slow
def test_at_its_time_limit_a_job_goes_back_to_the_queue_with_its_checkpoint():
    name = submit("train.py", "--input=data", "--set=rate=0.1", "--env=PAUSES=8", "--time=60s")
    finished(name)
    assert steps_in(logs(name)) == STEPS and "goes back to the queue" in logs(name)


def test_a_tutorials_report_comes_back_with_its_diagrams():
    shutil.copytree(ROOT / "tutorials", "tutorials")
    shorten("jit")
    (task,) = finished(submit("jit", "--gpus=1"))
    report = Path(task["folder"], "02_jit.html").read_text()
    assert "1 simulated GPU" in logs("last") and "data:image/svg+xml" in report


@pytest.mark.slow
def test_a_chtc_job_file_runs_in_its_image(image):
    write_notebook("tutorials/01_install.ipynb", "import sys; assert sys.prefix == '/opt/python'")
    Path("logs").mkdir()
    file = ROOT / "jobs/chtc/install.sub"
    assert "image=jaxhpc.sif" in run("condor_submit", file, status=1).stderr
    job = run("condor_submit", "-terse", f"image={image}", file).stdout.split(".")[0]
    assert run("condor_q", job, "-af", "GPUJobLength", "WantGPULab").stdout.split() == ["short", "true"]
    run("condor_wait", "-wait", "200", f"logs/install-{job}.events")
    reports = [page.read_text() for page in Path("runs").glob("*/index.html")]
    assert reports and ">completed<" in reports[0], [log.read_text() for log in Path("logs").iterdir()]
    name = f"install-{job}"
    assert status(name)["state"] == "completed" and "running install" in logs(name)
    jaxhpc("rerun", name, "--wait")


def test_functions_take_their_inputs_and_bring_results_logs_and_errors():
    write("work.py", "def read(name):\n    print('reading')\n    return open(name).read()\n")
    program = """if True:
        import jaxhpc, work
        good, bad = jaxhpc.executor(inputs=["data"], pack=PACK).map_array(work.read, ["data/numbers.txt", "absent"])
        print(good.result(), "reading" in good.stdout(), "FileNotFoundError" in str(bad.exception()))
    """
    for pack in "12":
        assert python(program.replace("PACK", pack)).stdout == "1 2 4 True True\n"


def test_a_hydra_multirun_returns_its_values_and_folders():
    write("conf/config.yaml", "n: 1")
    application = """if True:
        import hydra
        @hydra.main(config_path="conf", config_name="config", version_base=None)
        def main(config):
            print("read", config.n, open(hydra.utils.to_absolute_path("data/numbers.txt")).read())
        main()
    """
    launcher = ["hydra/launcher=jaxhpc", "hydra.launcher.inputs=[data]"]
    run(sys.executable, write("app.py", application), "-m", "n=1,2", *launcher)
    assert "read 1 1 2 4" in logs("last") and "read 2 1 2 4" in logs("last")
    assert len(list(Path("runs").glob("*/tasks/*/hydra/.hydra/config.yaml"))) == 2


def test_what_cannot_work_is_refused_before_submission():
    with Path("large").open("wb") as file:
        file.truncate(2**30 + 1)
    write("bare.toml", 'scheduler = "htcondor"\nshared_disk = false')
    for options, words in [
        (["--input=absent"], "absent is missing"),
        (["--input=large"], "over the limit of 1 GB"),
        (["--input=osdf:///a/data.tar", "--input=osdf:///b/data.tar"], "has that already"),
        (["--nodes=2"], "several nodes needs a shared disk"),
        (["--cache"], "--cache needs a shared disk"),
        (["--share=data"], "--share needs a shared disk"),
        (["--site=bare.toml"], "cannot see your environment"),
        (["--site=htcondor"], "shared_disk = false"),
    ]:
        assert words in jaxhpc("submit", "train.py", *options, status=2).stderr
    assert "JupyterLab needs a shared disk" in jaxhpc("lab", status=2).stderr
    assert not list(Path().glob("runs/*"))


def test_a_sweep_that_is_longer_than_the_queue_allows_is_packed():
    Path("jaxhpc.toml").write_text(Path("jaxhpc.toml").read_text() + "\nmax_jobs = 1")
    tasks = finished(submit(script("s.py", "report(x=x)"), "--sweep=x=a,b"))
    assert [task["result"] for task in tasks] == [{"x": "a"}, {"x": "b"}]
    assert len({task["job"] for task in tasks}) == 1
