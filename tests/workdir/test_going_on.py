"""`rerun --resume` goes on in a new run, and `--requeue` takes a script past its time limit."""

import os
import sys
import time
from pathlib import Path

import pytest
from support import (
    eventually,
    finished,
    jaxhpc,
    logs,
    queue_closed,
    results,
    run,
    script,
    status,
    submit,
    write,
)

from jaxhpc.model.verdict import Cause, Verdict
from jaxhpc.node.requeueing import MOST_REQUEUES, reason_not_to_requeue
from jaxhpc.runs.finding import find_run
from jaxhpc.runs.records import Order, Start, read_record
from jaxhpc.workdir.lineage import Lineage

TRAIN = """
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
state = Path(given["--state"])
w, start = json.loads(state.read_text()) if state.exists() else (0, 0)
w += (int(given["--steps"]) - start) * int(given["--rate"])
state.write_text(json.dumps([w, int(given["--steps"])]))
print("to", given["--steps"], file=open("history", "a"))
report(w=w, start=start, history=open("history").read())
"""


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def trained(state, *options):
    Path("outputs").mkdir(exist_ok=True)
    options = options or ["--sweep=rate=1,5"]
    finished(name := submit(script("s.py", TRAIN), "--set=steps=40", f"--set=state={state}", *options))
    return name


@pytest.mark.parametrize("state", ["state.pkl", "outputs/state.pkl", "{output}/state.pkl"])
def test_a_rerun_goes_on_from_the_chosen_task_only_if_asked_and_leaves_the_old_run_as_it_was(state):
    old = trained(state)
    before = contents(f"runs/{old}/tasks")
    jaxhpc("rerun", old, "--task=1", "--set=steps=80", "--resume")
    assert results("last") == [{"w": 400, "start": 40, "history": "to 40\nto 80\n"}]
    assert contents(f"runs/{old}/tasks") == before
    if not state.startswith("outputs"):
        assert "--resume" in jaxhpc("rerun", old, "--task=1", "--set=steps=80").stderr
        assert results("last") == [{"w": 400, "start": 0, "history": "to 80\n"}]


def test_another_experiment_goes_on_from_a_checkpoint_in_the_project_only_if_asked():
    old = trained("outputs/state.pkl", "--set=rate=1")
    assert "outputs/state.pkl in the project" in jaxhpc("rerun", old, "--set=rate=5").stderr
    assert f"The run {old} wrote that with other arguments" in finished("last", 1)[0]["reason"]
    jaxhpc("retry", "last", "--resume")
    assert results("last")[0]["start"] == 40


def test_a_checkpoint_in_the_project_is_for_the_same_experiment_and_for_those_that_ask_for_it():
    def again(*options):
        return submit("s.py", "--set=steps=40", "--set=state=outputs/state.pkl", *options)

    trained("outputs/state.pkl", "--set=rate=1")
    assert results(same := again("--set=rate=1"))[0]["start"] == 40
    assert results(again("--set=rate=2", f"--after={same}"))[0]["start"] == 40
    assert results(again("--set=rate=3", "--set=mode=eval"))[0]["start"] == 40
    for other in [["--sweep=rate=5,6"], ["--set=rate=2", "--env=SEED=1"]]:
        assert all("looks like a checkpoint" in task["reason"] for task in finished(again(*other), 1))
    Path("outputs/state.pkl").unlink()
    assert results(again("--set=rate=5")) == [{"w": 200, "start": 0, "history": "to 40\n"}]


def test_what_one_task_of_a_sweep_put_in_the_project_is_that_tasks():
    Path("outputs").mkdir()
    finished(old := submit(script("s.py", 'Path(f"outputs/model-{x}.pkl").touch()'), "--sweep=rate=1,5"))
    script("s.py", 'Path("outputs/model-5.pkl").read_bytes()')
    assert f"The run {old} wrote" in finished(submit("s.py"), 1)[0]["reason"]
    finished(submit("s.py", "--share=outputs/model-5.pkl"))


