"""A checkpoint resumes by itself in the experiment that made it, and in another only when that is asked for."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import sample_work
from checkpointing import every_kind, kept, on_disk, restore, save
from support import ROOT, finished, jaxhpc, logs, python, run, submit, write, write_notebook

from jaxhpc import executor, load
from jaxhpc.checkpoints import settings

pytestmark = pytest.mark.lengthy

# The weight is rate x scale x 100 steps.
TRAIN = '''\
"""Trains."""
import argparse, importlib, json, os, pathlib, sys, time, jaxhpc, model
parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=1)
parser.add_argument("--folder")
options, sys.argv[1:] = parser.parse_known_args()
with jaxhpc.Checkpointer(options.folder, every_steps=50) as checkpoints:
    w, start = checkpoints.restore(0.0)
    for step in range(start, 100):
        lazy = importlib.import_module("parts.lazy")
        if step == 60 and os.path.exists(os.environ["CRASH"]):
            while not (checkpoints.folder / "50").exists():
                time.sleep(0.05)
            raise RuntimeError("crash")
        w += options.rate * model.SCALE * lazy.SCALE
        checkpoints.update(step + 1, w)
print(result := json.dumps({"w": w, "start": start}))
pathlib.Path(os.environ.get("JAXHPC_OUTPUT", "."), "result.json").write_text(result)
'''


@pytest.fixture
def crash():
    """The project, and the file that makes it fail at step 60."""
    write("train.py", TRAIN)
    write("model.py", "SCALE = 1\n")
    write("parts/lazy.py", "SCALE = 1\n")
    os.environ.update(CRASH=str(Path("crash").absolute()), PYTHONDONTWRITEBYTECODE="1")
    return write("crash", "")


def train(*arguments, script="train.py", status=0, **env):
    done = run(sys.executable, script, *arguments, status=status, env=env)
    return done.stderr if status else json.loads(done.stdout.splitlines()[-1])


def refusal(*arguments, **options):
    """What differs. Nothing may have changed."""
    before = on_disk()
    message = train(*arguments, status=1, **options)
    assert on_disk() == before and "settings: " in message
    return message.rpartition("settings: ")[2].partition(". To start from step 0")[0]


def edit(path, old, new):
    write(path, Path(path).read_text().replace(old, new))


def test_other_arguments_by_hand_resume_only_when_asked(crash):
    train("--rate", "1", status=1)
    crash.unlink()
    message = train("--rate", "5", status=1)
    assert f"move {Path.cwd()}/checkpoints away" in message and "JAXHPC_RESUME=1" in message
    assert refusal("--rate", "5") == '--rate was "1", and is now "5"'
    assert train("--rate", "5", JAXHPC_RESUME="1") == {"w": 300, "start": 50}
    assert train("--rate=5") == {"w": 300, "start": 100}
    assert refusal("--rate", "1") == '--rate was "5", and is now "1"'


def test_other_code_is_refused_even_if_it_is_imported_later(crash):
    train(status=1)
    edit("train.py", "w +=", "w -=")
    edit("model.py", "1", "5")
    edit("parts/lazy.py", "1", "5")
    assert set(refusal().split("; ")) == {
        f"the {name} has changed" for name in ("main program", "module model", "module parts.lazy")
    }


def test_comments_other_files_and_a_moved_project_change_nothing(crash, monkeypatch):
    write("plot.py", "")
    train("--data", Path("data").absolute(), "--rate", "2", status=1)
    crash.unlink()
    edit("train.py", '"""Trains."""', '"""Trains well."""\n\n# A remark')
    write("model.py", "SCALE = (\n    1  # not more\n)\n")
    write("plot.py", "import sys")
    monkeypatch.chdir(shutil.copytree(".", Path.cwd().with_name(f"{Path.cwd().name}-moved")))
    assert train("--rate", "2", "--data", Path("data").absolute()) == {"w": 200, "start": 50}


def test_a_config_file_that_is_named_counts_and_an_output_does_not(crash):
    crash.unlink()
    write(
        "model.py", "SCALE = len(open('model.toml').read(1))\nopen('config.json', 'w').write(str(id(SCALE)))"
    )
    arguments = ["--use", write("wide.yaml", "width: 1"), "--out", write("scores.yaml", "a: 1")]
    write("model.toml", "depth = 1")
    train(*arguments)
    write("wide.yaml", "# Remark\nwidth: 1  # another\n"), write("scores.yaml", "a: 2")
    assert train(*arguments)["start"] == 100
    write("wide.yaml", "width: 2"), write("model.toml", "depth = 2")
    message = train(*arguments, status=1)
    assert "settings: the file model.toml has changed; the file wide.yaml in --use has changed." in message


def test_a_config_of_any_name_counts_and_a_file_that_training_writes_does_not(crash):
    crash.unlink()
    write("model.py", "SCALE = len(open('exp1.yaml').read(1)); HISTORY = 'history.json'")
    write("parts/lazy.py", "import model, time; SCALE = 1; open(model.HISTORY, 'w').write(str(time.time()))")
    write("history.json", "[]"), write("exp1.yaml", "a: 1"), write("small.json", "1")
    train("--model=small.json")
    write("exp1.yaml", "a: 2"), write("small.json", "2")
    message = train("--model=small.json", status=1)
    assert "settings: the file exp1.yaml has changed; the file small.json in --model has changed." in message


def test_a_block_that_only_restores_reads_any_experiment(crash):
    train(status=1)
    reader = "import jaxhpc\nwith jaxhpc.Checkpointer() as c:\n    w, step = c.restore(0.0)\n"
    assert train(script=write("read.py", reader + "print(w)")) == 50
    trainer = "class Loop:\n    def run(self):\n        c.update(51, 0.0)\n" + reader + "    Loop().run()"
    assert refusal(script=write("read.py", trainer)) == "the main program has changed"


def test_a_retry_resumes_by_itself_and_another_submit_to_the_same_folder_does_not(crash):
    folder = ["--set", f"folder={Path('shared').absolute()}"]
    finished(first := submit("train.py", "--set", "rate=1", *folder), 1)
    crash.unlink()
    (task,) = finished(submit("train.py", "--set", "rate=5", *folder), 1)
    assert '--rate was "1", and is now "5"' in task["reason"] and "retry --resume" in task["reason"]
    edit("model.py", "1", "5")
    assert "model has changed" in finished(submit("train.py", "--set", "rate=1", *folder), 1)[0]["reason"]
    jaxhpc("retry", first)
    assert finished(first)[0]["result"] == {"w": 100, "start": 50}
    edit("model.py", "5", "1"), write("plot.py", "")
    assert finished(submit("train.py", *folder, "--set", "rate=1"))[0]["result"] == {"w": 100, "start": 100}


def test_a_retry_resumes_though_its_shell_script_makes_up_arguments(crash):
    script = write("go.sh", 'python train.py --name "$(date +%N)" --port $RANDOM')
    finished(name := submit(script), 1)
    crash.unlink()
    jaxhpc("retry", name)
    assert finished(name)[0]["result"] == {"w": 100, "start": 50}


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("crashes", [False, True])
def test_a_shell_script_that_trains_twice_in_one_folder_is_refused_in_a_retry_too(crash, crashes):
    if not crashes:
        crash.unlink()
    finished(name := submit(write("go.sh", "python train.py --rate 1; python train.py --rate 5")), 1)
    assert '--rate was "1", and is now "5"' in logs(name)
    crash.unlink(missing_ok=True)
    jaxhpc("retry", name)
    assert '--rate was "1", and is now "5"' in finished(name, 1)[0]["reason"]


@pytest.mark.slow
def test_in_a_job_file_of_ones_own_a_requeue_and_a_new_job_resume_and_another_step_does_not(crash):
    def job(number, restarts=0, step=0):
        places = {"JOB_ID": number, "RESTART_COUNT": restarts, "STEP_ID": step}
        return {f"SLURM_{name}": str(value) for name, value in places.items()} | {"TMPDIR": f"/tmp/x{number}"}

    train("--folder=c", "--port", "1", "--log", "/tmp/x71/a_71.txt", status=1, **job(71))
    crash.unlink()
    assert refusal("--folder=c", "--port", "2", "--log", "/tmp/x71/a_71.txt", **job(71, step=1)).startswith(
        "--port"
    )
    assert (
        train("--folder=c", "--port", "2", "--log", "/tmp/x71/a_71.txt", **job(71, restarts=1))["start"] == 50
    )
    assert train("--folder=c", "--port", "2", "--log", "/tmp/x72/a_72.txt", **job(72))["start"] == 100


@pytest.mark.slow
def test_a_task_resumes_in_a_moved_run_folder_and_not_with_other_parameters(crash):
    def start(output, parameters, **options):
        variables = {"JAXHPC_OUTPUT": str(Path(output).absolute()), "JAXHPC_ARGUMENTS": parameters}
        return train("--out", variables["JAXHPC_OUTPUT"], **variables, **options)

    start("runs/a/tasks/0", "env SEED=1", status=1)
    crash.unlink()
    Path("runs/a").rename("runs/b")
    message = start("runs/b/tasks/0", "env SEED=2", status=1)
    assert 'SEED was "1", and is now "2"' in message and "retry --afresh" in message
    assert start("runs/b/tasks/0", "env SEED=1") == {"w": 100, "start": 50}


@pytest.mark.slow
def test_every_rank_follows_the_first(crash):
    ranked = TRAIN.replace("parser = ", "jaxhpc.initialize()\nparser = ", 1)
    write("train.py", ranked.replace("sys.argv[1:] =", "_ ="))
    words = ["--nodes", "2", "--", "sh", "-c", 'exec python train.py --pid $$ --folder "$0" --rate "$1"']
    finished(name := submit(*words, Path("shared").absolute(), "1"), 1)
    crash.unlink()
    reason = finished(submit(*words, Path("shared").absolute(), "5"), 1)[0]["reason"]
    assert 'shared 1", and is now' in reason and 'shared 5"' in reason
    jaxhpc("retry", name)
    assert finished(name)[0]["result"] == {"w": 100, "start": 50}


def test_every_rank_raises_if_one_cannot_save_the_last_step():
    code = """
