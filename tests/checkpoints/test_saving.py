import gc
import json
import math
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax
import pytest
from checkpointing import assert_same, every_kind, kept, restore, save
from support import ROOT, eventually, python, run, unavailable, write

from jaxhpc import Checkpointer, JaxhpcError, load
from jaxhpc.checkpoints import snapshot


@pytest.mark.oldest_too
def test_it_saves_when_due_and_at_the_end_and_keeps_the_last_few():
    save([jnp.ones(2) * step for step in range(1, 12)], every_steps=3, keep=3)
    assert kept() == [6, 9, 11]
    save([jnp.ones(2)] * 2, every_steps=None, every_seconds=1e-9, keep=2)
    assert kept() == [12, 13]


@pytest.mark.oldest_too
def test_a_state_that_is_donated_or_changed_while_it_is_written_is_saved_as_it_was():
    step_on = jax.jit(lambda x: x + 1, donate_argnums=0)
    state = {"device": jax.device_put(jnp.zeros(2**22), jax.devices()[0]), "host": np.zeros(2**22)}
    with Checkpointer("c", every_steps=1) as checkpoints:
        checkpoints.update(1, state)
        state["host"] += 1
        state["device"] = step_on(state["device"])
    assert not any(leaf.any() for leaf in restore(state)[0].values())


def test_it_keeps_every_nth_step_for_good():
    save(range(1, 12), every_steps=3, keep=2, keep_every=5)
    assert kept() == [5, 10, 11]


@pytest.mark.parametrize(("best", "step"), [("min", 3), ("max", 4)])
def test_it_keeps_the_best_step_across_a_resume(best, step):
    for metrics in ([2, math.nan, jnp.float32(1), 3, None], [2, 1, 3, None]):
        with Checkpointer("c", keep=1, keep_best=best) as checkpoints:
            _, start = checkpoints.restore(0)
            for done, metric in enumerate(metrics, start + 1):
                checkpoints.update(done, done, metric=metric)
    assert kept() == [step, 9] and load("c", step="best") == step


def test_a_later_training_removes_no_step_that_was_kept_for_good_or_as_the_best():
    with Checkpointer("c", every_steps=1, keep=2, keep_every=5, keep_best="min") as checkpoints:
        for step in range(1, 13):
            checkpoints.update(step, step, metric=abs(step - 2))
    save(range(13, 17), keep=2)
    assert kept() == [2, 5, 10, 15, 16] and load("c", step="best") == 2
    Path("c/5/KEEP").unlink()
    with Checkpointer("c", keep=1, keep_best="max") as checkpoints:
        checkpoints.restore(0)
        for step, score in [(17, -2), (18, -1), (19, -3)]:
            checkpoints.update(step, step, metric=score)
    assert kept() == [2, 10, 18, 19] and load("c", step="best") == 18


@pytest.mark.parametrize(("stored", "steps"), [("checkpoints", [3]), ("checkpoints-2", [1, 3])])
def test_a_step_that_cannot_say_whether_it_was_kept_for_good_stays(stored, steps):
    shutil.copytree(ROOT / "tests/stored" / stored, "c")
    save([every_kind(6)] * 2, keep=1)
    assert kept() == steps


def test_leaving_the_block_raises_if_the_last_state_was_donated_and_the_advice_works():
    step_on = jax.jit(lambda w: w + 1, donate_argnums=0)
    with (
        pytest.raises(JaxhpcError, match=r"step, 100, .* donated .* is step 60\. .* before any `break`"),
        Checkpointer("c", every_steps=60) as checkpoints,
    ):
        w = jnp.zeros(())
        for step in range(1000):
            w = step_on(w)
            if w > 100:
                break
            checkpoints.update(step + 1, w)
    with Checkpointer("c", every_steps=60) as checkpoints:
        w, start = checkpoints.restore(w)
        for step in range(start, 1000):
            w = step_on(w)
            checkpoints.update(step + 1, w)
            if w > 100:
                break
    assert kept() == [60, 101] and load("c") == 101


