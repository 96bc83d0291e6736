"""What a task writes by a relative path is its own, or lands in the project, and never meets another task's."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support import (
    crowd,
    eventually,
    finished,
    jaxhpc,
    links_in,
    queue_closed,
    results,
    script,
    status,
    submit,
    write,
)

ORBAX = """
import numpy as np, orbax.checkpoint as ocp
w = np.zeros(1)
with ocp.CheckpointManager(os.path.abspath("FOLDER")) as manager:
    if manager.latest_step():
        w = manager.restore(10, args=ocp.args.StandardRestore({"w": w}))["w"]
    else:
        w = w + 10 * float(x)
        manager.save(10, args=ocp.args.StandardSave({"w": w}))
report(w=float(w[0]))
"""
SWEEP = ["--sweep=x=1,5,7", "--max-running=1"]


def texts(tasks, path):
    return [Path(task["folder"], path).read_text() for task in tasks]


@pytest.mark.lengthy
@pytest.mark.parametrize("folder", ["ckpt", "outputs/ckpt"])
def test_a_sweep_with_its_own_orbax_manager_and_its_rerun_each_get_their_own_result(folder):
    Path("outputs").mkdir()
    name = submit(script("s.py", ORBAX.replace("FOLDER", folder)), "--sweep=x=1,5", "--max-running=1")
    assert results(name) == [{"w": 10}, {"w": 50}]
    jaxhpc("rerun", name, "--set=x=3")
    assert results("last") == [{"w": 30}]


def test_new_files_land_in_the_tasks_folder_and_leave_no_link():
    code = (
        "os.makedirs('runs/board'); Path('runs/board/events').write_text(x); Path('model.pkl').write_text(x)"
    )
    script("s.py", code + "; os.symlink('model.pkl', 'latest')")
    tasks = finished(submit("s.py", *SWEEP))
    for path in ["model.pkl", "runs/board/events", "latest"]:
        assert texts(tasks, path) == ["1", "5", "7"]
    assert sorted(os.listdir()) == ["runs", "s.py"] and len(links_in("runs")) == 3  # noqa: PTH208
    assert str(Path(tasks[0]["folder"]).parent) in jaxhpc("status", "last").stdout


def test_jaxhpc_output_is_a_folder_of_its_own_whatever_the_project_has():
    write("config.yaml", "mine")
    write("plots/old", "")
    code = """
        import shutil, time
        output = Path(os.environ["JAXHPC_OUTPUT"])
        (output / "config.yaml").write_text("resolved")
        (output / "plots").mkdir()
        Path("model").write_text("m")
        while not (output / "model").exists(): time.sleep(0.05)
        shutil.copy("model", output)
    """
    tasks = finished(submit(script("s.py", code)))
    assert texts(tasks, "config.yaml") + texts(tasks, "model") + texts(tasks, "files/model") == [
        "resolved",
        "m",
        "m",
    ]
    assert Path("config.yaml").read_text() == "mine"


@pytest.mark.parametrize("is_crowded", [False, True])
def test_files_of_different_names_and_appended_lines_land_in_the_projects_folder(is_crowded):
    write("store/.gitkeep", "")
    if is_crowded:
        crowd("store")
    code = "os.makedirs('store/all', exist_ok=True); Path(f'store/all/{x}').write_text(x)\n"
    tasks = finished(submit(script("s.py", code + "print(x, file=open('store/table.csv', 'a'))"), *SWEEP))
    assert {file.name: file.read_text() for file in Path("store/all").iterdir()} == {x: x for x in "157"}
    assert Path("store/table.csv").read_text() == "1\n5\n7\n" and not any(task["warnings"] for task in tasks)


@pytest.mark.parametrize(
    ("path", "was_there", "by_shell"),
    [
        ("outputs/model", False, False),
        ("outputs/model", False, True),
        ("outputs/model", True, False),
        ("outputs/model", True, True),
        ("model", True, False),
    ],
)
def test_tasks_that_write_one_file_of_the_project_each_get_their_own(path, was_there, by_shell):
    Path("outputs").mkdir()
    if was_there:
        write(path, "mine")
    saving = f"os.system(f'printf {{x}} > {path}')" if by_shell else f"Path('{path}').write_text(x)"
    code = f"report(found=os.path.exists('{path}') and open('{path}').read())\n{saving}"
    tasks = finished(submit(script("s.py", code), *SWEEP))
    assert [task["result"]["found"] for task in tasks] == [was_there and "mine"] * 3
    assert texts(tasks, path) == ["1", "5", "7"] and "--share" in tasks[1]["warnings"][0]
    assert (Path(path).exists() and Path(path).read_text()) == (was_there and "mine")


def test_a_shell_overwrites_its_own_copy_of_a_file_and_appends_to_the_projects():
    write("state", "0")
    write("lines", "0")
    code = 'cat state > result.json; printf "$2" > state; LOG=lines\nprintf "$2" >> $LOG'
    tasks = finished(submit(write("s.sh", code), *SWEEP))
    assert [task["result"] for task in tasks] == [0] * 3 and texts(tasks, "state") == ["1", "5", "7"]
    assert (Path("state").read_text(), Path("lines").read_text()) == ("0", "0157")


def test_a_shell_that_has_changed_its_folder_appends_to_the_projects_file():
    write("logs/lines", "0")
    finished(submit(write("s.sh", 'cd logs; printf "$2" >> lines'), *SWEEP))
    assert Path("logs/lines").read_text() == "0157"


def test_a_file_of_the_project_takes_appended_lines_and_shows_the_users_edit():
    write("table", "0")
    write("steer", "wait")
    code = """
        import time
        print(x, end="", file=open("table", "a"), flush=True)
        while open("steer").read() != "go": time.sleep(0.05)
    """
    name = submit(script("s.py", code), *SWEEP)
    eventually(lambda: Path("table").read_text() == "01")
    write("steer", "go")
    finished(name)
    assert Path("table").read_text() == "0157"


@pytest.mark.parametrize("path", ["weights.dat", "store/weights.dat"])
def test_h5py_is_guarded_like_open(path):
    import h5py

    crowd("store")
    with h5py.File("weights.dat", "w") as file:
        file.attrs["sum"] = 0
    code = f"""
        import h5py
        with h5py.File("{path}", "a") as file:
            file.attrs["sum"] = file.attrs.get("sum", 0) + int(x)
            report(sum=int(file.attrs["sum"]))
    """
    is_used_directly = path.startswith("store")
    name = submit(script("s.py", code), "--sweep=x=1,5", "--max-running=1")
    first, second = finished(name, int(is_used_directly))
    assert first["result"] == {"sum": 1}
    assert "--share" in second["reason"] if is_used_directly else second["result"] == {"sum": 5}


@pytest.mark.parametrize(
    ("option", "folder", "is_stopped"),
    [
        ("workdir", "mnist", True),
        ("to", "my_ckpts", True),
        ("to", "mnist", False),
        ("to", "cache/results", False),
    ],
)
def test_outside_the_project_tasks_share_downloads_and_not_outputs(option, folder, is_stopped, open_folder):
    (open_folder / folder).mkdir(parents=True)
    code = "state = Path(sys.argv[4], 'state')\nreport(w=state.read_text() if state.exists() else state.write_text(x))"
    name = submit(
        script("s.py", code), "--sweep=x=1,5", "--max-running=1", f"--set={option}={open_folder / folder}"
    )
    second = finished(name, int(is_stopped))[1]
    assert "--share" in second["reason"] if is_stopped else second["result"] == {"w": "1"}


@pytest.mark.parametrize("action", ["open(path, 'w').write(x)", "open(path).read()", "os.remove(path)"])
def test_in_a_folder_too_large_to_mirror_a_task_stops_before_it_meets_anothers_file(action):
    crowd("store")
    code = f"""
        path = "store/model"
        try: {action} if os.path.exists(path) else open(path, "w").write(x)
        except BaseException: pass
    """
    name = submit(script("s.py", code), "--sweep=x=1,5", "--max-running=1")
    first, second = finished(name, 1)
    assert (first["state"], second["state"], Path("store/model").read_text()) == ("completed", "failed", "1")
    assert "task 0" in second["reason"] and "--share store/model" in second["reason"]
    jaxhpc("retry", name, "--share", "store/model", "--wait")


def test_a_shared_folder_is_made_and_used_together():
    script(
        "s.py",
        "report(seen=sorted(os.listdir('cache'))); Path('cache', x).touch(); Path('cache/last').write_text(x)",
    )
    found = results(submit("s.py", *SWEEP, "--share=cache"))
    assert [one["seen"] for one in found] == [[], ["1", "last"], ["1", "5", "last"]]
    assert "--no-isolate" in jaxhpc("submit", "s.py", "--share=.", status=2).stderr


def test_one_task_writes_into_the_projects_folders_at_once_and_can_empty_one():
    write("outputs/old", "")
    write("ckpt/old", "")
    code = "import shutil, time\nshutil.rmtree('ckpt', ignore_errors=True); os.makedirs('ckpt')\n"
    code += "Path('outputs/new').touch()\n"
    name = submit(
        script(
            "s.py",
            code + "while os.path.exists('outputs/old'): time.sleep(0.05)\nreport(n=os.listdir('ckpt'))",
        )
    )
    eventually(Path("outputs/new").exists)
    Path("outputs/old").unlink()
    assert results(name) == [{"n": []}] and Path("ckpt/old").exists()


def test_a_rewritten_frozen_file_reaches_the_project_unless_the_user_has_edited_it():
    write("stats.json", "1")
    finished(submit(script("s.py", "Path(__file__).with_name('stats.json').write_text(x)"), "--set=x=2"))
    assert Path("stats.json").read_text() == "2"
    with queue_closed():
        name = submit("s.py", "--set=x=3")
        write("stats.json", "edited")
    (task,) = finished(name)
    assert Path("stats.json").read_text() == "edited" and texts([task], "stats.json") == ["3"]
    assert "stats.json" in task["warnings"][0]


COUNT = """
import time
for path in map(Path, ["steps", "outputs/steps"]):
    path.write_text((path.read_text() if path.exists() else "") + "x")