import jax, jaxhpc, pytest
jaxhpc.initialize()
with pytest.raises(jaxhpc.JaxhpcError, match="donated"), jaxhpc.Checkpointer() as checkpoints:
    checkpoints.update(1, state := jax.numpy.zeros(3))
    if jax.process_index() == 1:
        state.delete()
"""
    finished(submit(write("s.py", code), "--nodes", "2"))


HYDRA = """\
import hydra, jaxhpc

@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    with jaxhpc.Checkpointer() as checkpoints:
        _, start = checkpoints.restore(0.0)
        checkpoints.update(start + 1, 0.0)
    print(start)

main()
"""


def test_hydras_overrides_and_chosen_configs_count_and_its_own_options_do_not():
    write("train.py", HYDRA), write("conf/config.yaml", "defaults: [optim: adam, _self_]\nseed: 0")
    write("conf/optim/adam.yaml", "rate: 1"), write("conf/optim/sgd.yaml", "rate: 1")
    assert train("seed=1", "+steps=2") == 0
    write("conf/optim/sgd.yaml", "rate: 2")
    assert train("+steps=2", "seed=1", "hydra.run.dir=elsewhere") == 1
    write("conf/optim/adam.yaml", "rate: 2")
    assert 'seed was "1", and is now "2"; the config optim/adam has changed.' in train(
        "seed=2", "+steps=2", status=1
    )


def test_an_executors_function_resumes_only_with_the_same_arguments(use_cluster):
    use_cluster("local")
    folder = str(Path("shared").absolute())
    assert executor().submit(sample_work.takes_a_step, folder, {"rate": 1}).result() == 1
    assert executor().submit(sample_work.takes_a_step, folder, {"rate": 1}).result() == 2
    with pytest.raises(Exception, match=r'argument 2\.rate was "1", and is now "5"'):
        executor().submit(sample_work.takes_a_step, folder, {"rate": 5}).result()


IN_ONE_PROCESS = """\
import jaxhpc, pytest

