"""What `status`, `watch` and `report` show of real tasks."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import ROOT, eventually, finished, in_this_process, jaxhpc, spy_on, status, submit, write

from jaxhpc.runs.finding import find_run
from jaxhpc.runs.tracker import Tracker
from jaxhpc.telemetry import series

MARKUP = "</title></svg><script>window.ran=1</script><img src=http://localhost:9/x>"
TRAIN = f"""\
import os, time, jax, jax.numpy as jnp, jaxhpc
@jax.jit
def train_step(x):
    time.sleep(0 if os.path.exists("evicted") else 14)  # a long first compile
    return jnp.tanh(x @ x), x.mean()
x = jnp.eye(200)
with jaxhpc.Checkpointer(every_steps=10) as checkpoints:
    x, start = checkpoints.restore(x)
    for step in range(start, 10**6):
        x, loss = train_step(x)
        jaxhpc.log(step, loss=loss, start=start, **{{{MARKUP!r}: step if step < 5 else float("nan")}})
        checkpoints.update(step + 1, x)
        time.sleep(0.1)
        if start and step > start + 15:
            break
"""


def curves_of(name):
    found = series.curves(Tracker(find_run(name)).refresh()[0])
    return {name: dict(zip(*curve, strict=True)) for name, curve in found.items()}


@pytest.mark.slow
@pytest.mark.browser
def test_a_profiled_task_that_is_evicted_has_one_curve_a_timeline_and_a_trace(page):
    write("train.py", TRAIN)
    name = submit("train.py", "--site=local", "--profile", "--stall=12s", "--", MARKUP)
    eventually(lambda: list(Path("runs", name).glob("attempts/*/trace-0")) and curves_of(name), 200)
    write("evicted", "")
    in_this_process("evict", name)
    (task,) = finished(name)
    assert (
        len(task["warnings"]) == task["diverged"] == 1
        and task["evictions"] == 1
        and task["usage"]["compiles"] > 0
    )
    assert list(curves_of(name)["loss"]) == list(range(task["progress"]["step"] + 1))

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_default_timeout(120_000)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(Path(in_this_process("report", name).removeprefix("Report: ").strip()).as_uri())
    text = page.inner_text("body")
    assert len(requests) == 1 and page.evaluate("window.ran") is None and MARKUP in text
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert "at step 5" in page.inner_text("#attention") and "It had 1 eviction." in text
    assert page.locator("#curves .plot").count() == 3
    page.locator("#tasks .plot").scroll_into_view_if_needed()
    timeline = page.locator("#tasks .drawn")
    assert all(strip in timeline.text_content() for strip in ("Compiling", "CPU cores", "Memory"))
    assert timeline.locator(".point").count() == 3  # two starts, and an eviction
    assert re.search(r"the CPU ran JAX's programs for \d+% .*(?s:.*) in train_step", text)
    assert list(Path(re.search("xprof --logdir (.*)", text)[1]).glob("plugins/profile/*/*.xplane.pb"))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["start", 1, 2, 3, 4, "start", 3], {1: 0, 2: 0, 3: 1}),
        (["start", 1, 2, 3, "start", 1], {1: 1}),
        (["start", 1, 2, 3, "start"], {1: 0, 2: 0, 3: 0}),
        (["start", 0, 1, 2, 3, "start", 0, {"resumed": 2}, 3], {0: 1, 1: 0, 2: 0, 3: 1}),
        (["start", 100, 200, 300, 400, "start", {"resumed": 2}, 300], {100: 0, 200: 0, 300: 1}),  # epochs
        (["start", 1, 2, 3, "start", {"resumed": 2}, 0], {0: 1, 1: 0, 2: 0}),
        (["start", 1, 2, 3, "start", {"resumed": 2}, 2, 4], {1: 0, 2: 1, 4: 1}),
        (
            ["start", 1, b'{"step":2,"val', "start", 3, b"\0\xff", b"[]", b'{"step":"x"}', 4],
            {1: 0, 3: 1, 4: 1},
        ),
    ],
)
def test_no_step_is_read_twice_and_a_broken_line_is_passed_over(lines, expected):
    write("empty.py", "")
    finished(name := submit("empty.py", "--site=local"))
    start, rows = -1, []
    for line in lines:
        start += line == "start"
        row = {"start": 1.0} if line == "start" else line
        row = {"step": row, "values": {"loss": start}} if isinstance(row, int) else row
        rows.append(row if isinstance(row, bytes) else json.dumps(row).encode())
    Path("runs", name, "attempts/0.1/progress-0.jsonl").write_bytes(b"\n".join(rows))
    assert curves_of(name) == {"loss": expected}


def test_a_long_log_arrives_whole_and_its_loss_is_drawn_among_hundreds_of_names():
    code = """\
import jaxhpc
jaxhpc.log(0, **{f"layer{n}": n for n in range(250)})
for step in range(120_000):
    jaxhpc.log(step, loss=step / 7)
"""
    finished(name := submit(write("s.py", code), "--site=local"))
    curves = curves_of(name)
    assert len(curves) == 251 and curves["loss"] == {step: step / 7 for step in range(120_000)}
    in_this_process("report", name, "--out=page.html")
    assert "<h3>loss" in Path("page.html").read_text()


def test_the_curves_of_a_released_run_are_read():
    assert curves_of(str(ROOT / "tests/stored/run-2-sent"))


def test_a_report_of_a_released_run_and_its_refusals():
    old = ROOT / "tests/stored/run"
    in_this_process("report", old, "--out", "pages/old.html")
    assert "No task has logged a number" in Path("pages/old.html").read_text()
    assert "is a folder" in jaxhpc("report", old, "--out", "pages", status=2).stderr
    assert "no unit" in jaxhpc("submit", write("s.py", ""), "--stall=5", status=2).stderr


@pytest.mark.cluster
def test_watch_shows_progress_in_a_terminal_and_seldom_asks_the_scheduler(use_cluster):
    use_cluster("slurm")
    code = "import jaxhpc, os, time\nfor n in range(9999):\n    jaxhpc.log(n, **{'[red]x': 0.25})\n    time.sleep(0.1)\n"
    write("s.py", code + "    if os.path.exists('enough'): break")
    name = submit("s.py", "--mem=500M")
    eventually(lambda: status(name)["state"] == "running")
    os.environ.pop("JAXHPC_POLL_SECONDS", None)
    calls = spy_on("squeue", "sacct")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
    with subprocess.Popen([sys.executable, "-m", "jaxhpc", "watch"], stdout=theirs, env=environment) as watch:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # the terminal closes as the command ends
            while True:
                screen += os.read(ours, 4096)
                if len(re.findall(rb"/s +\[red\]x=0.25", screen)) > 8:
                    write("enough", "")
    os.close(ours)
    assert watch.returncode == 0 and b"\x1b[2K" in screen and b"Outputs: " in screen
    assert len(calls()) < len(re.findall(rb"task +state", screen)) / 2
