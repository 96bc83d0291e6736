"""What preflight adds to the GPU compiler's own time. It needs the preflight and course extras."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks import Figures, run, run_with_peak, side_by_side
from jaxhpc.hardware.wheels import installed_wheel

_SCRIPT = Path(__file__).with_name("language_model.py")
_GB = 10**9
_EXAMPLE = """
import jax, jax.numpy as jnp
function = jax.grad(lambda ws, x: jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, ws)[0].sum())
shapes, donated = [jax.ShapeDtypeStruct(size, "float32") for size in [(64, 4096, 4096), (65536, 4096)]], ()
"""
_SCRIPTS_STEP = f"""
import runpy, sys, jax
from flax import nnx
script = runpy.run_path({str(_SCRIPT)!r})
graph, state = nnx.split(nnx.eval_shape(script["make_state"]))
def function(state, tokens):
    parts = nnx.merge(graph, state)
    return script["update"](*parts, tokens), nnx.state(parts)
shapes, donated = (state, jax.ShapeDtypeStruct(script["BATCH"], "int32")), 0
"""
_BARE = """
import sys
from jax.experimental import topologies
devices = topologies.get_topology_desc(platform="cuda", target_config=sys.argv[-1], topology="1x1x1").devices
sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P())
shapes = jax.tree.map(lambda shape: jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding), shapes)
jax.jit(function, donate_argnums=donated).lower(*shapes).compile().memory_analysis()
"""
_OURS = """
import jaxhpc
jaxhpc.preflight(function, *shapes, gpu="H200")
"""
_SWEPT = """
import sys, jax, jax.numpy as jnp
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
def loss(weights, x):
    return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0].sum()
step = jax.jit(lambda weights, x: weights - jax.grad(loss)(weights, x), donate_argnums=0)
weights, x = jnp.ones((64, 4096, 4096)), jax.device_put(jnp.ones((int(sys.argv[2]), 4096)), rows)
for _ in range(10):
    weights = step(weights, x)
"""


def measure() -> Figures:
    if not (wheel := installed_wheel()):
        raise SystemExit('This group needs the GPU compiler: pip install ".[preflight,course]"')
    from jaxhpc.perf.preflight.gpus import gpu_named

    config = gpu_named("H200").target_config(int(wheel.cuda))
    python = ("env", "JAX_PLATFORMS=cpu", "TF_CPP_MIN_LOG_LEVEL=3", sys.executable, "-c")
    ours, bare = side_by_side(
        lambda: run(*python, _EXAMPLE + _OURS), lambda: run(*python, _EXAMPLE + _BARE, config), rounds=3
    )
    yield "preflight of 64 layers / a bare compile in a fresh process", ours, bare

    ours, bare = side_by_side(
        lambda: run(*_command(8192)),  # watching its memory would slow only this side
        lambda: run(*python, _SCRIPTS_STEP + _BARE, 8192, 6, config),
        rounds=3,
    )
    yield "preflight of a Flax script / a bare compile of its step", ours, bare
    yield "its memory / 1 GB", _examine(8192), _GB
    yield "the same at ten times the width", _examine(81920), _GB

    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(_SWEPT)
        command = (sys.executable, "-m", "jaxhpc", "preflight", script, "--gpu=H200")
        eight, one = side_by_side(
            lambda: run(*command, "--sweep=batch=8192,65536", "--gpus=1,2,4,8"),
            lambda: run(*command, "--set=batch=8192", "--gpus=2"),
            rounds=3,
        )
    yield "a sweep of 8 cases / one of them", eight, one


def _command(width: int) -> tuple[object, ...]:
    return sys.executable, "-m", "jaxhpc", "preflight", _SCRIPT, "--gpu=H200", "--json", "--", width, 6


def _examine(width: int) -> int:
    """Returns the most memory that the command, the script and the compiler had together."""
    printed, peak = run_with_peak(*_command(width))
    report = json.loads(printed)
    assert report["ended"] == "finished" and report["programs"][0]["calls"] == 50, report
    return peak
