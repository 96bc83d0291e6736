"""`jaxhpc preflight` for this machine's CPU: its accuracy and its limits."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT, eventually, jaxhpc, process_exists, run, write

from jaxhpc.perf.preflight.gpus import gpu_named
from jaxhpc.perf.script import loops, main, watchdog
from jaxhpc.perf.script.observations import Account, Ending, Observations, ProgramUse
from jaxhpc.perf.script.report import ScriptReport

pytestmark = pytest.mark.lengthy

START = "import os, subprocess, sys, time, jax, jax.numpy as jnp, numpy as np\n"
TRAIN = "x = jax.jit(lambda x: x + 1)(jnp.ones((4096, 4096)))\n"


def examined(code, *options, status=0):
    if code:
        write("s.py", code)
    done = jaxhpc("preflight", *(["s.py"] if code else []), "--json", *options, status=status)
    return json.loads(done.stdout) | {"printed": done.stderr}


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("name", ["eager", "training", "simulation"])
def test_the_peak_is_within_15_percent_of_the_measured_growth(name):
    script = ROOT / f"scripts/gpu_checks/programs/{name}.py"
    measured = run(
        sys.executable, "-m", "gpu_checks.measured", script, env={"PYTHONPATH": str(ROOT / "scripts")}
    )
    grown = json.loads(measured.stdout)["peaks"]["measured_bytes"]
    assert grown > 2**28 and examined(None, script)["device_bytes"] == pytest.approx(grown, rel=0.15)


def test_preflight_itself_keeps_no_array_alive():
    loop = """\
import gc
gc.disable()
step = jax.jit(lambda x: jax.lax.scan(lambda x, _: (x @ x, None), x, length=2)[0])
x = jnp.ones((4096, 4096))
for _ in range(5):
    x = step(x)
    assert sum(array.shape == x.shape for array in jax.live_arrays()) == 1
