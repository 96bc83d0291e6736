"""The Hydra launcher, and a lab's whole project with no glue code."""

import csv
import io
import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import (
    ROOT,
    eventually,
    finished,
    in_this_process,
    jaxhpc,
    logs,
    run,
    slow_but,
    status,
    submit,
    write,
    written,
)

APP = """\
import os, pathlib
import hydra, numpy as np
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

@hydra.main(version_base=None, config_path="settings", config_name="config")
def main(config):
    if config.x == 13 and not os.path.exists("lucky"):
        raise ValueError("unlucky")
    pathlib.Path(HydraConfig.get().runtime.output_dir, "file").write_text(__file__)
    return {"y": np.float32(config.y * config.data.scale)}

if __name__ == "__main__":
    OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
    main()
"""


@pytest.fixture
def app(clean_start):
    os.environ["JAXHPC_SITE"] = "local"
    write("settings/config.yaml", "defaults: [{data: small}, _self_]\nx: 0\ny: ${twice:${x}}")
    write("settings/data/small.yaml", "scale: 1")
    write("app.py", APP)

    def multirun(*overrides, **options):
        command = [sys.executable, "app.py", "--multirun", "hydra/launcher=jaxhpc", "hydra.sweep.dir=out"]
        return run(*command, *overrides, **options)

    return multirun


def test_a_multirun_waits_and_its_batches_are_one_run(app):
    app("x=1,2,3", "hydra.sweeper.max_batch_size=2", "hydra.launcher.mem=1G", "hydra.launcher.time=5m")
    (listed,) = json.loads(in_this_process("status", "--json"))["runs"]
    tasks = status(listed["run"])["tasks"]
    assert [(task["parameters"], task["result"]) for task in tasks] == [
        ({"x": str(x)}, {"y": 2 * x}) for x in (1, 2, 3)
    ]
    assert (
        Path("out/2/file").read_text() == f"{listed['folder']}/.work/2/root{Path.cwd()}/app.py"
        and Path("out/2/.hydra").is_dir()
    )


def test_a_failure_reaches_hydra_and_status_and_can_be_retried_and_run_again(app):
    done = app("x=1,13", "+n=1,2", status=1)
    assert len(re.findall(r'app.py", line 9, in main\n +raise ValueError', done.stdout + done.stderr)) == 2
    assert "raise ValueError" in Path("out/3/app.log").read_text()
    assert [task["state"] for task in status("last")["tasks"]] == ["completed"] * 2 + ["failed"] * 2
    write("lucky", "")
    jaxhpc("retry", "last", "--wait")
    shutil.rmtree("out")
    jaxhpc("rerun", "last", "--task", "2", "--wait")
    (task,) = status("last")["tasks"]
    assert (
        task["result"] == {"y": 26}
        and Path(task["folder"], "hydra/file").exists()
        and not Path("out").exists()
    )


def test_a_retry_takes_other_settings_and_fresh_code(app):
    app("x=13", status=1)
    write("app.py", APP.replace("== 13", "== 14"))
    jaxhpc("retry", "last", "--fresh-code", "--set=data.scale=10", "--wait")
    assert status("last")["tasks"][0]["result"] == {"y": 260}


def test_later_batches_keep_the_cap_and_the_earlier_run_and_a_later_run_waits_for_the_last(app):
    write("events", "")
    note = "    print('start', file=open('events', 'a')); time.sleep(0.3); print('end', file=open('events', 'a'))\n"
    write("app.py", "import time\n" + APP.replace("    if config.x == 13", note + "    if config.x == 13"))
    first = submit(
        "--name=first", "--", "bash", "-c", "until [ -e go ]; do sleep 0.1; done; echo first >>events"
    )
    options = [
        "hydra.sweeper.max_batch_size=1",
        "hydra.launcher.max_running=1",
        f"hydra.launcher.after={first}",
    ]
    app("x=1,2,3", *options, "hydra.launcher.wait=false")
    write("go", "")
    finished("app")
    assert Path("events").read_text().split() == ["first", *["start", "end"] * 3]
    with ThreadPoolExecutor() as pool:
        sweeping = pool.submit(app, "x=1,2,3", options[0], "hydra.launcher.name=batches")
        eventually(lambda: list(Path("runs").glob("batches-*/run.json")))
        later = submit("--after=batches", "--", "bash", "-c", "echo later >>events")
        finished(later)
    assert sweeping.result() and Path("events").read_text().split()[7:] == [*["start", "end"] * 3, "later"]