def test_a_checkpoint_that_is_saved_at_every_step_is_noted_once():
    Path("outputs").mkdir()
    finished(
        submit(script("s.py", "for step in range(100): Path('outputs/state.pkl').write_text(str(step))"))
    )
    (noted,) = Path("runs").glob(".checkpoints-*/*")
    assert noted.read_bytes().count(b"state.pkl") == 1


def test_threads_that_read_the_list_of_authors_together_miss_no_later_entry(monkeypatch):
    file = str(Path("authors").absolute())
    writer, reader = Lineage(file, "one", "first"), Lineage(file, "another", "second")
    writer.add("/a"), writer.add("/b")
    decode = os.fsdecode

    def decode_after_another_thread(entry):
        monkeypatch.setattr(os, "fsdecode", decode)
        reader.other_author("/a", [])
        return decode(entry)

    monkeypatch.setattr(os, "fsdecode", decode_after_another_thread)
    reader.other_author("/a", [])
    writer.add("/c")
    assert reader.other_author("/c", []) == "first"


def test_a_cache_in_the_project_is_for_every_experiment():
    old = trained("outputs/tokens.pkl", "--set=rate=1")
    assert "stopped" not in jaxhpc("rerun", old, "--set=rate=5").stderr
    assert results("last")[0]["start"] == 40


@pytest.mark.lengthy
def test_another_experiment_does_not_resume_from_orbaxs_folder_in_the_project():
    code = """
        import numpy as np, orbax.checkpoint as ocp
        with ocp.CheckpointManager(Path("outputs").absolute()) as manager:
            if manager.latest_step() is None:
                manager.save(1, args=ocp.args.StandardSave({"w": np.array([int(x)])}))
                manager.wait_until_finished()
            report(w=int(manager.restore(1)["w"][0]))
    """
    Path("outputs").mkdir()
    assert results(submit(script("s.py", code), "--set=rate=1")) == [{"w": 1}]
    assert "looks like a checkpoint" in finished(submit("s.py", "--set=rate=5"), 1)[0]["reason"]


def test_a_rerun_that_fails_is_not_credited_with_the_old_result():
    jaxhpc("rerun", trained("state.pkl"), "--task=0", "--set=steps=many", "--resume")
    assert finished("last", 1)[0]["result"] is None


def test_what_cannot_go_on_is_refused_and_makes_no_run():
    def refusal(*words):
        runs = set(Path("runs").iterdir())
        message = jaxhpc("rerun", *words, "--resume", status=2).stderr
        assert set(Path("runs").iterdir()) == runs
        return message

    assert "--task" in refusal(trained("state.pkl"), "--set=rate=3")
    finished(stateless := submit("--", "true"))
    assert "no checkpoint" in refusal(stateless)
    with queue_closed():
        waiting = submit("--", "true")
        assert "cancel" in refusal(waiting)
    finished(waiting)
    old = trained("outputs/state.pkl", "--set=rate=1")
    run("touch", "--date=tomorrow", "outputs/state.pkl")
    assert "outputs/state.pkl" in refusal(old)


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_checkpointer_goes_on_to_more_steps():
    code = """
        import jaxhpc, numpy as np
        with jaxhpc.Checkpointer() as checkpoints:
            w, start = checkpoints.restore(np.zeros(1))
            for step in range(start, int(x)):
                checkpoints.update(step + 1, w := w + 1)
        report(w=float(w[0]), start=start)
    """
    finished(old := submit(script("s.py", code), "--set=steps=4"))
    jaxhpc("rerun", old, "--set=steps=6", "--resume")
    assert results("last") == [{"w": 6, "start": 4}]


@pytest.mark.lengthy
def test_a_hydra_task_goes_on_from_its_own_output_folder():
    code = """
        import hydra
        @hydra.main(version_base=None)
        def main(config):
            state = Path(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir, "state.pkl")
            state.write_text((state.read_text() if state.exists() else "") + config.word)
            return {"words": state.read_text()}
        main()
    """
    launcher = ["hydra/launcher=jaxhpc", "hydra.launcher.nodes=[1]"]
    run(sys.executable, script("app.py", code), "--multirun", *launcher, "+word=a,b")
    jaxhpc("rerun", "last", "--task=1", "--resume")
    assert results("last") == [{"words": "bb"}]


