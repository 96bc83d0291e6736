"""Turns any pytree of arrays and numbers into arrays that Orbax can store, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxhpc.errors import BadInput

_NUMBERS = (bool, int, float, complex)
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)


def named_leaves(state: Any) -> dict[str, Any]:
    leaves = {f"state{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(state)}
    for name, leaf in leaves.items():
        if not isinstance(leaf, _NUMBERS + _ARRAYS) or str(getattr(leaf, "dtype", ""))[:2] in (
            "ob",
            "<U",
            "|S",
        ):
            raise BadInput(
                f"{name} is a {type(leaf).__name__}. A checkpoint holds arrays and numbers: leave it out."
            )
    if not leaves:
        raise BadInput("The state is empty. Give the arrays to keep, in dicts, lists or tuples.")
    return leaves


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def describe(leaf: Any) -> dict[str, Any]:
    """A Python number has no dtype to hold it to: after one step it is often an array."""
    return {"shape": list(np.shape(leaf)), "dtype": None if type(leaf) in _NUMBERS else str(leaf.dtype)}


def stored_shape(leaf: Any) -> tuple[int, ...]:
    return tuple(jax.eval_shape(jax.random.key_data, leaf).shape if _is_key(leaf) else np.shape(leaf))


def global_sharding(leaf: Any) -> Any:
    """None for what each process has a copy of, or one of its own."""
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or not getattr(leaf, "committed", True):
        return None
    return None if jax.process_count() > 1 and sharding.is_fully_addressable else sharding


def to_stored(leaf: Any) -> tuple[Any, int | None]:
    """Returns the array, and the number of ranks if it stacks a different value from each, such as a random key."""
    data = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    if global_sharding(leaf) is not None:
        return data, None
    own = np.array(data)  # a copy, since the caller may change it while it is written
    if jax.process_count() == 1:
        return own, None
    # As bytes, which JAX does not round to 32 bits.
    rows = np.asarray(multihost_utils.process_allgather(np.frombuffer(own.tobytes(), np.uint8)))
    if (rows == rows[0]).all():
        return own, None
    return rows.view(own.dtype).reshape(len(rows), *own.shape), len(rows)


def from_stored(data: Any, like: Any) -> Any:
    if type(like) in _NUMBERS:
        return np.asarray(data).item()
    if isinstance(like, np.ndarray | np.generic):
        return np.array(data) if isinstance(like, np.ndarray) else like.dtype.type(data)
    if not isinstance(data, jax.Array):
        placed = getattr(like, "committed", True) and like.sharding is not None
        data = jax.device_put(data, like.sharding) if placed else jnp.asarray(data)
    return jax.random.wrap_key_data(data, dtype=like.dtype) if _is_key(like) else data
