"""A training step of the course's model, beside the same model written with stock Flax NNX layers."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks import Figures, contend, run

sys.path.insert(0, str(Path(__file__).absolute().parents[2] / "tutorials"))
import corpus
import gpt

# Each size: the model, the rows of a batch, and how many steps are timed.
_SIZES = {
    "small": (gpt.SMALL, 16, 201),
    "3 million weights": (gpt.Config(vocabulary=256, context=128, width=256, layers=4, heads=4), 8, 81),
}


class Block(nnx.Module):
    def __init__(self, config: gpt.Config, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(config.width, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(config.heads, config.width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(config.width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(config.width, 4 * config.width, rngs=rngs)
        self.down = nnx.Linear(4 * config.width, config.width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Model(nnx.Module):
    def __init__(self, config: gpt.Config, rngs: nnx.Rngs) -> None:
        self.token = nnx.Embed(config.vocabulary, config.width, rngs=rngs)
        self.position = nnx.Embed(config.context, config.width, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.final_norm = nnx.LayerNorm(config.width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = (
            self.token(tokens) + self.position(jnp.arange(tokens.shape[1])),
            nnx.make_causal_mask(tokens),
        )
        for block in self.blocks:
            x = block(x, mask)
        return self.token.attend(self.final_norm(x))


def _in_flax(weights: dict, config: gpt.Config) -> Model:
    """Returns a Flax model that has these weights."""

    def fill(module: nnx.Module, arrays: dict) -> None:
        for name, array in arrays.items():
            parameter = getattr(module, "kernel" if name == "matrix" else name)
            parameter[...] = array.reshape(parameter.shape)  # Flax gives the heads an axis of their own

    model = Model(config, nnx.Rngs(0))
    fill(model.token, {"embedding": weights["token"]})
    fill(model.position, {"embedding": weights["position"]})
    fill(model.final_norm, weights["final_norm"])
    for layer, block in enumerate(model.blocks):
        heads = block.attention
        in_attention = {"query": heads.query, "key": heads.key, "value": heads.value, "merge": heads.out}
        for name, arrays in weights["blocks"].items():
            module = in_attention[name] if name in in_attention else getattr(block, name)
            fill(module, {kind: array[layer] for kind, array in arrays.items()})
    return model


def _trainer(loss: Callable, weights: object, tokens: jax.Array) -> Callable[[], jax.Array]:
    """Returns a function that takes the next step of AdamW, waits for it, and returns its loss."""
    optimiser = optax.adamw(1e-3)

    @partial(jax.jit, donate_argnums=0)
    def step(state: tuple, tokens: jax.Array) -> tuple[tuple, jax.Array]:
        weights, moments = state
        value, gradient = jax.value_and_grad(loss)(weights, tokens)
        updates, moments = optimiser.update(gradient, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    state = jax.tree.map(jnp.array, (weights, optimiser.init(weights)))  # a copy, since it is donated

    def next_step() -> jax.Array:
        nonlocal state
        state, value = jax.block_until_ready(step(state, tokens))
        return value

    return next_step


def _compare(config: gpt.Config, rows: int, rounds: int) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    # With noise, no bias is 0 and no scale is 1, so a weight in the wrong place would change the loss.
    weights = jax.tree.map(
        lambda array: array + 0.05 * rng.standard_normal(array.shape, np.float32),
        gpt.init(jax.random.key(0), config),
    )
    tokens = jnp.asarray(corpus.batch(corpus.load()[0], 0, rows, config.context))
    # Flax gets its fastest form: plain jax.jit on the split model, without the cost of nnx.jit in each call.
    graph, state = nnx.split(_in_flax(weights, config))

    def flax_loss(state: nnx.State, tokens: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, state)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    ours, theirs = (
        _trainer(partial(gpt.loss, config=config), weights, tokens),
        _trainer(flax_loss, state, tokens),
    )
    losses: dict[str, list[float]] = {}
    contenders = {"gpt.py": ours, "Flax NNX": theirs}

    def note_losses(name: str, first: jax.Array) -> None:
        losses[name] = [float(first), float(contenders[name]())]  # the second depends on the gradient

    warm = contend(contenders, note_losses, rounds)
    np.testing.assert_allclose(*losses.values(), rtol=1e-5 if jax.default_backend() == "cpu" else 1e-3)
    return warm["gpt.py"], warm["Flax NNX"]


def _compare_with_memory_kept(name: str) -> tuple[float, float]:
    """Compares them in a process whose allocator keeps its memory between steps, as a GPU's does.

    By default, glibc gives a large step's 110 MB back to the kernel, and then spends a sixth of the next on page faults.
    """
    keeping = ["MALLOC_ARENA_MAX=1", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**32}"]
    scripts = Path(__file__).absolute().parents[1]
    printed = run("env", "-C", scripts, *keeping, sys.executable, "-m", __name__, name)
    ours, theirs = map(float, printed.split()[-2:])
    return ours, theirs


def measure() -> Figures:
    for name, size in _SIZES.items():
        yield f"{name}: a step of gpt.py / of Flax NNX", *_compare(*size)
    yield "the same, with memory kept between steps", *_compare_with_memory_kept("3 million weights")


if __name__ == "__main__":
    print(*_compare(*_SIZES[sys.argv[1]]))
