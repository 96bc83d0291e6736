"""scripts/check_gpu.py, on simulated GPUs."""

import json
import runpy
import shutil
import sys
import time
import zipfile
from pathlib import Path

import pytest
from support import CORE, ROOT, finished, python, run, slow_but, submit, write_notebook

pytestmark = pytest.mark.lengthy

SCRIPT = ROOT / "scripts/check_gpu.py"
SOME = ["peaks.gradient", "ops.nonzero", "lessons.meshes"]


def states(folder="."):
    checks = json.loads(Path(folder, "gpu-check.json").read_text())["checks"]
    return {check["name"]: check["state"] for check in checks}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return runpy.run_path(str(SCRIPT))


def make_bare_environment(*more):
    run("uv", "venv", "--quiet", "--python", sys.executable, "bare")
    run("uv", "pip", "install", "--quiet", "--python", "bare", "jax", "pytest", *more)


@pytest.mark.install
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("which", slow_but(["some", "all"], "some"))
def test_the_checks_run_on_one_gpu_with_only_jax_and_pytest(which):
    make_bare_environment("optax")  # it stands for the packed wheels, which the next test takes long to fetch
    names = SOME if which == "some" else []
    run("bare/bin/python", SCRIPT, "--simulate=1", "--seconds=1100", *names, timeout=1150)
    table = Path("gpu-check.md").read_text()
    assert "1 simulated GPU on a CPU" in table and "no figure here is a GPU's" in table
    assert json.loads(Path("gpu-check.json").read_text())["simulated"]
    assert {states()[name] for name in SOME} == {"passed"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_packed_wheels_are_small_and_enough():
    make_bare_environment()
    for folder in ("docs", "jobs", "scripts", "src", "tutorials"):
        shutil.copytree(ROOT / folder, folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, file)
    run("uv", "venv", "--quiet", "--seed", "--python", sys.executable, "with-pip")
    run("with-pip/bin/python", "scripts/check_gpu.py", "--pack", "{}.{}".format(*sys.version_info))
    assert sum(wheel.stat().st_size for wheel in Path(".wheels").iterdir()) < 56 * 2**20
    names = ["scripts.eager", "telemetry.loader", "lessons.checkpoints", "lessons.heat"]
    run("bare/bin/python", "scripts/check_gpu.py", "--simulate=1", "--seconds=1100", *names, timeout=1150)
    assert states() == dict.fromkeys(names, "passed")


@pytest.mark.parametrize("name", slow_but(["scripts.eager", "ops.nufft"], "scripts.eager"))
def test_it_runs_as_a_job(use_cluster, name):
    for folder in ("scripts", "tutorials"):
        shutil.copytree(ROOT / folder, folder)
    (task,) = finished(submit("scripts/check_gpu.py", "--site", use_cluster("local"), "--gpus=2", "--", name))
    assert states(task["folder"]) == {name: "passed"}
    assert "2 simulated GPUs" in Path(task["folder"], "gpu-check.md").read_text()


def pack_wheel(name, code):
    Path(".wheels").mkdir(exist_ok=True)
    with zipfile.ZipFile(f".wheels/{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", code)


def test_it_goes_on_after_a_failure_and_a_crash_and_adds_only_missing_wheels():
    shutil.copytree(ROOT / "scripts", "scripts")
    pack_wheel("packed", "large = False")
    pack_wheel("psutil", "raise SystemError('the installed one comes first')")
    lessons = [
        "assert 0, 'a | b'",
        "import os; os.abort()",
        "import psutil; from packed import large",
        "import absent",
    ]
    for number, code in enumerate(lessons):
        write_notebook(f"tutorials/0{number}_{number}.ipynb", code, jaxhpc={"gpus": 1})
    run(sys.executable, "scripts/check_gpu.py", "--simulate=1", "lessons", status=1)
    assert list(states().values()) == ["failed", "failed", "passed", "skipped"]
    assert r"AssertionError: a \| b" in Path("gpu-check.md").read_text()


def test_the_most_valuable_checks_come_first_and_are_essential(script):
    checks = script["all_checks"]()
    first = checks[: sum(check.essential for check in checks)]
    assert all(check.essential for check in first)
    assert list(dict.fromkeys(check.group for check in first)) == ["peaks", "scripts", "ops", "lessons"]
    assert {check.case for check in first if check.group == "lessons"} == set(CORE)


@pytest.mark.parametrize(
    ("essential", "own_limit", "time_left", "state"),
    [
        (True, 99, 0.2, "out of time"),
        (True, 99, 0, "out of time"),
        (False, 0.2, 99, "out of time"),
        (False, 99, 0.2, "not reached"),
        (False, 99, 0, "not reached"),
    ],
)
def test_only_a_lesser_check_may_be_left_for_lack_of_time(script, essential, own_limit, time_left, state):
    Path("gpu_checks.py").write_text("import time; time.sleep(999)")
    check = script["Check"]("lessons", "hang", own_limit, essential)
    result = script["run"](check, {"PYTHONPATH": str(Path.cwd())}, time.monotonic() + time_left)
    assert result.state == state


def test_scratch_space_of_the_first_run_is_not_in_the_peak():
    code = """
import json, runpy, numpy as np
peaks_of = runpy.run_module("gpu_checks.measured")["peaks_of"]
sizes = [400, 100]
print(json.dumps(peaks_of(lambda: np.ones(sizes.pop(0) * 2**20, np.uint8).max())))"""
    peaks = json.loads(python(code, env={"PYTHONPATH": str(SCRIPT.parent), "JAX_PLATFORMS": "cpu"}).stdout)
    assert peaks == pytest.approx(
        {"bytes_while_compiling": 400 * 2**20, "measured_bytes": 100 * 2**20}, rel=0.1
    )


def test_with_no_gpu_it_checks_nothing():
    done = run(sys.executable, SCRIPT, env={"CUDA_VISIBLE_DEVICES": ""}, status=2)
    assert "Nothing was checked" in done.stderr and not Path("gpu-check.json").exists()
