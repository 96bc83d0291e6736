import jax

# Before any test has started JAX: the sharded cases need devices.
jax.config.update("jax_num_cpu_devices", 4)
