"""Runs and outputs lie on another disk, which is reached through a link, as a cluster's /scratch often is."""

import os
import tempfile
from pathlib import Path

import pytest
from support import crowd, finished, links_in, results, script, submit, write

IN_TURN = ["--sweep=x=1,5", "--max-running=1"]


@pytest.fixture(params=["a link", "JAXHPC_RUNS"])
def runs_elsewhere(request):
    Path("../disk").mkdir()
    Path("../scratch").symlink_to("disk")
    if request.param == "a link":
        Path("runs").symlink_to("../scratch")
    else:
        os.environ["JAXHPC_RUNS"] = os.path.abspath("../scratch")  # noqa: PTH100 (resolve would follow the link)


def test_a_sweep_writes_as_it_does_with_runs_in_the_project(runs_elsewhere):
    write("state", "0"), Path("outputs").mkdir()
    code = """
        Path("runs/board").mkdir(parents=True, exist_ok=True)
        report(state=Path("state").read_text(), board=os.listdir("runs/board"))
        for path in ["state", "runs/board/model"]: Path(path).write_text(x)
        print(x, end="", file=open("outputs/all", "a"))
    """
    tasks = finished(submit(script("s.py", code), *IN_TURN))
    assert [task["result"] for task in tasks] == [{"state": "0", "board": []}] * 2
    for path in ["state", "runs/board/model"]:
        assert [Path(task["folder"], path).read_text() for task in tasks] == ["1", "5"]
    assert Path("outputs/all").read_text() == "15" and not links_in("../disk")


RESUMES = """
    state = Path("PATH")
    if not state.exists():
        state.write_text(x)
    report(x=state.read_text())
"""


@pytest.mark.parametrize(
    "path", ["runs/board/notes", "../scratch/board/notes", "../other/state.npy", "../other/features.npy"]
)
def test_a_task_does_not_resume_from_anothers_file_among_the_runs_or_on_scratch(path):
    crowd("../disk/board"), crowd("../other")
    Path("../scratch").symlink_to("disk"), Path("runs").symlink_to("../scratch")
    code = RESUMES.replace("PATH", path.replace("..", str(Path.cwd().parent)))
    first, second = finished(submit(script("s.py", code), *IN_TURN), 1)
    assert first["result"] == {"x": "1"} and "before it could use" in second["reason"]


@pytest.mark.parametrize("look", ["os.path.exists(path)", "os.access(path, os.F_OK)"])
def test_a_task_does_not_skip_its_work_because_anothers_file_is_there(project, look):
    Path("outputs").mkdir()
    code = f"path = '{project}/outputs/done'\nif not {look}: Path(path).touch(); report(x=x)"
    first, second = finished(submit(script("s.py", code), *IN_TURN), 1)
    assert first["result"] == {"x": "1"} and "--share outputs/done" in second["reason"]


def test_tasks_choose_free_names_in_one_folder_and_add_rows_under_one_header(project):
    Path("outputs").mkdir()
    code = f"""
        folder, table = Path("{project}/outputs"), Path("{project}/runs/all.csv")
        (folder / str(sum(path.is_file() for path in folder.iterdir()))).write_text(x)
        if not table.exists(): table.write_text("x\\n")
        print(x, file=table.open("a"))
    """
    finished(submit(script("s.py", code), *IN_TURN))
    assert [Path(path).read_text() for path in ["outputs/0", "outputs/1", "runs/all.csv"]] == [
        "1",
        "5",
        "x\n1\n5\n",
    ]


def test_a_link_to_a_folder_of_outputs_is_treated_as_that_folder(project):
    write("../scratch/outputs/old/a", "a"), Path("outputs").symlink_to("../scratch/outputs")
    code = f"""
        was_done = os.path.exists("outputs/model")
        for path in ["outputs/model", "outputs/old/" + x]: Path(path).write_text(x)
        print(x, end="", file=open("outputs/all", "a"))
        paths = ["{project}/outputs/model", "{project.parent}/scratch/outputs/model", "outputs/old/a"]
        report(was_done=was_done, read=[Path(path).read_text() for path in paths])
    """
    tasks = finished(submit(script("s.py", code), *IN_TURN))
    assert [task["result"] for task in tasks] == [{"was_done": False, "read": [x, x, "a"]} for x in "15"]
    assert [Path(task["folder"], "outputs/model").read_text() for task in tasks] == ["1", "5"]
    kept = {str(path): path.read_text() for path in Path("outputs").glob("**/*") if path.is_file()}
    assert kept == {"outputs/all": "15", "outputs/old/a": "a", "outputs/old/1": "1", "outputs/old/5": "5"}
    assert not links_in("runs") and not links_in("../scratch")


def test_a_link_to_another_disk_keeps_a_sweeps_files_off_the_disk_of_the_runs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        Path("checkpoints").symlink_to(scratch)
        code = "Path('checkpoints', x).touch(); report(disk=os.stat('checkpoints/' + x).st_dev)"
        assert results(submit(script("s.py", code), *IN_TURN)) == [{"disk": Path(scratch).stat().st_dev}] * 2


def test_tasks_share_a_model_that_one_has_downloaded_or_that_each_copies_to_the_node(project):
    crowd("../models"), write("weights.pt", "w")
    code = f"""
        import shutil, tempfile
        model = Path("{project.parent}/models/model.safetensors")
        if not model.exists():  # as huggingface_hub does with local_dir
            draft = model.parent / ".cache/huggingface/download/0123.incomplete"
            draft.parent.mkdir(parents=True); draft.write_text("m"); shutil.move(draft, model)
        report(read=model.read_text() + open(shutil.copy("weights.pt", "NODE")).read())
    """
    with tempfile.TemporaryDirectory(dir="/var/tmp") as node:
        assert results(submit(script("s.py", code.replace("NODE", node)), *IN_TURN)) == [{"read": "mw"}] * 2


def test_a_task_renames_and_links_files_between_its_folder_and_the_project(project):
    write("a.toml", "0"), write("store/old", "old"), Path("outputs").mkdir()
    code = f"""
        Path("draft").write_text("model"); os.replace("draft", "outputs/model")
        os.mkdir("step"); Path("step/a").write_text("step"); os.rename("step", "outputs/step")
        os.link("store/old", "linked"); os.rename("store/old", "mine")
        Path("{project}/draft").write_text("7"); os.replace("{project}/draft", "{project}/a.toml")
        report(read=[open(path).read() for path in ["outputs/model", "outputs/step/a", "mine", "linked", "a.toml"]])
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as runs:
        assert Path(runs).stat().st_dev != project.stat().st_dev
        os.environ["JAXHPC_RUNS"] = runs
        assert results(submit(script("s.py", code))) == [{"read": ["model", "step", "old", "old", "7"]}]
    assert sorted(os.listdir()) == ["a.toml", "outputs", "s.py", "store"]  # noqa: PTH208