def train(folder, rate, steps=3):
    with jaxhpc.Checkpointer(folder) as checkpoints:
        w, start = checkpoints.restore(0.0)
        for step in range(start, steps):
            checkpoints.update(step + 1, w := w + rate)
    return w

for folder in (None, "named"):
    assert train(folder, 1) == train(folder, 1) == 3
    for _ in range(2):
        with pytest.raises(ValueError, match='rate was "1", and is now "5"'):
            train(folder, 5)
train("stages", 1, steps=3)
assert train("stages", 1, steps=5) == 5

with pytest.raises(ValueError, match='scale was "1", and is now "5"'):
    for scale in (1, 5):
        train("loop", 1)
"""


def test_a_second_training_in_one_process_is_refused_and_a_further_stage_is_not():
    for _ in range(2):
        run(sys.executable, write("s.py", IN_ONE_PROCESS))


def test_looking_at_the_callers_values_keeps_no_array_alive():
    code = """
import jax, jaxhpc
def train(state):
    with jaxhpc.Checkpointer() as checkpoints:
        state = None
        assert not jax.live_arrays()
def with_own_locals(rate):
    options = locals()
    with jaxhpc.Checkpointer():
        assert options["rate"] == 1
train(jax.numpy.zeros(9)), with_own_locals(1)
"""
    python(code)


CELL = """\
with jaxhpc.Checkpointer(FOLDER) as checkpoints:
    w, start = checkpoints.restore(w)
    for step in range(start, 4):
        checkpoints.update(step + 1, w := advance(w))
print(w, time.time() - began > 0)
"""
DEFINITIONS = """\
import time, jaxhpc
w, began, x = 0.0, time.time(), 1
options = {}
def advance(x):
    return x + rate * options.get("scale", 1)
