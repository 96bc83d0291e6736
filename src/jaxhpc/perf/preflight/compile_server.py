"""The process that `Compiler` starts. XLA's GPU compiler runs here, with no GPU and no driver."""

import hashlib
import math
import os
import pickle
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxhpc.perf.preflight.compiled import Compiled, measure
from jaxhpc.perf.preflight.compiler import Exported
from jaxhpc.private_apis.of_jax import jax_has_started

_LONGEST_KEPT, _MOST_KEPT = 10**5, 500
"""The cases of a sweep share many small programs, such as those that make the weights."""
_ROUGH_KERNELS = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
"""The plan is made before the kernels are, and they never run, so it is a waste to optimise them."""
_LONGEST_ROUGH = 2**16
"""That saves up to a fifth of the time. But a longer program, such as an unrolled model, takes a sixth longer that way."""


def _compile(order: Exported, config: str | None, most_devices: int) -> Compiled:
    names, sizes, types = zip(*order.mesh, strict=True)
    if not jax_has_started():
        jax.config.update("jax_num_cpu_devices", max(most_devices, math.prod(sizes)))
    jax.config.update("jax_enable_x64", order.has_float64)
    exported = jax.export.deserialize(bytearray(order.program))
    if config:
        shape = f"1x1x{exported.nr_devices}"
        devices = topologies.get_topology_desc(platform="cuda", target_config=config, topology=shape).devices
    else:
        devices = jax.devices()[: exported.nr_devices]
    grid = np.array(devices).reshape(sizes)
    mesh = Mesh(grid, names, axis_types=tuple(AxisType[name] for name in types))

    def placed(sharding: Any, on_host: bool, may_choose: bool) -> Any:
        if sharding is None and may_choose and not on_host:
            return None
        spec = sharding.spec if sharding else jax.P()
        # On the abstract mesh, since a sharding on a GPU that is not there forgets its memory kind.
        return (
            NamedSharding(mesh.abstract_mesh, spec, memory_kind="pinned_host")
            if on_host
            else NamedSharding(mesh, spec)
        )

    # A sharding on one device may have no mesh, and then JAX cannot move it to ours.
    is_split = exported.nr_devices > 1
    ins = list(exported.in_shardings_jax(mesh) if is_split else [None] * len(exported.in_avals))
    outs = list(exported.out_shardings_jax(mesh) if is_split else [None] * len(exported.out_avals))
    ins = [placed(*pair, False) for pair in zip(ins, order.on_host[0], strict=True)]
    outs = [placed(*pair, True) for pair in zip(outs, order.on_host[1], strict=True)]
    shapes = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=s)
        for aval, s in zip(exported.in_avals, ins, strict=True)
    ]
    anchor = jax.ShapeDtypeStruct(
        (0,), "int8", sharding=NamedSharding(mesh, jax.P())
    )  # ties it to these devices
    jitted = jax.jit(
        lambda *flat: exported.call(*flat[:-1]),
        out_shardings=outs,
        donate_argnums=order.donated,
        keep_unused=True,
    )
    options = _ROUGH_KERNELS if config and len(order.program) < _LONGEST_ROUGH else None
    compiled = jitted.lower(*shapes, anchor).compile(options)
    return measure(compiled, list(zip(shapes, ins, strict=True)), outs)._replace(mesh=order.mesh)


def main() -> None:
    """Answers each order with a `Compiled`, or with the text of an error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that XLA prints is taken for an answer
    kept: dict[bytes, Compiled] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        order, config = pickle.load(sys.stdin.buffer)
        key = hashlib.sha256(pickle.dumps((order, config))).digest()
        try:
            answer: Compiled | str = kept.get(key) or _compile(order, config, most_devices=int(sys.argv[1]))
        except Exception as error:
            answer = str(error).partition("\n")[0] or repr(error)
        pickle.dump(answer, answers)
        answers.flush()
        if isinstance(answer, Compiled) and len(answer.text) < _LONGEST_KEPT and len(kept) < _MOST_KEPT:
            kept[key] = answer
        jax.clear_caches()


if __name__ == "__main__":
    main()
