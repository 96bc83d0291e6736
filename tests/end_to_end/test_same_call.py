"""A job computes what the same call computes in the program that submits it."""

import os
import sys
from pathlib import Path

import pytest
from support import finished, run, write

pytestmark = pytest.mark.lengthy


@pytest.fixture(autouse=True)
def on_the_local_site(clean_start):
    os.environ.update(JAXHPC_SITE="local", JAXHPC_SIMULATE_GPUS="1")


START = """\
import dataclasses, functools, os, pathlib, random, sys, threading
import jaxhpc

def check(function, *arguments, executor=None):
    there = (executor or jaxhpc.executor()).submit(function, *arguments).result()
    here = function(*arguments)
    assert there == here, f"the job gave {there}, but here it is {here}"
    return there
"""
JAX = "import jax, jax.numpy as jnp, numpy as np\n"
GUARD = 'if __name__ == "__main__":\n    main()\n'
# The job runs the script's top in the first form, and gets copies in the second.
each_form = pytest.mark.parametrize("end", [GUARD, "main()\n"], ids=["guard", "no guard"])


def submitting(code, status=0):
    return run(sys.executable, write("main.py", START + code), status=status)


CHANGED_SCRIPT = """\
CONFIG, SEED, MISSING = {"rate": 0.1}, random.randrange(10**9), object()

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    weight: float
    seed: int = dataclasses.field(default=random.randrange(10**9), metadata={"static": True})

def shifted_by(shift):
    return lambda x: x + shift

shifted = shifted_by(random.random())

@jax.jit
def scaled(model):
    return CONFIG["rate"] * model.weight

@functools.partial(jax.jit, static_argnums=1)
def jittered(x, count, shift=random.random()):
    return x + count * shift

def activation(x):
    return x

def train(model, mark, noise=random.random()):
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    names += [jittered.__name__, float(jittered(1, 2))]
    return float(scaled(model)), SEED, Model(0).seed, shifted(1), noise, activation(-1), mark is MISSING, names, sys.argv[1:]

def main():
    CONFIG["rate"] = 0.5
    globals()["activation"] = abs
    sys.argv.append("--quick")
    assert check(train, Model(1.0), MISSING)[0] == 0.5
"""


@pytest.mark.sampled
@each_form
def test_what_a_script_has_changed_or_drawn_at_random_arrives(end):
    submitting(JAX + CHANGED_SCRIPT + end)


CONFIG = """\
import functools, logging, random, threading
RATE, SEED, OPTIONS = 0.1, random.random(), {"depth": 1, "lock": threading.Lock()}
TABLE, NAMES, LOG = {}, {"a", "b", "c"}, logging.getLogger("lab")

class Base:
    width = 1

class Sizes(Base):
    def area(self):
        return self.width**2

def loss(x):
    return x

@functools.singledispatch
def describe(value):
    return "unknown"
"""
MODEL = """\
from lab import config
from lab.config import SEED, TABLE

def fit():
    from lab import late
    with config.OPTIONS["lock"]:
        sizes = config.Sizes().area(), config.OPTIONS["depth"], getattr(config, "extra")
    return config.RATE, SEED, dict(TABLE), sizes, config.loss(3), config.describe(1), late.STEPS
"""
CHANGED_MODULES = """\
from lab import config, late, model
from lab.config import TABLE

def train():
    TABLE["set"] = "in the call"
    return model.fit()

def main():
    config.RATE, config.Base.width, config.OPTIONS["depth"], config.extra, late.STEPS = 0.5, 4, 2, "new", 9
    config.loss = lambda x: x * x
    config.describe.register(int, lambda _: "a number")
    check(model.fit)
    check(train)
"""


def write_lab():
    write("lab/__init__.py", ""), write("lab/late.py", "STEPS = 1")
    write("lab/config.py", CONFIG), write("lab/model.py", MODEL)


def test_what_was_changed_in_the_projects_modules_arrives():
    write_lab()
    submitting(CHANGED_MODULES + GUARD)