"""
    report = examined(START + loop)
    assert report["ended"] == "finished" and report["peak"]["parts"]["live arrays"] == 2**26


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(watchdog.Watchdog, "finish", lambda self, ending: sys.exit(ending.kind))
    return clock


def loop_for(seconds, watched, clock, growth=0):
    for _ in range(seconds):
        clock.now += 1
        watched.note_call()
        watched.note_memory(2**20 + growth * watched.calls)
        watched._check(clock.now)


def test_neither_a_slow_compile_nor_growth_is_taken_for_a_steady_loop(clock):
    watched = watchdog.Watchdog(Observations([]), Path("seen"))
    loop_for(15, watched, clock)
    with watched.compiling("step", is_new=True):
        clock.now += 100
        watched._check(clock.now)
    loop_for(200, watched, clock, growth=4096)
    assert not watched.is_repeating and watched.seen.is_growing
    with watched.compiling("other", is_new=True):
        pass
    loop_for(30, watched, clock, growth=4)  # a list of losses
    assert watched.is_repeating
    with pytest.raises(SystemExit, match="repeating"):  # since the script does not leave it
        loop_for(60, watched, clock)
    assert not watched.seen.reached_end


LOOP = "for i in range(1000):\n{0}    step()\n"


@pytest.mark.oldest_too
@pytest.mark.parametrize(
    ("code", "most_steps", "ending"),
    [
        (LOOP.format("") + "after()", 11, "after"),
        ("while step() < 1000: pass\nafter()", 12, "after"),
        ("with open('s.py'):\n    " + LOOP.format("    ") + "after()", 11, "after"),
        ("def f():\n    " + LOOP.format("    ") + "    return 1\nf()\nafter()", 11, "after"),
        ("for epoch in range(50):\n    " + LOOP.format("    ") + "    step()\nafter()", 130, "after"),
        (LOOP.format(""), 11, "at its end"),
        ("def f():\n    " + LOOP.format("    ") + "f()", 11, "at its end"),
        # These have no line to jump to, and the last keeps its arrays.
        ("def f():\n    " + LOOP.format("    ") + "f()\nafter()", 1000, "after"),
        ("for size in (1, 2):\n    " + LOOP.format("    ") + "after()", 2000, "after"),
        ("for i in range(1000):\n    kept.append(step())\nafter()", 1000, "after"),
    ],
)
def test_a_steady_loop_is_left_where_that_skips_nothing_else(code, most_steps, ending, clock, monkeypatch):
    monkeypatch.setattr(loops, "is_library", lambda file: not file.endswith("/s.py"))
    watched, kept = watchdog.Watchdog(Observations([]), Path("seen")), []
    watched.is_repeating, skipper = True, loops.LoopSkipper(watched, lambda: 2**20 * len(kept))

    def step():
        watched.note_call()
        skipper.start_if_repeating()
        return watched.calls

    tracer, file = sys.gettrace(), str(Path(write("s.py", code)).absolute())
    sys.settrace(None)
    try:
        with pytest.raises(SystemExit) as left:
            runpy.run_path(file, {"step": step, "kept": kept, "after": lambda: sys.exit("after")})
    finally:
        sys.settrace(tracer)
    assert ("at its end" if watched.seen.reached_end else left.value.code) == ending
    assert watched.calls == most_steps if most_steps >= 1000 else 10 <= watched.calls <= most_steps


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("loop", "options", "ended", "fits"),
    [
        (
            "while (x := x + 1)[0, 0] < 5: time.sleep(0.2)\ny = jnp.ones((10**6, 10**6))",
            [],
            "repeating",
            False,
        ),
        ("while True: time.sleep(0.1)", ["--time=20s"], "time limit", None),
        ("while True: kept.append(np.ones(2**22)); time.sleep(0.01)", ["--mem=1500M"], "memory limit", None),
    ],
)
def test_a_script_that_never_ends_is_stopped_and_reported(loop, options, ended, fits):
    child = (
        "kept = [subprocess.Popen(['sleep', '999'], start_new_session=True)]; print('child', kept[0].pid)\n"
    )
    report = examined(START + TRAIN + child + loop, *options, status=1)
    assert (report["ended"], report["fits"]) == (ended, fits)
    assert report["ended_at"] == f"s.py:4: {loop.splitlines()[0]}"
    assert report["device_bytes"] >= 2 * 2**26
    eventually(lambda: not process_exists(report["printed"].partition("child ")[2].split()[0]), 5)


NEVER_ALLOCATED = """\
import jaxhpc, pathlib, resource
x = jnp.ones((8192, 8192))
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
columns, host = rows.update(spec=jax.P(None, "x")), x.sharding.with_memory_kind("pinned_host")
split = jax.device_put(x, rows)
compiled = jax.jit(lambda x: x @ x).lower(x).compile()
for name, make in {
    "identity": lambda: jax.jit(lambda x: x)(x),
    "captured": lambda: jax.jit(lambda: x)(),
    "gradient": lambda: jax.grad(lambda x: jnp.power(x, 2).sum())(x),
    "resharded": lambda: jax.jit(lambda x: x, out_shardings=columns)(split),
    "copy": lambda: (x.copy(), jnp.array(x), jax.device_put(x, may_alias=False)),
    "host": lambda: jax.device_put(jax.device_put(x, host), x.sharding),
    "format": lambda: jax.device_put(x, split.format),
    "NumPy": lambda: jax.device_put(jax.device_get(split), columns),
    "shard": lambda: jax.device_put(split.addressable_data(0), columns),
    "compiled": lambda: compiled(x),
}.items():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    jax.block_until_ready(make())
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 * 1024, name
with jaxhpc.Checkpointer("saved") as checkpoints:
    assert checkpoints.folder == pathlib.Path("saved").absolute() and checkpoints.restore(x)[1] == 0
