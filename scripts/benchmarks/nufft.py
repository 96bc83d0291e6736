"""8,000 modes from 4,000 points, as reported, and from 2 million. It needs the finufft extra."""

from functools import partial

import jax
import jax_finufft
import numpy as np

from benchmarks import Figures, contend, mesh_of_two
from jaxhpc import ops

_MODES = 8000


def measure() -> Figures:
    mesh, rng = mesh_of_two(), np.random.default_rng(0)
    split = partial(jax.device_put, device=jax.NamedSharding(mesh, jax.P("x")))
    grid = rng.standard_normal(_MODES).astype(np.complex64)
    for count in (4000, 2_000_000):
        x, c = (
            rng.uniform(-np.pi, np.pi, count).astype(np.float32),
            rng.standard_normal(count).astype(np.complex64),
        )
        cases = {
            1: (partial(jax_finufft.nufft1, _MODES), partial(ops.nufft1, _MODES, mesh=mesh), c, split(c)),
            2: (
                jax_finufft.nufft2,
                partial(ops.nufft2, mesh=mesh),
                grid,
                jax.device_put(grid, jax.NamedSharding(mesh, jax.P())),
            ),
        }
        for kind, (plain, ours, source, placed) in cases.items():
            contenders = {
                "one device": partial(jax.jit(plain), *jax.device_put((source, x))),
                "plain jit, sharded": partial(jax.jit(plain), placed, split(x)),
                f"ops.nufft{kind}": partial(jax.jit(ours), placed, split(x)),
            }
            exact = np.asarray(plain(source, x))

            def check(name: str, found: jax.Array, exact: np.ndarray = exact) -> None:
                assert np.linalg.norm(np.asarray(found) - exact) < 1e-3 * np.linalg.norm(exact), name

            print(f"  type {kind}, {count:,} points")
            warm = contend(contenders, check, rounds=15)
            for other in ("plain jit, sharded", "one device") if count > 4000 else ():
                yield f"ops.nufft{kind} / {other}", warm[f"ops.nufft{kind}"], warm[other]