def test_the_flags_of_absl_arrive():
    write(
        "lab.py",
        "from absl import flags\nRATE = flags.DEFINE_float('rate', 0.1, '')\ndef rate(): return RATE.value",
    )
    submitting("import lab\nlab.flags.FLAGS(['main.py', '--rate=0.5'])\nassert check(lab.rate) == 0.5")


def test_each_call_of_a_batch_has_the_variables_of_its_own_moment():
    write("lab/config.py", "RATE = 0")
    code = """\
from lab import config
executor, jobs, extra = jaxhpc.executor(), [], []
with executor.batch():
    for config.RATE in (1, 2):
        extra.append(0)
        jobs.append(executor.submit(lambda extra: (config.RATE, len(extra)), extra))
print([job.result() for job in jobs])
"""
    assert submitting(code).stdout == "[(1, 1), (2, 2)]\n"


SETTINGS = """\
jax.config.update("jax_default_prng_impl", "rbg")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_debug_nans", True)
jax.config.update("jax_num_cpu_devices", 3)
from lab import setup

def tried(function):
    try:
        return str(function())
    except Exception as error:
        return type(error).__name__

def compute():
    draws = [float(jax.random.normal(jax.random.key(0, impl=impl), (4,))[1]) for impl in (None, "threefry2x32")]
    checks = [lambda: jnp.ones((3, 1)) - jnp.ones(3), lambda: jnp.log(-jnp.ones(())), lambda: jnp.float32(1) + jnp.int32(1)]
    return draws, list(map(tried, checks)), str(jnp.ones(1).dtype), setup.SIZE

jax.config.update("jax_enable_x64", False)
with jax.threefry_partitionable(False), jax.numpy_dtype_promotion("strict"):
    assert check(compute)[1:3] == (["ValueError", "FloatingPointError", "TypePromotionError"], "float32")
executor = jaxhpc.executor(gpus=2)
executor.update_parameters(environment={"JAX_DEBUG_NANS": "0"})
assert executor.submit(lambda: (jax.device_count(), jax.config.jax_debug_nans)).result() == (2, False)
"""


def test_jaxs_settings_travel_unless_they_describe_the_machine_or_the_job_has_its_own():
    write("lab/setup.py", "import jax\njax.config.update('jax_enable_x64', True)\nSIZE = 1")
    submitting(JAX + SETTINGS)


MACHINE = """\
import os, pathlib, jax
DEVICES, COUNT = jax.devices(), jax.device_count()
BATCH, MESH = 8 * COUNT, jax.make_mesh((COUNT,), ("x",))
OPTIONS = {"rate": 0.1, "devices": jax.devices()}
OUTPUT, FILES = os.environ.get("JAXHPC_OUTPUT"), {"own": pathlib.Path(__file__)}

def describe():
    found = len(DEVICES), BATCH, MESH.size, len(OPTIONS["devices"]), OPTIONS["rate"]
    return *found, OUTPUT == os.environ["JAXHPC_OUTPUT"], FILES["own"] == pathlib.Path(__file__)
"""


def test_what_a_module_asks_of_the_machine_is_the_nodes():
    write("machine.py", MACHINE)
    code = "import machine\nmachine.OPTIONS['rate'] = 0.5\n"
    code += "print(jaxhpc.executor(gpus=2).submit(machine.describe).result())"
    assert submitting(code).stdout == "(2, 16, 2, 2, 0.5, True, True)\n"


REGISTRATIONS = """\
import fractions, shapes
from omegaconf import OmegaConf

def total(*nodes):
    class_of_the_call = nodes[-1]
    return jax.tree.leaves([*nodes[:-1], class_of_the_call(5)])

def main():
    @jax.tree_util.register_pytree_node_class
    class Local:
        def __init__(self, x):
            self.x = x
        def tree_flatten(self):
            return [self.x], None
        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)
    jax.tree_util.register_dataclass(shapes.Box)
    jax.tree_util.register_pytree_node(fractions.Fraction, lambda f: (f.as_integer_ratio(), None), divmod)
    assert check(total, shapes.Box(1), fractions.Fraction(2, 3), Local(4), Local) == [1, 2, 3, 4, 5]
    from lab import resolvers
    assert check(lambda: OmegaConf.create({"a": "${double:2}"}).a) == 4
"""


