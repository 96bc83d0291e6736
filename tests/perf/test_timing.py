import time

import jax
import jax.numpy as jnp
import pytest

import jaxhpc
from jaxhpc.perf.timing import Timing

pytestmark = [pytest.mark.oldest_too, pytest.mark.optimised]


def test_the_first_call_is_kept_apart():
    @jax.jit
    def slow_to_trace(x):
        time.sleep(0.5)
        return x + 1

    timing = jaxhpc.measure(slow_to_trace, jnp.ones(3), repeats=7)
    assert timing.first >= 0.5 > timing.steady and len(timing.samples) == 7
    assert "CPU" in timing.hardware


def test_results_are_waited_for():
    results, heavy = [], jax.jit(lambda x: x @ x @ x)

    def call(x):
        assert all(result.is_ready() for result in results)
        results.append(heavy(x))
        return {"nested": [results[-1]]}

    jaxhpc.measure(call, jnp.ones((700, 700)), repeats=3)
    assert len(results) == 4


def test_median_and_spread():
    timing = Timing(2.0, (0.001, 0.002, 0.003, 0.004, 9.0), "X")
    assert repr(timing) == "first call 2 s, then 3 ms (spread 2 ms, 5 calls) on X"


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"measure\(f, x\)"):
        jaxhpc.measure(jnp.ones(3))
    with pytest.raises(ValueError, match="donates"):
        jaxhpc.measure(jax.jit(lambda x: x + 1, donate_argnums=0), jnp.ones(3))