kept = [jnp.ones(2**22) for _ in range(600)]
"""


def test_no_way_of_passing_a_placeholder_on_allocates_it():
    report = examined(START + NEVER_ALLOCATED, "--gpus=2", status=None)
    assert report["ended"] == "finished", report["printed"]
    assert report["device_bytes"] == pytest.approx(600 * 2**24 + 2**28 + 2**27, rel=0.001)


@pytest.mark.parametrize(
    ("error", "said", "blames_zeros"),
    [
        (ImportError("No module named x"), "ImportError: No module named x", False),
        (ValueError("no such label\nmore"), "ValueError: no such label", True),
    ],
)
def test_an_error_is_named_and_blamed_on_zeros_only_if_a_value_can_cause_it(error, said, blames_zeros):
    watched = watchdog.Watchdog(Observations([]), Path("seen"))
    watched.has_placeholders = True
    error.add_note("For simplicity, JAX has removed its internal frames")
    ending = main._ending_by(error, watched)
    assert said in ending.text and ("zeros" in ending.text) == blames_zeros


@pytest.mark.parametrize(
    ("ended", "seen", "most", "fits"),
    [
        ("finished", {}, 9, True),
        ("finished", {}, 11, None),
        ("repeating", {"reached_end": True}, 9, True),
        ("repeating", {}, 9, None),
        ("blocked", {"reached_end": True}, 9, True),
        ("blocked", {}, 9, None),
        ("failed", {"reached_end": True}, 9, None),
    ],
)
def test_only_a_script_that_was_seen_to_its_end_fits(ended, seen, most, fits):
    step = ProgramUse("step", "", is_jaxs=False, is_users=True, calls=1)
    account = Account(gpu_named("A100"), 10, programs={"step": step}, least_bytes=8, most_bytes=most)
    report = ScriptReport(Observations([account], ending=Ending(ended), **seen), account, 1)
    assert (report.fits, bool(report.request)) == (fits, bool(fits))
    account.least_bytes = 11
    assert report.fits is False


def test_work_that_a_script_leaves_to_another_python_is_not_known():
    report = examined("import os, sys; os.system(sys.executable + ' -c \"import jax\"')", status=1)
    assert (report["ended"], report["fits"]) == ("finished", None)


def test_a_module_sees_its_own_settings_and_the_true_values_of_its_data():
    write("lab/__init__.py", "import os; os.environ['JAX_ENABLE_X64'] = '1'")
    code = "labels = jnp.asarray(np.arange(10**6) % int(sys.argv[1]))\n"
    write("lab/train.py", START + code + "w = jnp.zeros((int(labels.max()) + 1, 2**20))\n1 / 0")
    report = examined(None, "-m", "lab.train", "--", "100", status=1)
    assert (
        report["peak"]["arrays"][0]["shape"] == "float64[100, 1048576]" and report["seconds_at_least"] is None
    )
    assert (report["ended"], report["ended_at"]) == ("failed", "train.py:4: 1 / 0")
    assert "ZeroDivisionError" in report["ended_because"]


def test_a_jax_that_cannot_be_hooked_is_refused():
    change = "from jaxhpc._util.imports import when_imported\n"
    change += "when_imported('jax._src.pjit', lambda pjit: vars(pjit).pop('_pjit_call_impl_python'))\n"
    done = jaxhpc("preflight", write("s.py", change + "import jax; print('ran')"), status=1)
    assert "cannot examine a script with JAX" in done.stderr and "ran" not in done.stderr.split()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("s.py --gpu=Z9", "does not know the GPU"),
        ("s.sh", "one Python program"),
        ("s.py --gpus=1,0", "from 1 to"),
        ("s.py --gpus=1,2 --sweep=a=range(33)", "limit is 64"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    write("s.py", ""), write("s.sh", "")
    assert words in jaxhpc("preflight", *arguments.split(), status=2).stderr


@pytest.mark.slow
def test_a_case_of_a_sweep_that_sets_up_jax_through_a_variable_gets_its_own_figure():
    code = "import os, sys\nif sys.argv[2] == '5': os.environ['JAX_ENABLE_X64'] = '1'\n" + START + TRAIN
    peaks = [case["device_bytes"] for case in examined(code, "--sweep=n=1,2,3,4,5")["cases"]]
    assert peaks[:4] == peaks[:1] * 4 and peaks[4] == pytest.approx(2 * peaks[0], rel=0.01)