def test_requeue_signals_a_script_before_its_limit_and_a_polite_exit_is_not_its_end():
    code = """
        import signal, time
        if os.path.exists("state"):
            sys.exit(report(saved=open("state").read()))
        signal.signal(signal.SIGTERM, lambda *_: (Path("state").write_text("yes"), sys.exit(0)))
        time.sleep(600)
    """
    (task,) = finished(submit(script("s.py", code), "--requeue", "--time=6s"))
    assert task["result"] == {"saved": "yes"} and task["starts"] >= 2


def test_requeue_gives_up_on_a_script_that_saves_nothing_and_a_cancel_ends_it():
    (task,) = finished(name := submit("--requeue", "--time=2s", "--", "sleep", "600"), 1)
    assert (task["state"], task["starts"]) == ("failed", 2) and "saved no file" in task["reason"]

    made = find_run(name)
    order, folders = read_record(made.order_file(1), Order), made.task_folders(0)
    start = Start("1", "1", "node", time.time() - 60, Verdict("pending", Cause.REQUEUED))
    write(folders.output / "state", "")
    assert reason_not_to_requeue(folders, order, [start] * (MOST_REQUEUES - 1)) is None
    assert "retry" in reason_not_to_requeue(folders, order, [start] * MOST_REQUEUES)

    name = submit("--requeue", "--time=1h", "--", "bash", "-c", "echo began; sleep 600")
    eventually(lambda: "began" in logs(name))
    jaxhpc("cancel", name)
    assert status(name)["state"] == "cancelled"


def test_going_on_from_a_checkpoint_in_the_project_leaves_it_as_it_was():
    Path("checkpoints").mkdir()
    code = """
        start = max(map(int, os.listdir("checkpoints")), default=0)
        Path("checkpoints", str(start)).unlink(missing_ok=True)
        Path("checkpoints", x).write_text(x); Path("outputs/model.pkl").write_text(x)
        report(start=start)
    """
    Path("outputs").mkdir()
    finished(first := submit(script("s.py", code), "--set=steps=3"))
    for steps in ("10", "5"):
        jaxhpc("rerun", first, f"--set=steps={steps}", "--resume")
        (task,) = finished("last")
        assert (
            task["result"] == {"start": 3} and Path(task["folder"], "outputs/model.pkl").read_text() == steps
        )
    assert [path.read_text() for path in [*Path("checkpoints").iterdir(), *Path("outputs").iterdir()]] == [
        "3",
        "3",
    ]
    jaxhpc("rerun", "last", "--set=steps=7", "--resume")
    assert results("last") == [{"start": 5}]


def test_what_a_resumed_task_pruned_stays_gone_and_a_later_run_reads_its_large_model(project):
    Path("checkpoints").mkdir()
    code = """
        import shutil
        found = sorted(os.listdir("checkpoints"))
        for name in set(found) - {"model"}:
            shutil.rmtree("checkpoints/" + name)
        Path("checkpoints", x).mkdir(); Path("checkpoints", x, "state").touch()
        Path("checkpoints/model").write_text(x + " " * 2**21)
        report(found=found)
    """
    finished(submit(script("s.py", code), "--set=steps=500"))
    for steps, before in [("1000", "500"), ("2000", "1000")]:
        jaxhpc("rerun", "last", f"--set=steps={steps}", "--resume")
        assert results("last") == [{"found": [before, "model"]}]
    script(
        "judge.py",
        f"report(step=int(open('{project}/checkpoints/model').read()), found=os.listdir('checkpoints'))",
    )
    (found,) = results(submit("judge.py", "--after=last"))
    assert found["step"] == 2000 and sorted(found["found"]) == ["2000", "model"]
