"""Twenty uniform random 30 x 30 systems, one call each, as reported."""

from functools import partial

import jax
import numpy as np
import scipy.sparse.linalg

from benchmarks import Figures, contend
from jaxhpc import ops


def measure() -> Figures:
    rng = np.random.default_rng(0)
    matrices, vectors = rng.random((20, 30, 30)), rng.random((20, 30))

    def each(solve: object, on_device: bool = True) -> object:
        systems = list(zip(matrices, vectors, strict=True))
        systems = jax.device_put(systems) if on_device else systems
        return lambda: [solve(a, b) for a, b in systems]

    def check(name: str, solutions: list[np.ndarray]) -> None:
        residuals = np.linalg.norm(vectors - np.einsum("sij,sj->si", matrices, np.asarray(solutions)), axis=1)
        converged = int((residuals <= 1e-5 * np.linalg.norm(vectors, axis=1)).sum())
        print(f"    {name}: {converged} of 20 converge")
        assert converged == 20 or "20" in name

    def scipys(a: np.ndarray, b: np.ndarray, restart: int) -> np.ndarray:
        return scipy.sparse.linalg.gmres(a, b, atol=1e-5, restart=restart)[0]

    with jax.enable_x64():  # as SciPy computes
        ours = {
            "ops.gmres": each(lambda a, b: ops.gmres(a, b).x),
            "SciPy at restart 30": each(partial(scipys, restart=30), False),
        }
        warm = contend(ours | {"a direct solve": each(jax.jit(jax.numpy.linalg.solve))}, check, rounds=15)
        jaxs = jax.jit(lambda a, b: jax.scipy.sparse.linalg.gmres(a, b, atol=1e-5, restart=20)[0])
        contend(
            {
                "JAX at restart 20": each(jaxs),
                "SciPy at restart 20": each(partial(scipys, restart=20), False),
            },
            check,
            rounds=1,
        )
    yield "ops.gmres / SciPy at restart 30", warm["ops.gmres"] / 20, warm["SciPy at restart 30"] / 20
