import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    AWKWARD,
    eventually,
    in_this_process,
    jaxhpc,
    process_exists,
    record_of,
    write,
    write_notebook,
)

COUNT_DEVICES = "import jaxhpc; jaxhpc.initialize(gpus=2); import jax; print('devices:', jax.device_count())"


def test_a_notebook_leaves_a_report_that_names_the_hardware():
    write_notebook("a.ipynb", COUNT_DEVICES, "print('n is', n)", parameters="n = 1", jaxhpc={"gpus": 2})
    done = jaxhpc("run", "a.ipynb", "--out", "out", "--set", "n=5")
    assert "devices: 2" in done.stdout and "n is 5" in done.stdout and "[4/4]" in done.stdout
    page = Path("out/a.html").read_text()
    for text in ["No GPU was used", "2 simulated GPUs", os.uname().nodename, "jaxlib 0.", "n is 5"]:
        assert text in page
    assert 'href="./a.html"' in Path("out/index.html").read_text()
    assert record_of("out/a.ipynb")["error"] is None


def test_gpus_on_the_command_line_come_before_the_notebooks():
    write_notebook("a.ipynb", COUNT_DEVICES, jaxhpc={"gpus": 2})
    assert "devices: 3" in jaxhpc("run", "a.ipynb", "--gpus", "3").stdout
    printed = jaxhpc("run", "a.ipynb", "--gpus", "1").stdout
    assert (
        "devices: 1" in printed and "the code asks for 2 GPUs" in printed and "again with --gpus 2" in printed
    )


@pytest.mark.parametrize(
    ("failure", "message"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(9)", "kernel")]
)
def test_a_failed_cell_keeps_the_partial_notebook_and_the_rest_still_run(failure, message):
    write_notebook("bad.ipynb", "print('before', 'it')", failure, "print('after', 'it')")
    write_notebook("good.ipynb", "pass")
    done = jaxhpc("run", "bad.ipynb", "good.ipynb", "--out", "out", status=1)
    assert message in done.stderr and "Cell 2 of 3" in done.stderr
    partial = Path("out/bad.ipynb").read_text()
    assert "before it" in partial and "after it" not in partial
    assert "did not finish" in Path("out/bad.html").read_text()
    index = Path("out/index.html").read_text()
    assert index.count(">failed<") == index.count(">completed<") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_keeps_the_partial_notebook_and_leaves_no_kernel(number):
    write_notebook(
        "a.ipynb",
        "print('be' + 'gun')",
        "import os, time; print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(200)",
    )
    with subprocess.Popen([sys.executable, "-m", "jaxhpc", "run", "a.ipynb", "--out", "out"]) as process:
        kernel = eventually(lambda: Path("pid").exists() and Path("pid").read_text().strip())
        process.send_signal(number)
        assert process.wait(60) != 0
    assert "begun" in Path("out/a.html").read_text()
    assert record_of("out/a.ipynb")["error"]
    eventually(lambda: not process_exists(kernel), 20)


def test_a_notebook_saved_with_another_kernel_runs_here_and_finds_its_modules():
    write("sub/helper.py", "VALUE = 42")
    source = "import sys, helper; print(sys.prefix, helper.VALUE)"
    path = write_notebook("sub/a.ipynb", source, kernelspec={"name": "conda-env-x", "display_name": "x"})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert f"{sys.prefix} 42" in jaxhpc("run", path).stdout


def test_quiet_gives_one_line_for_each_notebook_and_still_names_a_failure():
    write_notebook("a.ipynb", "print('from', 'a')", "1")
    write_notebook("b.ipynb", "1 / 0", "1")
    done = jaxhpc("run", "--quiet", "a.ipynb", "b.ipynb", "--out", "out", status=1)
    first, second, report = done.stdout.splitlines()
    assert re.fullmatch(r"\[1/2] a.ipynb +\.{20} \d+ s", first) and report.startswith("Report: ")
    assert re.fullmatch(r"\[2/2] b.ipynb +\.{10} failed after \d+ s", second)
    assert "ZeroDivisionError" in done.stderr and "from a" in Path("out/a.ipynb").read_text()


def test_a_terminal_gets_a_progress_bar():
    write_notebook("a.ipynb", "import time; time.sleep(1)  # [/bold]")
    reader, terminal = pty.openpty()
    command, shown = [sys.executable, "-m", "jaxhpc", "run", "a.ipynb"], ""
    with subprocess.Popen(command, stdout=terminal, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}):
        while "Report:" not in shown:
            shown += os.read(reader, 100_000).decode(errors="replace")
    assert "━" in shown and "1/1" in shown and "[/bold]" in shown