@pytest.mark.parametrize(("status", "steps"), [(None, [2, 3]), (0, [2, 3]), (1, [2])])
def test_an_exit_with_success_saves_the_last_step(status, steps):
    with pytest.raises(SystemExit), Checkpointer("c", every_steps=2) as checkpoints:
        checkpoints.update(2, 2.0)
        checkpoints.update(3, 3.0)
        sys.exit(status)
    assert kept() == steps


def test_a_generator_that_is_left_early_saves_its_last_step():
    def steps():
        with Checkpointer("c") as checkpoints:
            for step in range(1, 9):
                checkpoints.update(step, step)
                yield step

    for step in steps():
        if step == 3:
            break
    assert kept() == [3]


# What may stand before and after `update` in a loop, whether update must then hash a table that is too large for
# that to be cheap, and whether the last step can be saved.
@pytest.mark.parametrize(
    ("before", "after", "hashes", "saves"),
    [
        ("pass", "pass", False, True),
        ("pass", "if state['table'][0] > 9: break", False, True),
        ("pass", "losses.append(step); print(state['table'][0])", False, True),
        ("if step == 9: break", "pass", True, True),
        ("if step == 3: break", "pass", True, False),
        ("if step == 3: continue", "pass", True, False),
        ("pass", "table[7] += 1", True, False),
        ("pass", "change()", True, False),
    ],
)
def test_a_large_numpy_array_is_saved_at_the_end_only_as_update_saw_it(
    before, after, hashes, saves, monkeypatch
):
    code = f"""
def change():
    table[7] += 1
with Checkpointer("c") as checkpoints:
    for step in range(1, 4):
        table[step] += 1
        {before}
        checkpoints.update(step, state)
        {after}
"""
    monkeypatch.setattr(snapshot, "_BYTES_HASHED_FOR_A_SECOND_OF_STEP", 0)
    monkeypatch.setattr(snapshot, "_hash", spy := mock.Mock(wraps=snapshot._hash))
    table = np.zeros(2**21)
    names = {"Checkpointer": Checkpointer, "table": table, "state": {"table": table}, "losses": []}
    with nullcontext() if saves else pytest.raises(JaxhpcError, match="was changed in place"):
        runpy.run_path(str(write("s.py", code).absolute()), names)
    assert spy.called == hashes and kept() == [3] * saves
    assert not saves or load("c")["table"].sum() == 3


@pytest.mark.parametrize(
    "options", [{"keep": 0}, {"keep": None}, {"keep_every": "2"}, {"keep_best": True}, {"config": [1]}]
)
def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} is"):
        Checkpointer(**options)


def test_a_metric_needs_a_direction():
    with Checkpointer("c") as checkpoints, pytest.raises(ValueError, match="keep_best"):
        checkpoints.update(1, 0, metric=1)


def test_an_error_with_no_signal_saves_nothing_more():
    with pytest.raises(FloatingPointError), Checkpointer("c", every_steps=2) as checkpoints:
        checkpoints.update(2, 1.0)
        checkpoints.update(3, math.nan)
        raise FloatingPointError
    assert kept() == [2]


def test_a_loop_can_go_back_to_its_last_checkpoint():
    with Checkpointer("c", every_steps=2) as checkpoints:
        checkpoints.update(2, 1.0)
        checkpoints.update(3, math.nan)
        assert checkpoints.restore(0.0) == (1.0, 2)
        checkpoints.update(3, 2.0)
    assert load("c") == 2.0


@pytest.mark.oldest_too
def test_donate_frees_the_given_arrays_before_it_reads(monkeypatch):
    def state(value):
        shared = jnp.full(4, value)
        return [shared, shared, jax.device_put(shared + 1, jax.devices()[0]), jax.random.key(value)]

    with Checkpointer("c") as checkpoints:
        assert not checkpoints.restore(state(1), donate=True)[0][0].is_deleted()  # there is nothing to read
        checkpoints.update(1, state(5))
    given, freed, read = state(0), [], orbax.PyTreeCheckpointHandler.restore

    def spy(*arguments, **options):
        freed.extend(array.is_deleted() for array in given)
        return read(*arguments, **options)

    monkeypatch.setattr(orbax.PyTreeCheckpointHandler, "restore", spy)
    with Checkpointer("c") as checkpoints:
        with pytest.raises(ValueError, match="another shape"):
            checkpoints.restore(given[:3], donate=True)
        assert not given[0].is_deleted()
        restored, _ = checkpoints.restore(given, donate=True)
    assert freed == [True] * 4 and [array.committed for array in restored] == [False, False, True, False]
    assert_same(restored, state(5))


