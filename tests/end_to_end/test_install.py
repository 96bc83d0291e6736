"""Each way of installing, into a new environment."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import CORE, ROOT, TUTORIALS, record_of, run, unavailable, write

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


@pytest.fixture
def clone(tmp_path):
    copy = tmp_path / "a clone"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "runs", ".*_cache", "__pycache__")
    )
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "test", cwd=copy)
    yield copy
    shutil.rmtree(tmp_path)  # an environment is a gigabyte or more


def test_quickstart_works_from_a_bare_clone(clone):
    bare = {"PATH": f"{sys.base_prefix}/bin:{os.defpath}", "VIRTUAL_ENV": None}
    done = run("scripts/quickstart.sh", cwd=clone, env=bare, timeout=1500)
    folder = Path(re.search("Report: (.*)", done.stdout)[1]).parent
    assert [record_of(folder / TUTORIALS[name].name)["error"] for name in CORE] == [None] * 4
    assert (clone / "logs").is_dir() and run("git", "status", "--short", cwd=clone).stdout == ""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_tutorial_runs_in_an_empty_folder(clone, source):
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        run("uv", "build", "--out-dir", "dist", clone)  # through the sdist
        (requirement,) = Path("dist").glob("*.whl")
    run("uv", "venv", "--python", sys.executable, "env")
    run("uv", "pip", "install", "--python", "env", requirement, timeout=1500)
    shutil.rmtree(clone)
    Path("empty").mkdir()
    run(Path("env/bin/jaxhpc").absolute(), "run", "jit", cwd="empty", env={"JAXHPC_SIMULATE_GPUS": "1"})
    (report,) = Path("empty/runs").glob("*/02_jit.html")
    assert "times as fast" in report.read_text()


def install(clone, *options, status=0):
    return run(
        clone / "scripts/install.sh",
        *options,
        env={"JUPYTER_DATA_DIR": "jupyter"},
        status=status,
        timeout=1700,
    )


@pytest.mark.parametrize("tool", ["venv", pytest.param("micromamba", marks=pytest.mark.slow)])
def test_the_installer_can_be_run_twice(clone, tool):
    if tool != "venv" and not shutil.which(tool):
        unavailable(f"{tool} is not on PATH")
    for _ in range(2):
        assert (
            "JAX ran a kernel on the CPU"
            in install(clone, "--cuda=cpu", "--with", tool, "--prefix", "my env").stdout
        )
    assert str(Path("my env/bin/python").absolute()) in Path("jupyter/kernels/jaxhpc/kernel.json").read_text()
    assert "holds other files" in install(clone, "--prefix", clone, status=2).stderr
    assert "Choose 13, 12 or cpu" in install(clone, "--cuda", "11", status=2).stderr


@pytest.mark.slow
def test_the_cluster_environment_can_be_created(clone):
    tool = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None) or unavailable("no conda")
    prefix = Path("env").absolute()
    run(
        tool,
        "env",
        "create",
        "--yes",
        "--file",
        "environment.yml",
        "--prefix",
        prefix,
        cwd=clone,
        timeout=1700,
    )
    report = install(clone, "--with", tool, "--prefix", prefix).stdout
    assert (
        "jax-cuda13-plugin" in report and f"in {prefix}/cuda-compat" in report and "\nwarning" not in report
    )
    assert (
        "already has CUDA 13"
        in install(clone, "--with", tool, "--prefix", prefix, "--cuda", "12", status=2).stderr
    )
    run(prefix / "bin/jaxhpc", "run", "install", "--out", "out", env={"JAXHPC_SIMULATE_GPUS": "1"})
    assert record_of("out/01_install.ipynb")["versions"]["python"].startswith("3.12.")
    # The real plugin, in a job with no GPU.
    script = write("s.py", "import jax; jax.numpy.ones(1)")
    assert run(prefix / "bin/jaxhpc", "run", script, env={"SLURM_JOB_ID": "1"}).stderr == ""