@pytest.mark.sampled
@pytest.mark.oldest_too
@each_form
def test_registrations_arrive_wherever_they_were_made(end):
    write("shapes.py", "import dataclasses\n@dataclasses.dataclass\nclass Box:\n    side: int")
    write(
        "lab/resolvers.py",
        "import omegaconf\nomegaconf.OmegaConf.register_new_resolver('double', lambda x: 2 * x)",
    )
    submitting(JAX + REGISTRATIONS + end)


GENERATORS = """\
import numpy as np
def draw(_=None):
    return random.random(), np.random.rand()
for _ in range(2):
    random.seed(1), np.random.seed(1)
    first = check(draw)
for _ in range(2):
    random.seed(1), np.random.seed(1)
    executor = jaxhpc.executor()
    draws = [job.result() for job in [*executor.map_array(draw, range(2)), executor.submit(draw)]]
    assert draws[0] == first == draw() and len({number for pair in draws for number in pair}) == 6
    print(draws)
"""


def test_a_seed_arrives_and_later_calls_draw_other_numbers():
    first, again = submitting(GENERATORS).stdout.splitlines()
    assert first == again


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("module", "change", "cause"),
    [
        ("VALUE = None", "lab.VALUE = open('log', 'w')", "lab.VALUE"),
        ("VALUE = open('first', 'w')", "lab.VALUE = open('second', 'w')", "lab.VALUE"),
        ("VALUE = (n for n in range(9))", "next(lab.VALUE)", "generator"),
        ("import equinox", "class Net(lab.equinox.Module): w: int\nlab.VALUE = Net(1)", "class Net"),
    ],
    ids=["a file", "another file", "a generator", "a copied Equinox module"],
)
def test_what_cannot_travel_is_refused_at_the_submit(module, change, cause):
    write("lab.py", f"{module}\ndef use(): return VALUE\ndef other(): return 1")
    code = f"import lab\n{change}\ncheck(lab.other)\nprint('sent')\njaxhpc.executor().submit(lab.use)"
    done = submitting(code, status=1)
    assert done.stdout == "sent\n" and cause in done.stderr.splitlines()[-1]
    assert not list(Path("runs").glob("use-*/job*"))


LARGE = """\
from lab import data
executor = jaxhpc.executor()
data.TABLE[0] = 1
for _ in range(2):
    check(data.first, executor=executor)
assert len({file.stat().st_ino for file in pathlib.Path("runs").glob("*/calls/value-*")}) == 1
executor.max_pickle_size_gb = 0.001
assert "data.TABLE" in str(executor.submit(data.first).exception())
data.TABLE[0] = 0
check(data.first, executor=executor)
"""


def test_a_large_variable_is_stored_once_and_one_past_the_limit_is_only_compared():
    write("lab/data.py", "import numpy\nTABLE = numpy.zeros(10**6)\ndef first(): return TABLE[0]")
    submitting(LARGE)


HYDRA_APP = """\
import hydra
random.seed(1)  # each task runs the whole program, as it would by hand
from lab import config, late, model
CONFIG, SEED = {"rate": 0.1}, random.random()

def compute():
    settings = [jax.config.jax_debug_nans, str(jnp.ones(1).dtype)]
    return repr([CONFIG, SEED, model.fit(), settings, np.random.rand()])

@hydra.main(version_base=None)
def application(_):
    return compute()

def main():
    CONFIG["rate"], config.RATE, config.extra, late.STEPS = 0.5, 0.5, "new", 9
    jax.config.update("jax_debug_nans", True)
    np.random.seed(3)
    with jax.enable_x64():
        application()
        pathlib.Path("here").write_text(compute())
"""


@pytest.mark.sampled
@each_form
def test_the_tasks_of_hydra_get_the_same(end):
    write_lab()
    write("app.py", START + JAX + HYDRA_APP + end)
    run(sys.executable, "app.py", "--multirun", "+n=1,2", "hydra/launcher=jaxhpc")
    results = [task["result"] for task in finished("last")]
    assert results == [Path("here").read_text()] * 2 and "float64" in results[0]