@pytest.mark.parametrize(
    ("variables", "warned"),
    [
        ({"SLURM_MEM_PER_NODE": "100"}, True),
        ({"SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "2"}, True),
        ({"_CONDOR_JOB_AD": "ad"}, True),
        ({"SLURM_MEM_PER_NODE": "64000"}, False),
        ({"SLURM_MEM_PER_NODE": "0"}, False),
    ],
)
def test_restore_warns_if_the_jobs_memory_cannot_hold_a_save(variables, warned, capsys):
    write("ad", "ClusterId = 1\nRequestMemory = 100\n")
    os.environ.update(variables, SLURM_JOB_ID="1")
    restore(jnp.zeros(2**22))
    assert (
        bool(re.search(r"copies 16 MiB .* the job has 100 MiB.* --mem \d+G", capsys.readouterr().err))
        == warned
    )


def test_orbax_is_quiet_when_the_root_logger_is_at_info():
    code = """
import logging; logging.basicConfig(level=logging.INFO)
import jax; jax.devices(); print("started", file=__import__("sys").stderr)
import jaxhpc
for step in 1, 2:
    with jaxhpc.Checkpointer("c") as checkpoints:
        checkpoints.restore(jax.numpy.ones(1))
        checkpoints.update(step, jax.numpy.ones(1))
        logging.getLogger("absl").info("mine")
with jaxhpc.Checkpointer("no arrays") as checkpoints:
    checkpoints.update(1, ["text"])
jaxhpc.load("c")
logging.root.setLevel(logging.DEBUG); print("debugging", file=__import__("sys").stderr)
jaxhpc.load("c")
"""
    quiet, _, debugging = python(code).stderr.partition("started\n")[2].partition("debugging\n")
    assert quiet == "INFO:absl:mine\n" * 2 and "INFO:absl" in debugging


def test_it_works_where_the_disk_has_no_locks():
    if not shutil.which("gcc"):
        unavailable("gcc is not on PATH")
    run("gcc", "-shared", "-fPIC", ROOT / "tests/no_locks.c", "-o", "no_locks.so")
    code = """
import fcntl, jax.numpy as jnp, jaxhpc, pytest
with pytest.raises(OSError, match="not implemented"):
    fcntl.lockf(open("probe", "w"), fcntl.LOCK_EX)
with jaxhpc.Checkpointer("c", every_steps=1, keep=1) as checkpoints:
    for step in 1, 2:
        checkpoints.update(step, {"w": jnp.ones(2), "name": "a"})
    with pytest.raises(ValueError, match="one writer"), jaxhpc.Checkpointer("c") as second:
        second.update(9, 0)
print(jaxhpc.load("c")["name"])
"""
    assert python(code, env={"LD_PRELOAD": str(Path("no_locks.so").absolute())}).stdout == "a\n"
    assert kept() == [2]


@pytest.mark.oldest_too
def test_no_array_outlives_the_users_last_reference_to_it():
    def state():
        return [jnp.ones(777), jax.device_put(jnp.zeros(777), jax.devices()[0])]

    save([state()])
    gc.disable()
    try:
        with Checkpointer("c") as checkpoints:
            checkpoints.restore(state())
            assert not [array for array in jax.live_arrays() if array.size == 777]
    finally:
        gc.enable()


def test_a_folder_that_cannot_be_written_is_not_called_full():
    write("file", "")
    with (
        pytest.raises(JaxhpcError, match=r"Not a directory.*can write there"),
        Checkpointer("file/c") as saver,
    ):
        saver.update(1, 0)


def test_a_loop_that_would_overwrite_its_checkpoints_is_refused():
    save([1.0, 2.0])
    with Checkpointer("c") as checkpoints:
        with pytest.raises(ValueError, match="Call restore first"):
            checkpoints.update(1, 0.0)
        checkpoints.restore(0.0)
        with pytest.raises(ValueError, match=r"range\(start, steps\)"):
            checkpoints.update(1, 0.0)


def test_starts_that_make_no_progress_are_bounded():
    def start(number):
        os.environ.update(SLURM_JOB_ID="1", SLURM_RESTART_COUNT=str(number))
        with suppress(KeyboardInterrupt), Checkpointer("c") as checkpoints:
            restored = checkpoints.restore(0.0)
            checkpoints.update(9, 0.0)
            raise KeyboardInterrupt  # it ends with nothing saved
        return restored

    for number in range(5):
        start(number)
    with pytest.raises(JaxhpcError, match="from step 0 5 times"):
        start(5)
    os.environ["SLURM_JOB_ID"] = "2"  # as after a retry
    save([1.0])
    assert start(6) == (1.0, 1)


SHARDED = """
import jax, jaxhpc, numpy as np
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
with jaxhpc.Checkpointer("c") as checkpoints:
    state, start = checkpoints.restore(jax.device_put(np.arange(8), sharding))
    checkpoints.update(start + 1, state * 2)
loaded = jaxhpc.load("c", like=jax.ShapeDtypeStruct((8,), "int32", sharding=sharding))
assert loaded.sharding == sharding and (loaded == state * 2).all()
with jax.set_mesh(mesh := jax.make_mesh((jax.device_count(),), "x")):
    abstract = jax.eval_shape(lambda: jax.numpy.zeros(8, int, out_sharding=jax.P("x")))
    loaded = jaxhpc.load("c", like=abstract)
assert loaded.sharding.mesh == mesh and loaded.sharding.spec == jax.P("x") and loaded.tolist() == (state * 2).tolist()
print(len(state.addressable_shards), state.tolist())
"""


def test_it_restores_onto_another_number_of_devices():
    python(SHARDED, env={"JAX_NUM_CPU_DEVICES": "4"})
    assert python(SHARDED, env={"JAX_NUM_CPU_DEVICES": "2"}).stdout.endswith(f"2 {list(range(0, 16, 2))}\n")


ENDLESS = """
import jaxhpc, numpy as np
noise = np.random.default_rng(0).random(2**20)
with jaxhpc.Checkpointer("c", every_steps=1, keep=100) as checkpoints:
    for step in range(1, 100):
        checkpoints.update(step, {"step": step, "data": noise + step})
"""
RESTORE = """
import json, jaxhpc, numpy as np
with jaxhpc.Checkpointer("c") as checkpoints:
    state, step = checkpoints.restore({"step": 0, "data": np.zeros(2**20)})
print(json.dumps([step, state["step"], bool((state["data"] == np.random.default_rng(0).random(2**20) + step).all())]))
"""


def test_a_kill_in_the_middle_of_a_save_leaves_the_last_complete_one():
    with subprocess.Popen([sys.executable, "-c", ENDLESS]) as process:
        eventually(Path("c/2").exists)
        while True:
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if list(Path("c").glob("*tmp*/*")):
                break
            process.send_signal(signal.SIGCONT)
            python("")  # lets it run for a moment
        process.kill()
    last = kept()[-1]
    assert json.loads(python(RESTORE).stdout.splitlines()[-1]) == [last, last, True]
    assert list(Path("c").glob("*tmp*"))  # only a writer clears them
    save([{"step": 0, "data": np.zeros(2**20)}])
    assert not list(Path("c").glob("*tmp*"))


def test_a_full_disk_says_so_and_leaves_the_last_complete_one():
    Path("c").mkdir()
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if run(*small_disk, "mount -t tmpfs none c", status=None).returncode:
        pytest.skip("this kernel gives users no mounts of their own")
    script = 'mount -t tmpfs -o size=20m none c; "$0" -c "$1" && exit 9; "$0" -c "$2"'
    done = run(*small_disk, script, sys.executable, ENDLESS, RESTORE)
    assert "No space left on device" in done.stderr and "Step 2 is intact. Free some space" in done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [2, 2, True]


def test_restore_warns_if_a_gpus_state_passes_xlas_limit_on_pinned_memory(monkeypatch, capsys):
    monkeypatch.setattr("jaxhpc.checkpoints.snapshot._is_on_gpu", lambda _: True)
    os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] = "0.01"
    restore(jnp.zeros(2**22))
    assert "set XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=1" in capsys.readouterr().err