print(os.getppid(), file=open("supervisor", "w"), flush=True)
while len(path.read_text()) < 4: time.sleep(0.1)
report(steps=open("steps").read() + path.read_text())
"""


def test_a_tasks_files_are_there_after_an_eviction_a_cancel_and_a_kill():
    Path("outputs").mkdir()
    name = submit(script("s.py", COUNT), "--sweep=x=1,2", "--max-running=1")
    jaxhpc("cancel", name, "--task=1")
    folder = Path("runs", name, "tasks/0")

    def has_started(times):
        with suppress(FileNotFoundError):
            return (folder / "steps").read_text() == "x" * times and (folder / "supervisor").is_symlink()

    eventually(lambda: has_started(1))
    jaxhpc("evict", name)
    eventually(lambda: has_started(2))
    jaxhpc("cancel", name)
    assert not links_in("runs") and (folder / "outputs/steps").read_text() == "xx"
    jaxhpc("retry", name, "--task=0")
    eventually(lambda: has_started(3))
    os.kill(int((folder / "supervisor").read_text()), signal.SIGKILL)
    finished(name, 1)
    assert not links_in("runs") and (folder / "steps").read_text() == "xxx"
    jaxhpc("retry", name, "--task=0")
    assert (
        finished(name, 1)[0]["result"] == {"steps": "x" * 8} and Path("outputs/steps").read_text() == "xxxx"
    )


def test_the_ranks_of_a_task_share_one_folder():
    code = "import time\nPath(f'rank-{os.getpid()}').touch()\nwhile len(list(Path().glob('rank-*'))) < 2: time.sleep(0.05)"
    (task,) = finished(submit(script("s.py", code), "--nodes=2"))
    assert len(list(Path(task["folder"]).glob("rank-*"))) == 2 and not links_in("runs")


@pytest.mark.parametrize(
    "words",
    [
        ["--", "python", "s.py", "--out", "{output}/a"],
        ["--", "python", "s.py", "--out", "${JAXHPC_OUTPUT}/a"],
        ["--", "bash", "-c", "python s.py --out {output}/a"],
        ["s.py", "--", "--out", "{output}/a"],
        ["s.py", "--set", "out=$JAXHPC_OUTPUT/a"],
    ],
)
def test_output_is_the_tasks_folder(words):
    script("s.py", "report(out=x)")
    (task,) = finished(submit(*words))
    assert task["result"] == {"out": f"{task['folder']}/a"}


RESUMES = """
SCALE = 1
state = Path(sys.argv[4])
w, start = json.loads(state.read_text()) if state.exists() else (0, 0)
for step in range(start, 100):
    if step == 50 and os.path.exists("crash"):
        state.write_text(json.dumps([w, step])); sys.exit(1)
    w += int(x) * SCALE
