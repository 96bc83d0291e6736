"""A uv or pixi project's job has the environment that was submitted, and the user's own never changes."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
from stand_in_node import JAX, stand_in_node
from support import eventually, finished, in_this_process, jaxhpc, queue_closed, results, run, script, write
from uv_projects import BUILD_SYSTEM, pin, stored_environments, use_pixi, use_uv, write_project, write_wheel

from jaxhpc.errors import BadInput
from jaxhpc.model.site import Site
from jaxhpc.runs.finding import find_run
from jaxhpc.submission.environments.choosing import with_environment
from jaxhpc.targets.uv_and_pixi import calls_of

VERSIONS = """
from importlib.util import find_spec
report(**{name: __import__(name).version for name in ("pinned", "extra", "added") if find_spec(name)})
sys.exit(os.path.exists("fail"))
"""
# Enough for node start-up's test kernel.
FAKE_NUMPY = "class ones:\n __init__ = lambda *_: None\n __matmul__ = lambda a, _: a\n sum = lambda _: 64**3"
OPTIONAL = '[project.optional-dependencies]\nmore = ["extra==1"]\n[dependency-groups]\nplots = ["extra==1"]\n'


@pytest.fixture
def index(tmp_path):
    script("main.py", VERSIONS)
    return use_uv(tmp_path)


def asked(*arguments):
    return json.loads(in_this_process(arguments[0], "--json", *arguments[1:]))


def submit(*words):
    return asked("submit", "--", *words)["run"]


def packages(name):
    return find_run(name).submission(1).provenance["packages"]


def contents(*paths):
    files = [file for path in map(Path, paths) for file in (path, *path.rglob("*")) if file.is_file()]
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.suffix != ".pyc"}


@contextmanager
def nodes_without_packages(folder):
    """Jobs that are submitted in this block start after it, and find no index and no cache."""
    with queue_closed():
        yield
        for name in ("wheels", "uv-cache", "channel", "pixi-cache"):
            if (folder / name).exists():
                (folder / name).rename(folder / f"{name}-away")


def bring_back_packages(folder):
    for name in ("wheels", "channel"):
        if (folder / f"{name}-away").exists():
            (folder / f"{name}-away").rename(folder / name)


def test_a_job_a_retry_and_a_rerun_have_the_submitted_lock_even_after_a_clean(index, tmp_path):
    pin(1, index)
    write("fail", "")
    with nodes_without_packages(tmp_path):
        old, twin = submit("uv", "run", "main.py"), submit("uv", "run", "--frozen", "python", "-m", "main")
        assert len(stored_environments()) == 1
        pin(2, index)
        before = contents(".venv", "uv.lock", "pyproject.toml")
        assert asked("clean", "--yes")["environments"][0]["skipped"]
    assert [finished(name, 1)[0]["result"] for name in (old, twin)] == [{"pinned": 1}] * 2
    assert packages(old).keys() == {"pinned", "python"} and packages(old)["pinned"] == "1"
    asked("clean", old, "--yes")
    assert len(stored_environments()) == 1  # the twin has it
    asked("clean", twin, "--yes")
    assert not stored_environments()
    bring_back_packages(tmp_path)
    Path("fail").unlink()
    asked("retry", old)
    (task,) = finished(old)
    assert task["result"] == {"pinned": 1} and not task["warnings"]
    again = asked("rerun", old)
    assert again["changed_packages"] == {} and results(again["run"]) == [{"pinned": 1}]
    asked("retry", twin, "--fresh-code")
    assert results(twin) == [{"pinned": 2}]
    assert contents(".venv", "uv.lock", "pyproject.toml") == before


def test_no_sync_has_the_environment_as_it_was_submitted_and_the_record_is_true(index):
    pin(1, index)
    run("uv", "pip", "install", "--python=.venv", "added==1")
    with queue_closed():
        old = submit("uv", "run", "--no-sync", "main.py")
        pin(2, index)
    assert results(old) == [{"pinned": 1, "added": 1}] and packages(old)["added"] == "1"
    asked("clean", "--yes")  # nothing could build it again, so it stays
    again = asked("rerun", old)
    assert again["changed_packages"] == {} and results(again["run"]) == [{"pinned": 1, "added": 1}]
    shutil.rmtree("runs/.environments")
    again = asked("rerun", old)
    assert again["changed_packages"] == {"added": ["1", None], "pinned": ["1", "2"]}
    assert results(again["run"]) == [{"pinned": 2}]


def test_each_choice_of_packages_has_its_own_environment(index, tmp_path):
    pin(1, index, OPTIONAL)
    write("values.env", "WANTED=1")
    script(
        "sub/env.py",
        "report(wanted=os.environ['WANTED'], folder=Path.cwd().name); os.rename('result.json', '../result.json')",
    )
    write("job.sh", "set -e  # uv sync\nuv run --extra more \\\n  main.py\n")
    expected = {
        "uv run --extra more main.py": {"pinned": 1, "extra": 1},
        "timeout 200 uv -q run --only-group=plots -m main": {"extra": 1},
        "uv run --with added<2,extra main.py": {"pinned": 1, "extra": 2, "added": 1},
        "uv run --directory sub --env-file ../values.env env.py": {"wanted": "1", "folder": "sub"},
        "bash job.sh": {"pinned": 1, "extra": 1},
    }
    with nodes_without_packages(tmp_path):
        names = [submit(*line.split()) for line in expected]
    assert [results(name)[0] for name in names] == list(expected.values())
    assert len(stored_environments()) == 4


def test_a_rerun_has_the_same_versions_of_what_no_lock_file_names(index, tmp_path):
    pin(1, index)
    inline = '# /// script\n# dependencies = ["added"]\n' + "".join(
        f"# {line}\n" for line in index.splitlines()
    )
    write("alone.py", f"{inline}# ///\n{Path('main.py').read_text()}")
    with nodes_without_packages(tmp_path):
        names = [submit("uv", "run", "alone.py"), submit("uv", "run", "--with=added", "main.py")]
    expected = [[{"added": 2}], [{"pinned": 1, "added": 2}]]
    assert list(map(results, names)) == expected and not Path("alone.py.lock").exists()
    asked("clean", "--yes")
    bring_back_packages(tmp_path)
    write_wheel(tmp_path / "wheels", "added", 3)
    assert [results(asked("rerun", name)["run"]) for name in names] == expected


def test_a_missing_or_stale_lock_is_made_for_the_run_alone(index):
    write_project("pinned==1", more=index)
    with pytest.raises(BadInput, match="lockfile"):
        submit("uv", "run", "--frozen", "main.py")
    with pytest.raises(BadInput, match="uv sync"):
        submit("uv", "run", "--no-sync", "main.py")
    first = submit("uv", "run", "main.py")
    assert results(first) == [{"pinned": 1}] and not {"uv.lock", ".venv"} & set(os.listdir())  # noqa: PTH208
    run("uv", "lock")
    lock = Path("uv.lock").read_text()
    assert Path("runs", first, "code/uv.lock").read_text() == lock
    write_project("pinned==2", more=index)
    for option, cause in (("--locked", "lockfile"), ("--extra=absent", "absent"), ("--bogus", "--bogus")):
        with pytest.raises(BadInput, match=cause):
            submit("uv", "run", option, "main.py")
    assert [path.name for path in Path("runs").glob("[!.]*")] == [first]
    assert results(submit("uv", "run", "--frozen", "main.py")) == [{"pinned": 1}]
    assert results(submit("uv", "run", "main.py")) == [{"pinned": 2}]
    assert Path("uv.lock").read_text() == lock


def test_each_run_imports_its_own_copy_of_the_projects_packages(index, tmp_path):
    sources = 'member = {workspace = true}\nnear = {path = "../near", editable = true}\n'
    sources += f'far = {{path = "{tmp_path}/far"}}\n'
    more = f'readme = "README.md"\n[project.scripts]\ntrain = "p.main:main"\n{BUILD_SYSTEM}{index}'
    more += f'[tool.uv.workspace]\nmembers = ["libs/*"]\n[tool.uv.sources]\n{sources}'
    write_project("member", "near", "far", more=more)
    write("README.md", "")
    folders = {"p": ".", "member": "libs/member", "near": "../near", "far": "../far"}
    for name in ("member", "near", "far"):
        write_project(more=BUILD_SYSTEM, name=name, folder=folders[name])
    write("../far/src/far/table.csv", "data")
    code = f"def main(): report(**{{name: __import__(name).value for name in {list(folders)}}})\n"
    script("src/p/main.py", f"import far; assert Path(far.__file__).with_name('table.csv').exists()\n{code}")

    def edit(value, *names):
        for name in names:
            write(f"{folders[name]}/src/{name}/__init__.py", f"value = {value}")

    edit(1, *folders)
    run("uv", "sync")
    with queue_closed():
        first = submit("uv", "run", "train")
        edit(2, "p", "member", "near")
        second, live = submit("uv", "run", "train"), submit("uv", "run", "--no-sync", "train")
        assert len(stored_environments()) == 2
        edit(3, *folders)
        third = submit("uv", "run", "train")
        edit(4, *folders)
    assert results(first) == [dict.fromkeys(folders, 1)] and results(third) == [dict.fromkeys(folders, 3)]
    assert results(second) == results(live) == [{"p": 2, "member": 2, "near": 2, "far": 1}]
    asked("clean", "--yes")
    assert results(asked("rerun", first)["run"]) == [dict.fromkeys(folders, 1)]
    os.chdir("libs/member")
    script("own.py", "import member; report(value=member.value, names=sorted(sys.modules.keys() & {'near'}))")
    assert results(submit("uv", "run", "own.py")) == [{"value": 4, "names": []}]


def test_a_task_in_the_live_project_imports_the_frozen_module(index):
    pin(1, index)
    with queue_closed():
        name = asked("submit", "--no-isolate", "--", "uv", "run", "-m", "main")["run"]
        write("main.py", "raise SystemExit(1)")
    finished(name)


def test_submits_at_once_share_one_build_and_a_killed_build_is_never_used(index, tmp_path):
    pin(1, index)
    calls, gate = tmp_path / "calls", write(tmp_path / "gate", "")
    slow = f'#!/bin/sh\n{shutil.which("uv")} "$@" || exit\n[ "$1" = sync ] || exit 0\necho >>{calls}\n'
    write("../bin/uv", f"{slow}while [ -e {gate} ]; do sleep 0.05; done").chmod(0o755)

    def started():
        command = [
            sys.executable,
            "-m",
            "jaxhpc",
            "submit",
            "--wait",
            "--",
            tmp_path / "bin/uv",
            "run",
            "main.py",
        ]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    with started() as killed:
        eventually(calls.exists)
        killed.kill()
    with started() as first:
        eventually(lambda: calls.read_text() == "\n\n")
        with started() as second:
            try:
                assert "waiting" in second.stderr.readline()
                assert all(one["skipped"] for one in asked("clean", "--yes")["environments"])
            finally:
                gate.unlink()
            assert (first.wait(), second.wait()) == (0, 0)
    assert calls.read_text() == "\n\n"
    assert [len(one["paths"]) for one in asked("clean", "--older-than=1d")["environments"]].count(1) == 1


def test_a_changed_environment_fails_the_task_and_a_retry_builds_another(index):
    pin(1, index)
    with queue_closed():
        name = submit("uv", "run", "main.py")
        run("uv", "pip", "install", f"--python={stored_environments()[0]}/venv", "pinned==2")
    assert "has been changed" in finished(name, 1)[0]["reason"]
    asked("retry", name)
    assert results(name) == [{"pinned": 1}]


def test_a_job_of_jaxhpc_in_the_projects_environment_is_kept_from_a_later_sync(index):
    pin(1, index)
    (site,) = Path(".venv").glob("lib/*/site-packages")
    write(site / "ours.pth", f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    own = ["uv", "run", "python", "-m", "jaxhpc"]
    with queue_closed():
        old = json.loads(run(*own, "submit", "main.py", "--json").stdout)["run"]
        pin(2, index)
    assert results(old) == [{"pinned": 1}] and packages(old)["pinned"] == "1"
    again = json.loads(run(*own, "rerun", old, "--json").stdout)
    assert again["changed_packages"] == {} and results(again["run"]) == [{"pinned": 1}]


def test_a_task_does_not_start_if_a_package_that_it_uses_changed_while_it_waited(index):
    run("uv", "venv", "../plain")
    run("uv", "pip", "install", "--python=../plain", "--find-links=../wheels", "--no-index", "pinned==1")
    (site,) = Path("../plain").glob("lib/*/site-packages")
    write(site / "ours.pth", f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    script("main.py", "import pinned; report(pinned=pinned.version)")
    own = [Path("../plain").resolve() / "bin/python", "-m", "jaxhpc"]
    with queue_closed():
        old = json.loads(run(*own, "submit", "main.py", "--json").stdout)["run"]
        Path("main.py").rename("../main.py")
        other = json.loads(run(*own, "submit", write("other.py", ""), "--json").stdout)["run"]
        run("uv", "pip", "install", "--python=../plain", "--find-links=../wheels", "--no-index", "pinned==2")
    assert "pinned was 1, and is now 2" in finished(old, 1)[0]["reason"]
    run(*own, "retry", old)
    assert results(old) == [{"pinned": 2}]
    assert "changed while" in finished(other)[0]["warnings"][0]
    assert json.loads(run(*own, "rerun", other, "--json").stdout)["changed_packages"] == {}
    finished("last")


@pytest.mark.parametrize(("needs", "status"), [("numpy>=2", 1), ("numpy; extra == 'test'", 0)])
def test_a_change_in_a_dependency_stops_a_task_only_if_that_computes(needs, status):
    run("uv", "venv", f"--python={sys.executable}", "../plain")
    (site,) = Path("../plain").glob("lib/*/site-packages")
    write(site / "ours.pth", f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    for name, requirement in [("outer", "middle[all]>=1"), ("middle", "in.ner"), ("in_ner", needs)]:
        write(
            site / f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\nRequires-Dist: {requirement}\n"
        )
    with queue_closed():
        own = [Path("../plain").resolve() / "bin/python", "-m", "jaxhpc"]
        run(*own, "submit", write("main.py", "if False: import outer"))
        (site / "in_ner-1.dist-info").rename(site / "in_ner-2.dist-info")
    (task,) = finished("last", status)
    assert "in-ner was 1, and is now 2" in task["reason"] if status else "changed" in task["warnings"][0]


def test_where_the_login_node_cannot_build_it_the_task_does_and_submit_says_so(index, capsys):
    pin(1, index, OPTIONAL)
    before = contents(".venv", "uv.lock")
    done = jaxhpc("submit", "--json", "--sweep=v=1,2", "--", "uv", "run", "--with=added=={v}", "main.py")
    name = json.loads(done.stdout)["run"]
    assert "build its own" in done.stderr and results(name) == [{"pinned": 1, "added": v} for v in (1, 2)]
    assert asked("rerun", name, "--task=0")["changed_packages"] is None and finished("last")
    old = find_run(name)
    for site in (Site("s", "htcondor", shared_disk=False), Site("s", "slurm", image="x.sif")):
        plain = ("uv", "run", "main.py")
        options = msgspec.structs.replace(old.submission(1).options, arguments=plain)
        assert with_environment(
            old, old.description.work, options, site, Path.cwd()
        ).code.task_builds_environment
        assert "build its own" in capsys.readouterr().err
    assert not stored_environments() and contents(".venv", "uv.lock") == before


def test_the_gpus_are_chosen_and_tried_with_the_projects_jax(index, tmp_path):
    stand_in_node(cuda=None)
    write_wheel(tmp_path / "wheels", "jax_cuda13_plugin", 1)
    write_wheel(tmp_path / "wheels", "numpy", 1, FAKE_NUMPY)
    write_wheel(tmp_path / "wheels", "jax", 1, JAX.replace("jax-cuda13-plugin", "jax_cuda13_plugin"))
    write_project("jax", "numpy", "jax-cuda13-plugin", more=index)
    done = jaxhpc("submit", "--gpus=1", "--wait", "--", "uv", "run", "main.py")
    assert "no CUDA plugin" not in done.stderr and "NVIDIA A100" in in_this_process("logs", "last")


def test_pixi_tasks_have_the_submitted_lock_and_their_own_environments(tmp_path):
    top = use_pixi(tmp_path)

    def choose(version):
        tasks = (
            '[tasks]\ntrain = "pinned > result.json"\nboth = {cmd = "pinned >> result.json", depends-on = '
        )
        tasks += (
            '[{task = "train", environment = "other"}]}\n[feature.f.tasks]\nrare = "pinned > result.json"\n'
        )
        other = f'[feature.f.dependencies]\npinned = "=={3 - version}"\n[feature.d.dependencies]\n'
        other += f'pinned = "=={version}"\n[environments]\ndefault = ["d"]\nother = ["f"]'
        write("pixi.toml", top + tasks + other)

    choose(1)
    with pytest.raises(BadInput, match="absent"):
        submit("pixi", "run", "-e", "absent", "train")
    with nodes_without_packages(tmp_path):
        old = submit("pixi", "run", "train")
        assert not {"pixi.lock", ".pixi"} & set(os.listdir())  # noqa: PTH208
        run("pixi", "install")
        names = [submit("pixi", "run", *line.split()) for line in ("-e other train", "rare", "--as-is train")]
        both = submit("pixi", "run", "both")
        choose(2)
        with pytest.raises(BadInput, match="lock"):
            submit("pixi", "run", "--locked", "train")
        run("pixi", "install")
        before = contents(".pixi", "pixi.lock", "pixi.toml")
    assert [results(name) for name in (old, *names)] == [[1], [2], [2], [1]] and packages(old) == {
        "pinned": "1"
    }
    assert Path(finished(both)[0]["folder"], "result.json").read_text().split() == ["2", "1"]
    assert len(stored_environments()) == 4
    asked("clean", "--yes")
    bring_back_packages(tmp_path)
    again = asked("rerun", old)
    assert again["changed_packages"] == {} and results(again["run"]) == [1]
    assert contents(".pixi", "pixi.lock", "pixi.toml") == before


@pytest.mark.parametrize(
    ("line", "options", "command"),
    [
        ("uv run a.py --extra x", [], "a.py --extra x"),
        (
            "srun /x/uv --directory d run -qm -p3.12 -w six a",
            ["--directory=d", "--quiet", "--module", "--python=3.12", "--with=six"],
            "a",
        ),
        (
            "uv run --all-packages --no-extra x --no-build -- a -- b",
            ["--all-packages", "--no-extra=x", "--no-build"],
            "a -- b",
        ),
        (
            "pixi run -e gpu -m p/pixi.toml train -e 3",
            ["--environment=gpu", "--manifest-path=p/pixi.toml"],
            "train -e 3",
        ),
        ("python a.py uv run b", None, None),
        ("uv tool run ruff", None, None),
    ],
)
def test_the_tools_options_are_told_from_the_programs(line, options, command):
    found = [(call.words(), " ".join(call.command)) for call in calls_of(line.split(), None)]
    assert found == ([] if options is None else [(options, command)])
