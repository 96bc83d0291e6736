"""`jaxhpc.initialize`: node start-up for code that is already running."""

import os
import sys

from jaxhpc import environment
from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.node.startup import Node, already_checked, prepare, this_node
from jaxhpc.wording import counted


def initialize(gpus: int | None = None) -> Node:
    """Makes sure that JAX will have `gpus` GPUs. Call it before the first JAX array is made.

    By hand on a machine with no card, the GPUs are simulated by CPU devices. In a job, or where a card is
    there but unusable, it raises. A count given to `jaxhpc run` or to the job comes before `gpus`.
    """
    if gpus is not None and (isinstance(gpus, bool) or not isinstance(gpus, int) or gpus < 0):
        raise BadInput(f"gpus is {gpus!r}. Give the number of GPUs, 0 or more.")
    node = already_checked()
    if node is None:
        if gpus is None:
            return this_node(None)
        node = _check_running_jax(gpus) if _jax_has_started() else _configure(gpus)
    if node.simulated:
        print(f"jaxhpc: using {node}. Times measured here are not a GPU's.")
    elif gpus is not None and node.gpus != gpus:
        print(f"jaxhpc: the code asks for {counted(gpus, 'GPU')}, but it was started with {node}.")
    return node


def _jax_has_started() -> bool:
    # JAX has no public way to ask that does not start it.
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(bridge.backends_are_initialized())


def _configure(gpus: int) -> Node:
    node, changes = prepare(gpus)
    environment.adopt(environment.changed_environment(changes))
    if jax := sys.modules.get("jax"):  # it read the environment when it was imported
        jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
        jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", -1)))
    return node


def _check_running_jax(gpus: int) -> Node:
    devices = sys.modules["jax"].local_devices()
    cards = tuple(device.device_kind for device in devices if device.platform != "cpu")
    if 0 < gpus <= len(cards) and not environment.simulation_wanted():
        return this_node(gpus, cards)
    node, _ = prepare(gpus)
    if node.on_gpu or cards or len(devices) < gpus:
        raise JaxhpcError(
            f"Asked for {counted(gpus, 'GPU')}, but JAX has already started, with "
            f"{counted(len(devices), devices[0].platform.upper() + ' device')}, and that cannot be changed. "
            "Restart the kernel or the program, and call jaxhpc.initialize before anything that uses JAX."
        )
    return node
