"""Fits a small network to a wave. An ordinary script: it knows nothing of schedulers."""

import argparse
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.1)
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--steps", type=int, default=2000)
options = parser.parse_args()

x = jnp.linspace(-3, 3, 200)
slopes, shifts = jax.random.normal(jax.random.key(0), (2, options.width))
features = jnp.tanh(x[:, None] * slopes + shifts) / options.width**0.5


def loss(weights):
    return jnp.mean((features @ weights - jnp.sin(x)) ** 2)


def descend(weights, _):
    return weights - options.rate * jax.grad(loss)(weights), None


weights, _ = jax.lax.scan(descend, jnp.zeros(options.width), length=options.steps)
print(f"loss {loss(weights):.5f} on {jax.devices()[0]}")

# Each task has a folder of its own, and `jaxhpc status` shows the result.json in it.
output = Path(os.environ.get("JAXHPC_OUTPUT", "."))
(output / "result.json").write_text(json.dumps({"loss": float(loss(weights))}))
jnp.save(output / "prediction.npy", features @ weights)
