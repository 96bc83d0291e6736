import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from support import jaxhpc, write

from jaxhpc.errors import BadInput
from jaxhpc.schedulers import scheduler_named
from jaxhpc.schedulers.job import Job, Request
from jaxhpc.submission.sites import find_site

LAB = """\
scheduler = "slurm"
partition = "gpu"
account = 1234
gpu_request = "gres"
setup = ["module load cuda"]
prefix = "apptainer exec --nv 'my image.sif'"
drop = ["--mem"]

[add]
mail-type = "FAIL"
exclusive = true

[defaults]
time = "2h"
"""


def test_a_profile_shapes_the_job_file():
    write("lab.toml", LAB)
    write("s.py", "")
    text = jaxhpc("jobfile", "s.py", "--site", "lab.toml", "--gpus", "2").stdout
    for option in [
        "partition=gpu",
        "account=1234",
        "gres=gpu:2",
        "mail-type=FAIL",
        "exclusive",
        "time=02:00:00",
    ]:
        assert f"#SBATCH --{option}\n" in text
    assert "--mem" not in text and "eval 'module load cuda' ||" in text
    assert "exec apptainer exec --nv 'my image.sif' python -m jaxhpc run s.py --gpus 2" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_profile_saved_on_windows_reads_the_same(encoding):
    clean = find_site(write("lab.toml", "# é\n" + LAB))
    Path("lab.toml").write_bytes(("# é\n" + LAB).replace("\n", "\r\n").encode(encoding))
    assert find_site("lab.toml") == clean


def test_a_profile_builds_on_a_built_in_site():
    site = find_site(write("lab.toml", 'base = "orangegrid"\naccount = "physics"'))
    assert (site.scheduler, site.gpu_request, site.account) == ("htcondor", "+request_gpus", "physics")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('scheduler = "slurm"\npartiton = "a"', "Did you mean 'partition'"),
        ('scheduler = "slrum"', "Did you mean 'slurm'"),
        ('partition = "a"', "names no scheduler"),
        ("scheduler = slurm", "line 1"),
        ('scheduler = "slurm"\ngpu_request = "request_gpus"', "gpu_request cannot be"),
        ('scheduler = "htcondor"\npartition = "a"', "no partition"),
        ('scheduler = "slurm"\n[defaults]\nmem = 8', "no unit"),
        ('scheduler = "slurm"\n[add]\nsetup = "x"', "Move it above"),
        ('scheduler = "slurm"\nsetup = true', "must be text"),
    ],
)
def test_a_wrong_profile_names_its_cause(text, message):
    with pytest.raises(BadInput, match=message):
        find_site(write("lab.toml", text))


@pytest.mark.parametrize(
    ("scheduler", "good", "mistyped", "meant"),
    [
        ("slurm", "--cpus_per_task", "memory", "mem"),
        ("htcondor", "GetEnv", "request-memory", "request_memory"),
    ],
)
def test_a_mistyped_drop_is_warned_of(scheduler, good, mistyped, meant, capsys):
    find_site(write("lab.toml", f'scheduler = "{scheduler}"\ndrop = ["{good}", "{mistyped}"]'))
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"drop has {mistyped!r}" in warning and warning.endswith(f"Did you mean {meant!r}?")


@pytest.mark.parametrize(
    ("name", "gpu_requests", "line"),
    [
        ("slurm", ["gpus-per-node", "gres", "gpus"], r"(?m)^#SBATCH --([\w-]+)"),
        ("htcondor", ["+request_gpus"], r"(?m)^(?!conda|env_dir|inactive)(\S+) = "),
    ],
)
def test_a_scheduler_lists_the_directives_that_it_writes(name, gpu_requests, line):
    scheduler, written = scheduler_named(name), set()
    site = replace(find_site(name), partition="p", account="a", qos="q", requirements="r")
    job = Job(
        "all", ["s.py"], Request(1, 2, 1, 1024, 60, 1024, "a100"), site, ["out"], ["events"], folder=Path("here"),
        errors=["err"], array=2, max_running=1, after="1", excluded_nodes=["n"], supervised=True,
    )  # fmt: skip
    for form in gpu_requests:
        for python in (None, "python"):
            text = scheduler.render(replace(job, python=python, site=replace(site, gpu_request=form)))
            written |= set(re.findall(line, text))
    assert written == set(scheduler.DIRECTIVES)


def test_the_site_is_detected(tmp_path):
    os.environ["PATH"] = str(tmp_path)
    assert find_site(None).name == "local"
    for tool, site in [("condor_submit", "htcondor"), ("sbatch", "slurm")]:
        write(tool, "").chmod(0o755)
        write("sinfo", f"#!/bin/sh\nexit {int(site != 'slurm')}").chmod(0o755)
        assert find_site(None).name == site
    write("jaxhpc.toml", LAB)
    assert find_site(None).partition == "gpu"
    os.environ["JAXHPC_SITE"] = "orangegrid"
    assert find_site(None).name == "orangegrid"


def test_a_projects_profile_is_found_from_a_folder_inside_it():
    write("jaxhpc.toml", 'scheduler = "slurm"\npartition = "ours"')
    folder = write("notebooks/s.py", "").parent
    assert "--partition=ours" in jaxhpc("jobfile", "s.py", cwd=folder).stdout
