from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType

from jaxhpc import ops

SPECIAL = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-42, -1e-42])
SHAPES = [
    ((13, 20_481), 10),
    ((4, 4, 16_384), 1),
    ((2, 7000), 100),
    ((1025,), 16),
    ((2, 50), 50),
    ((0, 2000), 3),
    ((2, 2000), 0),
]

pytestmark = pytest.mark.optimised


def assert_same(found, expected):
    for got, want in zip(found, expected, strict=True):
        assert (got.dtype, got.shape, np.asarray(got).tobytes()) == (
            want.dtype,
            want.shape,
            np.asarray(want).tobytes(),
        )


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param("float32", marks=pytest.mark.oldest_too),
        "bfloat16",
        "float16",
        "float64",
        "int32",
        "uint8",
    ],
)
@settings(max_examples=25)
@given(
    st.sampled_from(SHAPES),
    st.sampled_from([0, 2, 10**4]),
    st.sampled_from([0, 1e-4, 0.5]),
    st.sets(st.integers(0, 7), min_size=1),
    st.booleans(),
)
def test_it_equals_lax_top_k_bit_for_bit(dtype, case, spread, share, specials, negative):
    (shape, k), rng = case, np.random.default_rng(len(specials))
    values = rng.integers(-spread, 1 if negative else spread + 1, shape) - negative
    if "float" in dtype:
        values = np.where(rng.random(shape) < share, rng.choice(SPECIAL[sorted(specials)], shape), values)
    with jax.enable_x64(dtype == "float64"):
        x = jnp.asarray(values.astype(jnp.dtype(dtype)))
        assert_same(ops.top_k(x, k), lax.top_k(x, k))


@pytest.mark.oldest_too
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16"])
@pytest.mark.parametrize("end", ["min", "max"])
def test_integers_at_the_ends_of_their_range(dtype, end):
    """Their bits, read as float32, are NaNs and zeros."""
    limit, inwards = getattr(np.iinfo(dtype), end), 1 if end == "min" else -1
    x = jnp.asarray((limit + inwards * np.random.default_rng(0).integers(0, 3000, (3, 5000))).astype(dtype))
    assert_same(ops.top_k(x, 7), lax.top_k(x, 7))


@pytest.mark.oldest_too
def test_vmap_and_grad():
    x = jax.random.normal(jax.random.key(0), (2, 270_000)).round(1)
    assert_same(jax.vmap(partial(ops.top_k, k=5))(x), lax.top_k(x, 5))
    ours, theirs = (
        jax.jit(jax.grad(lambda x, f=f: (f(x, 5)[0] * jnp.arange(5)).sum()))(x)
        for f in (ops.top_k, lax.top_k)
    )
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.oldest_too
def test_sharded_rows_stay_where_they_are(axis_type):
    x = jax.random.normal(jax.random.key(0), (12, 30_001))
    sharded = jax.device_put(
        x, jax.NamedSharding(jax.make_mesh((4,), ("x",), axis_types=(axis_type,)), jax.P("x"))
    )
    assert_same(ops.top_k(sharded, 5), lax.top_k(x, 5))
    gathered = [
        line
        for line in jax.jit(partial(ops.top_k, k=5)).lower(sharded).compile().as_text().splitlines()
        if " all-gather(" in line
    ]
    assert not any("30001" in line for line in gathered)


@pytest.mark.oldest_too
def test_too_large_a_k_is_refused():
    with pytest.raises(ValueError, match="k"):
        ops.top_k(jnp.ones(3), 4)
