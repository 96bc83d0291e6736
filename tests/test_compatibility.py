"""What has been released keeps working. Add to these lists; never take from them."""

import inspect
import json
import os
import shutil
import sys
import tempfile
from operator import attrgetter
from pathlib import Path

import pytest
import typer.main
from support import ROOT, jaxhpc, python, run, status, write, write_notebook

import jaxhpc as package
from jaxhpc.cli import app
from jaxhpc.runs import finding

REQUEST = (
    "--site --gpus --cpus --mem --time --gpu-memory --gpu-type --name --partition --account --qos --image"
)
SWEEP = "--sweep --sweep-file --max-running"
WATCHING = "--stall --profile"
COMMANDS = {
    "init": "",
    "run": "-m --env --all --gpus --set --out --time --batch --sweep --sweep-file",
    "jobfile": f"{REQUEST} -m --env --nodes --set {SWEEP}",
    "submit": f"{REQUEST} --nodes --set {SWEEP} -m --env --after --pack --isolate --share --cache --wait --json {WATCHING} "
    "--input --note --mail --directive --requeue",
    "shell": f"{REQUEST} --nodes --env --task",
    "pull": "--checkpoints --json",
    "watch": "",
    "report": "--out --sort --mean-over",
    "preflight": "-m --gpu --gpus --set --sweep --sweep-file --env --time --mem --json",
    "status": "--json --csv --sort --top --mean-over --all --where",
    "logs": "--task --tail --follow -f --earlier",
    "wait": "--json",
    "cancel": "--task",
    "evict": "--task",
    "clean": "--keep --older-than --yes --json",
    "retry": f"{REQUEST} --nodes --set --task --max-running --cache --fresh-code --afresh --resume --wait --json "
    f"--env --pack --isolate --share {WATCHING} --input",
    "rerun": f"{REQUEST} --nodes --set --task --max-running --cache --after --env --pack --isolate --share --wait --json "
    f"{WATCHING} --input --resume",
    "lab": f"{REQUEST} --attach --json",
    "doctor": "--driver --gpu --capability --write-profile --site --json",
}
# The arguments that go by position or name, and those that go by name alone.
FUNCTIONS = {
    "Checkpointer": ("folder", "every_steps every_seconds keep keep_every keep_best config"),
    "Checkpointer.restore": ("self state", "donate"),
    "Checkpointer.update": ("self step state", "metric"),
    "curves": ("runs", ""),
    "executor": (
        "site",
        "folder gpus nodes cpus mem time gpu_memory gpu_type name max_running max_num_timeout partition account qos image "
        "inputs isolate share after env pack cache stall profile note mail directive requeue",
    ),
    "initialize": ("gpus", "timeout if_fewer"),
    "load": ("path like step", ""),
    "log": ("step", ""),
    "measure": ("fn", "repeats seconds"),
    "preflight": ("fn", "gpu gpus"),
    "results": ("runs", ""),
    "ops.gmres": ("A b", "rtol atol restart maxiter"),
    "ops.nonzero": ("x", "size fill_value"),
    "ops.nufft1": ("modes strengths points", "mesh iflag eps"),
    "ops.nufft2": ("grid points", "mesh iflag eps"),
    "ops.top_k": ("x k", ""),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_options(name):
    command = typer.main.get_command(app).commands[name]
    assert set(COMMANDS[name].split()) <= {
        option for parameter in command.params for option in parameter.opts
    }


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_the_calls_that_it_took(name):
    signature = inspect.signature(attrgetter(name)(package))
    placed, named = map(str.split, FUNCTIONS[name])
    assert list(signature.parameters)[: len(placed)] == placed
    signature.bind(*placed, **dict.fromkeys(named))


def test_a_kernel_that_the_first_release_registered_starts_and_runs_a_cell():
    command = [sys.executable, "-m", "jaxhpc.node.kernel", "-f", "{connection_file}"]
    write(
        "data/kernels/old/kernel.json",
        json.dumps({"argv": command, "display_name": "old", "language": "python"}),
    )
    write_notebook("a.ipynb", "print(6 * 7)")
    options = ["--execute", "--to=markdown", "--stdout", "--ExecutePreprocessor.kernel_name=old"]
    assert "42" in run("jupyter", "nbconvert", *options, "a.ipynb", env={"JUPYTER_PATH": "data"}).stdout


@pytest.fixture
def stored_run():
    return as_if_made_here("run", "invert-20261225-063046")


def as_if_made_here(stored, name):
    shutil.copytree(ROOT / "tests/stored" / stored, folder := Path("runs", name))
    for path in [folder / "run.json", *folder.glob("job.*")]:
        text = path.read_text().replace("/home/user/project", str(Path.cwd()))
        path.write_text(text.replace("/home/user/env/bin/python", sys.executable))
    return folder


def test_a_run_folder_of_format_1_opens_whole(stored_run):
    found = status("invert")
    assert {"run", "folder", "state", "tasks"} <= found.keys()
    good, bad = found["tasks"]
    assert (good["state"], good["parameters"], good["result"]) == ("completed", {"n": "2"}, {"inverse": 0.5})
    assert (good["task"], good["job"], good["folder"]) == (
        0,
        "818024707831_0",
        str(stored_run.absolute() / "tasks/0"),
    )
    assert good["seconds"] > 0 and good["peak_memory_mb"] > 0
    assert (bad["state"], bad["exit_code"]) == ("failed", 1) and "ZeroDivisionError" in bad["reason"]
    assert "ZeroDivisionError" in jaxhpc("logs", "invert", "--task", "1").stdout
    assert jaxhpc("status", "invert", "--csv").stdout.startswith(
        "task,state,n,inverse,seconds,peak_memory_mb\n"
    )


def test_it_can_be_retried_with_todays_code(stored_run):
    write("invert.py", "")
    jaxhpc("retry", "invert", "--fresh-code", "--wait")


def test_it_can_be_rerun_from_its_frozen_code(stored_run):
    write("invert.py", "raise SystemExit(1)")
    (task,) = json.loads(jaxhpc("rerun", "invert", "--task=0", "--set=n=4", "--wait", "--json").stdout)[
        "tasks"
    ]
    assert task["result"] == {"inverse": 0.25}


def test_a_retry_leaves_the_records_of_format_1_as_they_are(stored_run):
    before = {path: path.read_bytes() for path in stored_run.rglob("*.json")}
    first = status("invert")["tasks"][0]
    jaxhpc("retry", "invert", "--mem", "1G", "--wait", status=1)
    good, bad = status("invert")["tasks"]
    assert good == first and (bad["attempts"], bad["starts"]) == (2, 2)
    assert {path: path.read_bytes() for path in before} == before
    assert jaxhpc("logs", "invert", "--task", "1", "--earlier").stdout.count("ZeroDivisionError") == 2


@pytest.mark.parametrize("how", ["alone", "with its run"])
def test_a_task_that_was_cancelled_in_format_1_stays_so(stored_run, how):
    (stored_run / "outcomes/1.json").unlink()
    if how == "alone":
        (stored_run / "outcomes/1.cancelled-1").touch()
    else:
        record = stored_run / "submissions/1.json"
        record.write_text(record.read_text().replace('"cancelled": false', '"cancelled": true'))
    assert [task["state"] for task in status("invert")["tasks"]] == ["completed", "cancelled"]


def test_a_run_folder_of_format_2_opens_whole_and_can_be_retried():
    as_if_made_here("run-2", "invert-20261226-175012")
    good, bad = status("invert")["tasks"]
    assert (good["state"], good["parameters"], good["result"]) == ("completed", {"n": "2"}, {"inverse": 0.5})
    assert (bad["state"], bad["attempts"], bad["starts"]) == ("failed", 2, 2) and "ZeroDivision" in bad[
        "reason"
    ]
    write("invert.py", "")
    assert "8G of memory" in jaxhpc("retry", "invert", "--fresh-code", "--wait").stdout


def test_a_run_from_a_pool_with_no_shared_disk_opens_whole():
    folder = as_if_made_here("run-2-sent", "fit-20261229-021706")
    found = [(task["state"], task["parameters"], task["result"]) for task in status("fit")["tasks"]]
    assert found == [
        ("completed", {"rate": "0.1"}, {"loss": 0.1035}),
        ("completed", {"rate": "0.2"}, {"loss": 0.0009}),
    ]
    assert jaxhpc("logs", "fit", "--task=1").stdout.endswith("done\n")
    jaxhpc("report", "fit")
    assert "<h3>loss</h3>" in (folder / "report.html").read_text()  # the curves of its logged values


def test_a_laptop_finds_its_remote_run_and_opens_the_copy_that_it_pulled():
    shutil.copytree(ROOT / "tests/stored/laptop", "runs")
    name = "fit-20261229-021729"
    assert [row["loss"] for row in package.results(name)] == [0.1035, 0.0009]
    assert status(f"runs/{name}")["state"] == "completed"
    address = finding.address_of(name)
    assert (address.host, address.folder) == ("cluster", "~/projects/waves")


def test_a_call_that_was_stored_with_its_script_runs():
    code = "import pathlib; from jaxhpc.node import packed_call\n"
    code += f"file = pathlib.Path({str(ROOT / 'tests/stored/function-2/calls/0.pkl')!r})\n"
    code += "print(packed_call.load(file, is_resumed=False)[0].result())"
    assert python(code).stdout == "42\n"


def test_a_pickled_hydra_multirun_is_migrated_for_a_retry_and_a_rerun():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chdir(folder)
        shutil.unpack_archive(ROOT / "tests/stored/hydra-2.tar.gz", filter="data")
        assert len(folder) == len("/home/user/waves")  # a pickle states the length of each text
        for file in filter(Path.is_file, Path().rglob("*")):
            file.write_bytes(file.read_bytes().replace(b"/home/user/waves", folder.encode()))
        write("conf/large.yaml", "scale: 99")
        old, before = status("app")["run"], status("app")["tasks"][0]
        jaxhpc("retry", old, "--env=FIXED=1", "--resume", "--wait")
        first, second = status(old)["tasks"]
        assert first == before and second["result"] == {"product": 60, "resumed": True}
        jaxhpc("rerun", old, "--task=1", "--wait")
        assert status("last")["tasks"][0]["result"] == {"product": 60, "resumed": False}


def test_a_stored_profile_reads_the_same():
    text = jaxhpc("jobfile", write("s.py", ""), "--site", ROOT / "tests/stored/site.toml").stdout
    directives = {line.removeprefix("#SBATCH --") for line in text.splitlines() if line.startswith("#SBATCH")}
    assert directives >= {
        "partition=gpu", "account=physics", "qos=long", 'constraint="avx2&nvlink"', "gres=gpu:a100:1",
        "cpus-per-task=4", "time=04:00:00", "mail-type=FAIL", "exclusive",
    }  # fmt: skip
    assert "--mem" not in text and "module load python" in text
    assert " apptainer exec --nv image.sif /opt/env/bin/python -m jaxhpc run s.py" in text
