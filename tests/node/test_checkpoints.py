import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ROOT, eventually, python, run

from jaxhpc import Checkpointer, JaxhpcError


def save(states, **options):
    with Checkpointer("c", **{"every_steps": 1, **options}) as checkpoints:
        _, start = checkpoints.restore(states[0])
        for step, state in enumerate(states, start + 1):
            checkpoints.update(step, state)


def restore(like, folder="c"):
    with Checkpointer(folder) as checkpoints:
        return checkpoints.restore(like)


def kept():
    return sorted(int(path.name) for path in Path("c").iterdir() if path.name.isdigit())


def every_kind(seed):
    weights = {"w": jnp.full((2, 3), seed, jnp.bfloat16)}
    numbers = (
        seed,
        seed / 3,
        bool(seed),
        np.float64(seed / 7),
        np.arange(3) * 2**40 * seed,
        jnp.zeros((0, 2)),
        None,
    )
    return [weights, optax.adam(1).init(weights), jax.random.split(jax.random.key(seed)), numbers]


def assert_same(state, expected):
    assert jax.tree.structure(state) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(state), jax.tree.leaves(expected), strict=True):
        assert (
            type(got) is type(want)
            and getattr(got, "dtype", None) == getattr(want, "dtype", None)
            and np.all(got == want)
        )


@pytest.mark.oldest_too
def test_every_kind_of_leaf_comes_back():
    save([every_kind(5)])
    state, step = restore(every_kind(0))
    assert step == 1
    assert_same(state, every_kind(5))


@pytest.mark.oldest_too
def test_a_checkpoint_of_format_1_still_restores():
    shutil.copytree(ROOT / "tests/stored/checkpoints", "c")
    assert_same(restore(every_kind(0))[0], every_kind(5))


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


@pytest.mark.parametrize("damage", ["truncate", "delete", "scramble", "metadata"])
@pytest.mark.oldest_too
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, capsys):
    save([jnp.arange(1000) + step for step in (1, 2)])
    for path in [path for path in Path("c/2").rglob("*") if path.is_file()]:
        if ("METADATA" in path.name) == (damage == "metadata"):
            data = path.read_bytes()
            path.unlink() if damage == "delete" else path.write_bytes(
                data[::-1] if damage == "scramble" else data[: len(data) // 2]
            )
    state, step = restore(jnp.arange(1000))
    assert (step, state[0]) == (1, 1) and "step 2 is damaged" in capsys.readouterr().err
    save([jnp.arange(1000)])
    assert kept() == [1, 2] and list(Path("c").glob("2.damaged-*"))


def test_when_none_can_be_read_it_does_not_start_afresh():
    Path("c/7").mkdir(parents=True)
    with pytest.raises(JaxhpcError, match=r"No checkpoint in .* can be read"):
        restore(jnp.ones(1))
    assert kept() == [7]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": np.ones(4, "f")}, r"state\['w'\] has shape \(3,\) there, and \(4,\) here"),
        ({"w": np.ones(3, "i")}, "is float32 there, and int32 here"),
        ({"v": np.ones(3, "f")}, r"it has state\['w'\], and your state does not; it has no state\['v'\]"),
        ({"w": "text"}, "is a str"),
    ],
)
def test_another_shape_is_refused(like, message):
    save([{"w": jnp.ones(3)}] * 2)
    with pytest.raises(ValueError, match=message):
        restore(like)
    assert kept() == [1, 2]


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
        return restore(0.0)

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
    assert not list(Path("c").glob("*tmp*"))


def test_a_full_disk_says_so_and_leaves_the_last_complete_one():
    Path("c").mkdir()
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if run(*small_disk, "mount -t tmpfs none c", status=None).returncode:
        pytest.skip("this kernel gives users no mounts of their own")
    script = 'mount -t tmpfs -o size=20m none c; "$0" -c "$1" && exit 9; "$0" -c "$2"'
    done = run(*small_disk, script, sys.executable, ENDLESS, RESTORE)
    assert "No space left on device" in done.stderr and "Step 2 is intact" in done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [2, 2, True]
