import sys


def jax_has_started() -> bool:
    """JAX has no public way to ask that does not start it."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(bridge.backends_are_initialized())
