"""Replaces arrays by their shapes, on a mesh of the size that is asked about."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxhpc.errors import BadInput


def as_shapes(args: Any, gpus: int | None, on_this_machine: bool) -> Any:
    def shape_of(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
            return leaf  # a number, or a static argument
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding):
            mesh = _resized(sharding.mesh, gpus, on_this_machine)
            sharding = NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
        elif sharding is not None and not on_this_machine and "host" not in (sharding.memory_kind or ""):
            sharding = None  # one device of this machine says nothing of the GPU
        elif not getattr(leaf, "committed", True):
            sharding = None
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype) if isinstance(leaf, np.ndarray) else leaf.dtype
        return jax.ShapeDtypeStruct(
            leaf.shape, dtype, sharding=sharding, weak_type=getattr(leaf, "weak_type", False)
        )

    return jax.tree.map(shape_of, args)


def _resized(mesh: Any, gpus: int | None, on_this_machine: bool) -> Any:
    if gpus not in (None, mesh.size) and mesh.axis_names:
        rest = mesh.axis_sizes[1:]
        if gpus % math.prod(rest):
            raise BadInput(
                f"The arguments' mesh {dict(mesh.shape)} cannot be stretched to {gpus} GPUs along its first axis."
            )
        mesh = AbstractMesh((gpus // math.prod(rest), *rest), mesh.axis_names, axis_types=mesh.axis_types)
    if not (on_this_machine and isinstance(mesh, AbstractMesh)):
        return mesh
    if mesh.size > jax.device_count():
        raise BadInput(
            f'This machine has {jax.device_count()} of the {mesh.size} devices. Name a card, as in gpu="A100".'
        )
    devices = np.array(jax.devices()[: mesh.size]).reshape(mesh.axis_sizes)
    return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)