def test_a_script_gets_its_arguments_as_typed():
    write(
        "s.py",
        "import json, os, sys; json.dump(sys.argv[1:], open(os.environ['JAXHPC_OUTPUT'] + '/args', 'w'))",
    )
    jaxhpc("run", "s.py", "--out", "out", "--set", "lr=1e-3", "--", *AWKWARD, "--", "--out")
    assert json.loads(Path("out/args").read_text()) == [*AWKWARD, "--", "--out", "--lr", "1e-3"]


def test_a_failed_script_gives_status_1():
    write("s.py", "raise SystemExit(7)")
    assert "exited with status 7" in jaxhpc("run", "s.py", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say what to run"),
        (["jti"], "Did you mean 'jit'"),
        (["missing.py"], "no file missing.py"),
        (["broken.ipynb"], "line 1"),
        (["plain.ipynb", "--set", "a=1"], "no cell is tagged"),
        (["plain.ipynb", "--out", "."], "would overwrite"),
        (["plain.ipynb", "--", "x"], "takes no arguments"),
        (["jit", "--gpus", "two"], "whole number"),
        (["plain"], "Did you mean 'plain.ipynb'"),
        (["plain.ipynb", "--rate", "1"], "write --set rate=VALUE"),
        (["plain.ipynb", "--out", "broken.ipynb"], "is a file"),
        (["plain.ipynb", "--sweep", "a=1,2"], "submit it"),
        (["~nobody-here/a.py"], "no file"),
        (["\x1b[2J.py"], "no file \\x1b[2J.py"),
    ],
)
def test_bad_input_gives_status_2_and_its_cause(arguments, message):
    write("broken.ipynb", "<<<<<<< HEAD")
    before = write_notebook("plain.ipynb", "1").read_text()
    assert message in jaxhpc("run", *arguments, status=2).stderr
    assert Path("plain.ipynb").read_text() == before


def test_init_overwrites_nothing():
    write("mine/tutorials/02_jit.ipynb", "my notes")
    assert "left 1 file" in jaxhpc("init", "mine").stdout
    write("old/tutorials/exercises.py", "")
    assert "new folder" in jaxhpc("init", "old", status=2).stderr and len(list(Path("old").rglob("*"))) == 2
    assert Path("mine/tutorials/02_jit.ipynb").read_text() == "my notes"
    assert Path("mine/jobs/slurm/jit.sbatch").is_file() and Path("mine/logs").is_dir()


def test_the_links_in_what_init_copies_lead_somewhere():
    in_this_process("init", ".")
    files = [*Path("tutorials").glob("*.ipynb"), *Path().glob("*/*.md")]
    links = {
        file.parent / target
        for file in files
        for target in re.findall(r"\]\(([\w./-]+\.\w+)[)#]", file.read_text())
    }
    assert Path("tutorials/../docs/preflight.md") in links
    assert [link for link in links if not link.is_file()] == []


@pytest.mark.browser
def test_a_report_reads_without_a_network_and_keeps_text_as_text(page):
    name = "<b>a #1.ipynb"
    plot = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()"
    write_notebook(name, plot, "raise ValueError('<script>document.title = 1</script>')")
    jaxhpc("run", name, "--out", "out", status=1)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(Path("out/index.html").absolute().as_uri())
    page.get_by_text("<b>a #1").click()
    assert "<script>document.title = 1</script>" in page.inner_text(".notice.failed")
    assert page.title() == "<b>a #1"
    assert page.eval_on_selector("main img", "image => image.naturalWidth") > 100
    assert all(url.startswith(("file:", "data:")) for url in requested)
