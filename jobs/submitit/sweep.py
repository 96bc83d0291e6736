"""Tries several learning rates as one job array, a GPU each:  python jobs/submitit/sweep.py

With no GPU, put JAXHPC_SIMULATE_GPUS=1 in front.
"""

import jaxhpc


def final_loss(rate: float) -> float:
    """Runs on the node. JAX is imported here, so the login node never starts it."""
    import jax
    import jax.numpy as jnp

    x = jnp.linspace(-1, 1, 100)
    loss = jax.jit(lambda slope: jnp.mean((slope * x - 3 * x) ** 2))
    slope = 0.0
    for _ in range(20):
        slope -= rate * jax.grad(loss)(slope)
    return float(loss(slope))  # a plain number: a JAX array would start JAX where it is read


rates = [0.01, 0.1, 0.3]
executor = jaxhpc.executor(gpus=1, mem="4G", time="10m", max_running=2)
jobs = executor.map_array(final_loss, rates)
losses = {rate: job.result() for rate, job in zip(rates, jobs, strict=True)}
for rate, loss in losses.items():
    print(f"rate {rate:<5} loss {loss:.3g}")
print("best:", min(losses, key=losses.get))
