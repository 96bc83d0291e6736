"""Each tutorial's main computation compiles at its large size, and fits the GPUs that its job file asks for.

The code is the notebook's own: its cells tagged `sizes` and `main` define things and allocate nothing.
"""

import json

import pytest
from support import ROOT, TUTORIALS, python

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("gpu_compiler")]

TRANSFORMER = """
import optax, train_transformer as t
gpus, (config, batch), optimiser = wants["nodes"] * wants["gpus"], t.SIZES["gpt2"], optax.adam(1e-4)
mesh = jax.sharding.AbstractMesh((gpus,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
state = jax.eval_shape(lambda: t.initial_state(config, optimiser))
state = jax.tree.map(lambda x: shape(*x.shape, dtype=x.dtype, sharding=jax.NamedSharding(mesh, jax.P())), state)
tokens = shape(batch, config.context + 1, dtype="int32", sharding=jax.NamedSharding(mesh, jax.P("data")))
must_fit(t.make_step(config, optimiser), state, tokens)
"""
CALLS = {
    "basics": 'must_fit(simulate_many, {"length": shape(), "damping": shape()}, shape(pendulums))',
    "install": "must_fit(lambda x: x @ x, shape(n, n))",
    "jit": "must_fit(fused, shape(points))",
    "offloading": """
w, x = shape(layers, width, width, sharding=on_device), shape(batch, width, sharding=on_device)
parked, count = shape(layers, width, width, sharding=on_host), shape()
plain, donating = (must_fit(step, w, (w, w), x, count).device_bytes for step in (plain_step, donating_step))
assert must_fit(by_layer_step, w, (parked, parked), x, count).device_bytes < donating <= plain
for gradient in gradients.values():
    must_fit(gradient, w, x)
must_fit(fetching_loss, parked, x)
""",
    "meshes": """
must_fit(sharded_gradient, shape(4, width, width, sharding=sharding(None, "x")), shape(batch, width, sharding=sharding("x")))
weights = jax.eval_shape(gpt.init, jax.random.key(0), config)
state = weights, jax.eval_shape(optimiser.init, weights)
state = jax.tree.map(lambda a: shape(*a.shape, dtype=a.dtype, sharding=sharding()), state)
must_fit(gpt_step, *state, shape(texts, config.context + 1, dtype="int32", sharding=sharding("x")))
four = plan(4, fully_sharded=True)
assert four.fits and {c.kind for c in four.collectives if c.bytes > 4} == {"all-gather", "reduce-scatter"}
""",
    "jobs": """
import runpy
sys.argv[1:] = []
fit = runpy.run_module("fit_wave")
must_fit(lambda w: jax.lax.scan(fit["descend"], w, length=200_000)[0], shape(16))
""",
    "multi_node": TRANSFORMER,
    "training": """
optimiser = make_optimiser(steps=1000)
weights = jax.eval_shape(lambda: gpt.init(jax.random.key(0), config))
tokens = shape(rows, config.context + 1, dtype="int32")
must_fit(make_step(optimiser), weights, jax.eval_shape(optimiser.init, weights), tokens)
""",
    "language_model": """
import dataclasses, fine_tune, gpt, optax
config, plan, optimiser = dataclasses.replace(gpt.GPT2, layers=6), fine_tune.PLANS["large"], optax.adam(1e-4)
mesh = jax.sharding.AbstractMesh((wants["nodes"],), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
trained, frozen = fine_tune.split(jax.eval_shape(lambda: gpt.init(jax.random.key(0), config)), plan.all_weights)
state = {"trained": trained, "moments": jax.eval_shape(optimiser.init, trained)}
state = jax.tree.map(lambda a: shape(*a.shape, dtype=a.dtype, sharding=jax.NamedSharding(mesh, jax.P())), state)
tokens = shape(plan.rows, plan.context + 1, dtype="int32", sharding=jax.NamedSharding(mesh, jax.P("data")))
must_fit(fine_tune.make_step(optimiser, config), state, frozen, tokens)
""",
    "precision": """
w = jax.eval_shape(partial(gpt.init, config=config), jax.random.key(0))
step = make_step(jax.value_and_grad(partial(gpt.loss, config=config)))
must_fit(step, w, jax.eval_shape(optimiser.init, w), shape(rows, config.context + 1, dtype="int32"))
""",
    "parallelism": """
grid, stored = plans(n)["combined"]
mesh = AbstractMesh(grid, AXES, AUTO)
w = jax.eval_shape(partial(gpt.init, config=config), jax.random.key(0))
place = lambda a, s: shape(*a.shape, dtype=a.dtype, sharding=s)
state = jax.tree.map(place, (w, jax.eval_shape(optimiser.init, w)), storage(mesh, stored))
tokens = shape(rows, config.context + 1, dtype="int32", sharding=on(mesh, P("data")))
must_fit(sharded_step(mesh, stored, config, jnp.float32), *state, tokens)
""",
    "pipeline": "must_fit(make_step(mesh, config, 8), *step_shapes(mesh, config, rows))",
    "pallas": 'must_fit(jax.value_and_grad(kernel_cross_entropy), shape(ROWS, 51200), shape(ROWS, dtype="int32"))',
    "data": """
w = jax.eval_shape(lambda: gpt.init(jax.random.key(0), timed_model))
must_fit(loss_and_gradient, w, shape(timed_rows, timed_model.context + 1, dtype="uint8"))
""",
    "gmres": "must_fit(jaxhpc.ops.gmres, shape(batch, 30, 30), shape(batch, 30))",
    "top_k": "for k in (10, 100):\n    must_fit(lambda x: jaxhpc.ops.top_k(x, k), shape(rows, length))",
    "nonzero": "must_fit(lambda x: jaxhpc.ops.nonzero(x, size=64 * n), shape(n, n, sharding=by_rows))",
    "profiling": "must_fit(train_step, shape(width, width), shape(batch, width))",
    "debugging": """
w = shape(layers, width, width)
for version in versions.values():
    must_fit(version, (w, w), shape(batch, width))
""",
    "heat": """
grid = shape(n, n, sharding=by_rows)
must_fit(jax.grad(loss), grid, grid, grid)
moments = (optax.ScaleByAdamState(shape(dtype="int32"), grid, grid), optax.EmptyState())
must_fit(improve, {"d": grid, "moments": moments}, grid, grid)
""",
}
PRELUDE = """
import sys, jax, jaxhpc
wants, large = {wants}, True
node = jaxhpc.initialize(gpus=wants["gpus"])
def shape(*sizes, dtype="float32", sharding=None):
    return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding)
def must_fit(function, *arguments):
    report = jaxhpc.preflight(function, *arguments, gpu="A100")
    print("checked", report)
    # The job files accept any GPU of capability 7.5, and the smallest of those has 15 GiB.
    assert report.fits and report.device_bytes < 0.75 * 15 * 2**30 and not report.findings
    assert report.gpus == wants["nodes"] * wants["gpus"]
    return report
"""


# jax-finufft's wheel has no GPU code, and the lesson on checkpoints trains the model of the one before it.
# Those on submitit and scaling ask for no GPU.
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name for name in TUTORIALS if name not in ("nufft", "checkpoints", "submitit", "scaling")],
)
def test_it_fits(name):
    notebook = json.loads(TUTORIALS[name].read_text())
    declared = notebook["metadata"]["jaxhpc"]
    request = declared.get("job", declared)
    wants = {"nodes": request.get("nodes", 1), "gpus": request["gpus"] or 1}
    cells = [
        "".join(cell["source"])
        for cell in notebook["cells"]
        if {"sizes", "main"} & set(cell["metadata"].get("tags", ()))
    ]
    code = "\n".join(
        [
            f"import sys; sys.path.insert(0, {str(ROOT / 'tutorials')!r})",
            PRELUDE.format(wants=wants),
            *cells,
            CALLS[name],
        ]
    )
    assert "checked Fits" in python(code, env={"JAXHPC_SIMULATE_GPUS": "1"}).stdout