@pytest.mark.parametrize("ignored", [False, True])
def test_without_waiting_it_exits_and_the_configs_stay_as_they_were(app, ignored):
    write("slow.toml", 'scheduler = "local"\nsetup = "until [ -e go ]; do sleep 0.1; done"')
    write(".jaxhpcignore", "settings/" if ignored else "")
    assert (
        "jaxhpc status app-"
        in app("x=1,2", "hydra.launcher.wait=false", "hydra.launcher.site=slow.toml").stdout
    )
    write("settings/data/small.yaml", "scale: 100")
    write("go", "")
    assert [(task["result"], task["warnings"]) for task in finished("last")] == [
        ({"y": 2}, []),
        ({"y": 4}, []),
    ]


def test_a_wrong_request_is_refused_before_submission(app):
    assert "hydra.launcher: mem is 8, with no unit" in app("x=1", "hydra.launcher.mem=8", status=1).stderr
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.flax
@pytest.mark.cluster
@pytest.mark.parametrize("site", slow_but(["htcondor", "slurm"], "htcondor"), indirect=True)
def test_a_labs_project_runs_as_a_chain_through_edits_an_eviction_and_a_failure(site):
    shutil.copytree(ROOT / "tests/lab_project", ".", dirs_exist_ok=True)
    os.environ["PYTHONPATH"] = str(Path("src").absolute())  # as `pip install -e .` would have it
    for name in ("hold-preprocessing", "hold-0.1", "fail-0.0"):
        write(name, "")
    data = submit("-m", "lab.preprocess", "--", "data")
    launcher = ["hydra/launcher=jaxhpc", f"hydra.launcher.after={data}", "hydra.launcher.wait=false"]
    run(
        sys.executable,
        "-m",
        "lab.train",
        "--multirun",
        "optim.lr=0.0,0.1",
        *launcher,
        "hydra.launcher.gpus=1",
    )
    sweep = status("last")["run"]
    evaluation = submit("scripts/evaluate.sh", "--after", sweep)

    write("src/lab/conf/config.yaml", "steps: 1\noptim: {lr: 0}")
    write("src/lab/model.py", "raise SystemExit('the live code ran')")
    Path("hold-preprocessing").unlink()
    eventually(lambda: written("reached-0.1") and status(sweep)["tasks"][0]["state"] == "failed", 300)
    jaxhpc("evict", sweep, "--task", "1")
    assert "did not start" in finished(evaluation, 1)[0]["reason"]
    eventually(lambda: "told to leave" in logs(sweep))
    Path("fail-0.0").unlink()
    Path("hold-0.1").unlink()
    jaxhpc("retry", sweep)

    (evaluated,) = finished(evaluation)
    best, worst = csv.DictReader(io.StringIO(in_this_process("status", sweep, "--csv", "--sort", "val.loss")))
    assert (best["optim.lr"], best["steps"], worst["optim.lr"], worst["steps"]) == (
        "0.1",
        "100",
        "0.0",
        "100",
    )
    assert float(best["val.loss"]) < float(worst["val.loss"]) / 100
    assert evaluated["result"] == {"lr": 0.1, "loss": pytest.approx(float(best["val.loss"]), rel=1e-3)}
    counts = [(task["attempts"], task["evictions"], task["warnings"]) for task in status(sweep)["tasks"]]
    assert counts == [(2, 0, []), (1, 1, [])] and "resuming from step" in logs(sweep)