report(w=w)
"""


def crashed(state):
    write("crash", "")
    Path("outputs").mkdir()
    finished(name := submit(script("s.py", RESUMES), "--set=x=1", f"--set=y={state}"), 1)
    Path("crash").unlink()
    return name


@pytest.mark.parametrize("state", ["state.pkl", "outputs/ckpt"])
@pytest.mark.parametrize(
    ("change", "choice", "expected"), [("--set=x=5", "--afresh", 500), ("--fresh-code", "--resume", 300)]
)
def test_a_retry_that_changes_the_experiment_must_be_told_what_to_do_with_a_checkpoint(
    state, change, choice, expected
):
    name = crashed(state)
    script("s.py", RESUMES.replace("SCALE = 1", "SCALE = 5"))
    before = sorted(Path("runs", name).rglob("*"))
    refusal = jaxhpc("retry", name, change, status=2).stderr
    assert state in refusal and "--afresh" in refusal and "--resume" in refusal
    assert sorted(Path("runs", name).rglob("*")) == before and status(name)["state"] == "failed"
    jaxhpc("retry", name, change, choice, "--resume" if choice == "--afresh" else "--afresh", status=2)
    jaxhpc("retry", name, change, choice)
    assert results(name) == [{"w": expected}]


def test_another_value_for_a_variable_is_another_experiment_and_a_new_variable_is_not():
    name = crashed("state.pkl")
    write("crash", "")
    jaxhpc("retry", name, "--env=SEED=1", "--wait", status=1)
    assert "--env changes SEED" in jaxhpc("retry", name, "--env=SEED=2", status=2).stderr


def test_a_retry_resumes_if_nothing_has_changed_and_never_from_an_unknown_file_if_something_has():
    name = crashed("state.pkl")
    jaxhpc("retry", name, "--fresh-code", "--set=x=1", "--wait")
    assert not list(Path("runs", name, "tasks").glob("*.before-*"))
    Path("outputs").rmdir()
    jaxhpc("retry", name := crashed("progress"), "--set=x=5")
    assert results(name) == [{"w": 500}] and Path("runs", name, "tasks/0.before-2/progress").exists()


def test_a_result_that_a_run_by_hand_leaves_while_a_task_waits_is_not_the_tasks():
    with queue_closed():
        name = submit(script("s.py", "report(by='task')"))
        write("result.json", '{"by": "hand"}')
    assert results(name) == [{"by": "task"}] and "hand" in Path("result.json").read_text()
