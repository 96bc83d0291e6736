"""Other people's libraries, used as their own docs use them."""

import sys
from pathlib import Path

import equinox as eqx
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as orbax
import pytest
from checkpointing import kept, restore, save
from support import run, write

from jaxhpc import Checkpointer, load

pytestmark = pytest.mark.lengthy


def equinox_state(seed):
    key = jax.random.key(seed)
    layers = [eqx.nn.MLP(2, 2, 4, 1, key=key), eqx.nn.Dropout(0.1 + seed / 10), eqx.nn.Lambda(jnp.tanh)]
    model = eqx.nn.Sequential(layers)
    norm = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    return {"model": model, "norm": norm, "adam": optax.adam(1).init(eqx.filter(model, eqx.is_array))}


@pytest.mark.oldest_too
def test_a_whole_equinox_model():
    save([trained := equinox_state(1)])
    assert eqx.tree_equal(restore(equinox_state(0))[0], trained)
    assert eqx.tree_equal(load("c", like=eqx.filter_eval_shape(equinox_state, 0)["model"]), trained["model"])
    weight = trained["model"].layers[0].layers[1].weight
    assert (load("c")["model"]["layers"][0]["layers"][1]["weight"] == weight).all()
    plain = orbax.StandardCheckpointer().restore(
        Path("c/1").absolute(), eqx.filter(equinox_state(0), eqx.is_array)
    )
    assert (plain["model"].layers[0].layers[1].weight == weight).all()


def test_a_weight_that_the_model_no_longer_has_is_refused():
    save([eqx.nn.Linear(2, 2, key=jax.random.key(0))])
    with pytest.raises(ValueError, match=r"it has state\.bias, and your state does not"):
        restore(eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0)))


def dataset():
    return iter(grain.MapDataset.range(50).shuffle(seed=0).to_iter_dataset().batch(2))


def data_loader():
    sampler = grain.samplers.IndexSampler(50, shuffle=True, seed=0, num_epochs=1)
    return iter(grain.DataLoader(data_source=list(range(50)), sampler=sampler))


@pytest.mark.oldest_too
@pytest.mark.parametrize("make", [dataset, data_loader])
def test_a_grain_iterator_or_its_state(make):
    batches = make()
    with Checkpointer("c") as checkpoints:
        next(batches)
        checkpoints.update(1, {"whole": batches, "state": batches.get_state()})
        expected = next(batches)
    whole, by_hand = make(), make()
    by_hand.set_state(restore({"whole": whole, "state": by_hand.get_state()})[0]["state"])
    load("c", like={"whole": (loaded := make())})
    np.testing.assert_array_equal([next(whole), next(by_hand), next(loaded)], [expected] * 3)


def nnx_state(seed):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)])
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.layers[1](self.layers[0](x)))

    model = Model(nnx.Rngs(seed))
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)}


@pytest.mark.flax
def test_a_whole_nnx_model_is_restored_in_place_and_loaded_as_a_copy():
    from flax import nnx

    trained, x = nnx_state(1), jnp.arange(16.0).reshape(8, 2)
    with Checkpointer("c") as checkpoints:
        checkpoints.update(1, trained)
        expected = trained["model"](x)  # which changes its statistics and its random stream
    other = nnx_state(0)
    model, untrained = other["model"], nnx_state(0)["model"](x)
    for like in (model, nnx.eval_shape(lambda: nnx_state(0)["model"])):
        assert (load("c", like={"model": like})["model"](x) == expected).all()
    assert (model(x) == untrained).all()
    with Checkpointer("c") as checkpoints:
        assert checkpoints.restore(other, donate=True)[0]["model"] is model
    assert (model(x) == expected).all()

    graph, abstract = nnx.split(nnx.eval_shape(lambda: nnx_state(0)))
    assert (nnx.merge(graph, load("c", like=abstract))["model"](x) == expected).all()
    plain = orbax.StandardCheckpointer().restore(Path("c/1").absolute(), abstract)
    assert (nnx.merge(graph, plain)["model"](x) == expected).all()


@pytest.mark.flax
def test_tied_weights_stay_tied():
    def tied(seed):
        model = nnx_state(seed)["model"]
        model.readout = model.layers[0]
        return model

    save([tied(1)])
    for model in (restore(tied(0))[0], load("c", like=tied(0))):
        assert model.readout is model.layers[0] and (model.readout.kernel == tied(1).readout.kernel).all()


@pytest.mark.flax
def test_a_module_that_is_no_pytree_goes_in_as_its_state():
    from flax import nnx

    class Model(nnx.Module, pytree=False):
        def __init__(self, value):
            self.weight = nnx.Param(jnp.full(1, value))

    with pytest.raises(ValueError, match=r"Give nnx\.state"):
        restore(model := Model(0))
    save([nnx.state(Model(1))])
    nnx.update(model, restore(nnx.state(model))[0])
    assert model.weight[0] == 1


@pytest.mark.flax
def test_linens_train_state():
    from flax import linen
    from flax.training.train_state import TrainState

    def state(seed):
        params = (model := linen.Dense(2)).init(jax.random.key(seed), jnp.ones(2))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1))

    trained = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state(1))
    save([trained])
    assert restore(state(0))[0].step == 1 and kept() == [1]
    assert (load("c", like={"params": state(0).params})["params"]["kernel"] == trained.params["kernel"]).all()


GRAIN_WORKERS = """\
import grain, jaxhpc, os, signal, sys
if __name__ == "__main__":
    data = grain.MapDataset.range(10**4).shuffle(seed=0).to_iter_dataset()
    batches = iter(data.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))
    with jaxhpc.Checkpointer(sys.argv[1]) as checkpoints:
        state, start = checkpoints.restore([batches, []])
        for step in range(start, 6):
            if step == 3 and sys.argv[2:] and not start:
                os.killpg(0, signal.SIGTERM)
                while True:
                    next(batches)
            state[1].append(next(batches))
            checkpoints.update(step + 1, state)
"""


@pytest.mark.slow
def test_grains_workers_are_killed_by_the_signal():
    script = write("s.py", GRAIN_WORKERS)
    run(sys.executable, script, "whole")
    for status in (144, 0):
        run(sys.executable, script, "c", "evict", status=status, start_new_session=True)
    assert kept() == [3, 6] and load("c")[1] == load("whole")[1]