"""


@pytest.mark.sampled
@pytest.mark.parametrize("folder", ["", "'named'"])
def test_a_notebooks_cells_may_run_again_and_may_not_change(folder):
    cell = CELL.replace("FOLDER", folder)
    stopped = cell.replace("advance(w))", "advance(w))\n        assert step < 9")
    again = ["rate = 1", DEFINITIONS, cell, cell, "x = 2", cell, DEFINITIONS, "# Remark\n" + cell]
    changed = [
        "rate = 5",
        cell,
        "rate = 1",
        "options['scale'] = 5",
        cell,
        DEFINITIONS,
        stopped,
        stopped,
        cell,
    ]
    for _ in range(2):  # the second time in a new kernel
        write_notebook("a.ipynb", *again, *changed)
        run("jupyter", "nbconvert", "--execute", "--allow-errors", "--inplace", "a.ipynb")
        cells = json.loads(Path("a.ipynb").read_text())["cells"]
        errors = [out["evalue"] for cell in cells for out in cell["outputs"] if "evalue" in out]
        causes = ["`rate` has changed", "`options` has changed", *["cell that trains has changed"] * 2]
        assert len(errors) == 4 and all(map(str.__contains__, errors, causes)), errors
        assert "4.0 True" in "".join(cells[-1]["outputs"][-1]["text"])


@pytest.mark.slow
def test_a_config_that_is_edited_while_a_kernel_lives_counts():
    cell = CELL.replace("FOLDER", "")
    edits = [f"%%writefile config.yaml\n{rate}" for rate in (1, 5)]
    read = "rate = float(open('config.yaml').read())"
    write_notebook("a.ipynb", DEFINITIONS, edits[0], read, cell, edits[1], read, cell)
    done = run("jupyter", "nbconvert", "--execute", "--inplace", "a.ipynb", status=1)
    assert "the file config.yaml has changed" in done.stderr


@pytest.mark.slow
def test_a_submitted_notebook_is_refused_under_other_parameters():
    cell = CELL.replace("FOLDER", repr(str(Path("shared").absolute())))
    notebook = write_notebook("a.ipynb", DEFINITIONS, cell, parameters="rate = 1")
    finished(submit(notebook, "--set", "rate=2"))
    finished(submit(notebook, "--set", "rate=2"))
    assert '--rate was "2", and is now "5"' in finished(submit(notebook, "--set", "rate=5"), 1)[0]["reason"]


def test_other_settings_resume_when_asked_and_a_mistyped_request_is_refused():
    save([1.0], config={"rate": 1})
    os.environ["JAXHPC_RESUME"] = "maybe"
    with pytest.raises(ValueError, match="JAXHPC_RESUME is 'maybe'"):
        restore(0.0, config={"rate": 5})
    os.environ["JAXHPC_RESUME"] = "1"
    save([2.0], config={"rate": 5})
    del os.environ["JAXHPC_RESUME"]
    assert restore(0.0, config={"rate": 5}) == (2.0, 2)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("typed", "resumes"),
    [("--rate 1", True), ("--rate 5", False), ("python a.py rate=1", True), ("python a.py rate=5", False)],
)
def test_the_arguments_that_an_older_folder_noted_are_evidence(typed, resumes):
    shutil.copytree(ROOT / "tests/stored/checkpoints-2", "c")
    write("c/arguments.txt", "--rate 1")
    os.environ["JAXHPC_ARGUMENTS"] = typed
    if resumes:
        save([every_kind(6)])
    else:
        with pytest.raises(ValueError, match='--rate was "1", and is now "5"'):
            save([every_kind(6)])
    assert kept() == [1, 2][: 1 + resumes]


def test_a_stored_record_of_an_experiment_is_understood():
    shutil.copytree(ROOT / "tests/stored/checkpoints-with-experiment", ".", dirs_exist_ok=True)
    assert refusal("--rate", "5") == '--rate was "1", and is now "5"'
    assert train("--rate", "1") == 2
    assert kept() == [2, 3] and load("c", step=2) == 2


def test_a_secret_on_the_command_line_is_not_stored(crash):
    train("--api-key", "hunter2", "--name", os.fsdecode(b"\xff"), status=1)
    assert not any(b"hunter2" in content for _, content in on_disk("checkpoints").values() if content)
    assert refusal("--api-key", "hunter3", "--name", os.fsdecode(b"\xff")).startswith("--api-key was")


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("--a 1 --b 2", "--b=2 --a 1", True),
        ("a=1 +b.c=2", "+b.c=2 a=1", True),
        ("--a -1e-3", "--a=-1e-3", True),
        ("1 2", "2 1", False),
        ("--a 1 --a 2", "--a 2 --a 1", False),
        ("--a -1", "--a -2", False),
        ("--fast", "", False),
        ("-v", "-v -v", False),
    ],
)
def test_which_command_lines_are_the_same(first, second, same):
    assert (settings.by_option(first.split()) == settings.by_option(second.split())) == same
