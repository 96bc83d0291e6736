import fcntl
import inspect
import os
import re
import shutil
import signal
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock
from zlib import crc32

import pytest
from support import ROOT, SOFTWARE, run, unavailable

from jaxhpc._util.versions import installed_versions

_FLAT_NAMES = (
    "CUDADriverVersion = 12.4\nCUDACapability = 8.0\nSTARTD_ATTRS = CUDADriverVersion CUDACapability"
)
# Each private cluster: its scheduler, extra configuration, and whether Slurm keeps accounts.
CLUSTERS = {
    "htcondor": ("htcondor", "use POLICY : HOLD_IF_MEMORY_EXCEEDED", True),
    "orangegrid": ("htcondor", _FLAT_NAMES + "\nDedicatedScheduler =\nSUBMIT_ALLOW_GETENV = false", True),
    "orangegrid-parallel": ("htcondor", _FLAT_NAMES, True),
    "slurm": ("slurm", "PartitionName=graceful Nodes=node[1-2] PriorityTier=1 GraceTime=300", True),
    "htcondor-to-stop": ("htcondor", "", True),
    "slurm-to-stop": ("slurm", "MessageTimeout=3", False),
    "slurm-to-pause": ("slurm", "MessageTimeout=2", False),
    "slurm-no-accounting": ("slurm", "MaxArraySize=4\nMinJobAge=2", False),
    "slurm-awkward": ("slurm", "", True),
    "slurm-two-hosts": ("slurm", "", False),
    "slurm-apptainer": ("slurm", "", False),
    "slurm-network-disk": ("slurm", "", False),
    "htcondor-apptainer": ("htcondor", "DEFAULT_USERLOG_FORMAT_OPTIONS = JSON, UTC, SUB_SECOND", True),
    "htcondor-apptainer-no-shared-disk": ("htcondor", "", True),
}
_BUSIEST = ("htcondor", "slurm")
_OPTIONS = (
    "awkward",
    "two-hosts",
    "apptainer",
    "network-disk",
    "no-shared-disk",
)  # as a cluster's name has them

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

try:
    from hypothesis import settings
except ImportError:  # the GPU-marked tests need only pytest
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def _cluster_of(item):
    """Names the cluster that a test will ask for, if its parameters or its text show that."""
    values = getattr(getattr(item, "callspec", None), "params", {}).values()
    named = [value.partition("/")[0] for value in values if isinstance(value, str)]
    named += re.findall(r'use_cluster\("([\w-]+)"', inspect.getsource(item.function))
    named += ["slurm"] * ("server" in item.fixturenames)
    is_on_a_cluster = "use_cluster" in item.fixturenames
    return next((name for name in named if name in CLUSTERS and is_on_a_cluster), None)


def _leave_repeats_to_slow(items):
    """Keeps CI within its time. Of the cases of a test that differ only in their site, it takes one scheduler's.

    The test's name decides which. A test that is marked `every_site` keeps them all.
    """
    repeats = defaultdict(list)
    for item in items:
        parameters = dict(getattr(getattr(item, "callspec", None), "params", {}))
        is_exempt = any(map(item.get_closest_marker, ["slow", "everyday", "every_site"]))
        if not is_exempt and parameters.pop("site", None) in ("local", *_BUSIEST, "slurm-no-accounting"):
            repeats[item.function, repr(parameters)].append(item)
    for (function, others), cases in repeats.items():
        by_site = {item.callspec.params["site"]: item for item in cases}
        if by_site.keys() >= set(_BUSIEST):
            del by_site[_BUSIEST[crc32(f"{function.__name__}{others}".encode()) % 2]]
            for item in by_site.values():
                item.add_marker(pytest.mark.slow)


def _sample(items):
    """Of a test that is marked `sampled`, CI takes the first case and every third after it."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            cases[item.function].append(item)
            if len(cases[item.function]) % 3 != 1:
                item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """Puts the tests of one cluster together, so that a worker starts it once, and stops it when it moves on.

    The other tests are spread among them, so that those which compute fill the waits of those on a scheduler.
    """
    clusters = {item: _cluster_of(item) for item in items}
    turns = [cluster for cluster in clusters.values() if cluster] or [None]
    order = [*(name for name in CLUSTERS if name not in _BUSIEST), *_BUSIEST, None]

    def place(item):
        chance = crc32(item.nodeid.encode())
        is_long = any(map(item.get_closest_marker, ["install", "tutorial"]))
        if is_long and not clusters[item]:
            return -1, not item.get_closest_marker("install"), chance
        return order.index(clusters[item] or turns[chance % len(turns)]), not is_long, chance

    _leave_repeats_to_slow(items)
    _sample(items)
    items.sort(key=place)
    for item, cluster in clusters.items():
        if cluster and cluster not in _BUSIEST:  # one worker takes all of its tests
            item.add_marker(pytest.mark.xdist_group(cluster))


def _choose_optimisation(test):
    """Turns LLVM's optimiser off, unless the test needs it. For a tiny program it is half of the CPU time."""
    is_off = not any(map(test.get_closest_marker, ["optimised", "slow", "gpu"]))
    if is_off:
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_disable_most_optimizations", is_off)


@pytest.fixture(autouse=True)
def clean_start(request, tmp_path, monkeypatch):
    """Each test runs by hand, in an empty folder, in an active environment, with no scheduler on PATH."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        for name in list(os.environ):
            if re.match("JAXHPC_|JAX_|XLA_|SLURM_|SBATCH_|_?CONDOR_|CONDA_|PYTHONDONTWRITE", name):
                del os.environ[name]
        folders = [
            f for f in os.get_exec_path() if os.access(f, os.X_OK) and not Path(f, "as-pool-user").exists()
        ]
        os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *folders])
        os.environ["VIRTUAL_ENV"] = sys.prefix
        # Tests share the cores, so a library's idle threads must sleep, and not spin.
        os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="PASSIVE")
        _choose_optimisation(request.node)
        os.environ["JAXHPC_LOCAL_QUEUE"] = f"test-{os.getpid()}"
        yield


@contextmanager
def _practice_cluster(name):
    scheduler, extra, accounting = CLUSTERS[name]
    script = ROOT / "scripts/practice_cluster.sh"
    with tempfile.TemporaryDirectory(prefix="jx", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        Path(folder, "extra").write_text(extra + "\n")
        settings = {
            "JAXHPC_PRACTICE_DIR": folder,
            "JAXHPC_PRACTICE_SOFTWARE": str(SOFTWARE),
            "JAXHPC_PRACTICE_CONFIG": f"{folder}/extra",
            "JAXHPC_PRACTICE_OPTIONS": " ".join(option for option in _OPTIONS if option in name),
            "JAXHPC_PRACTICE_DISK_SECONDS": "15",
            "JAXHPC_PRACTICE_ACCOUNTING": str(int(accounting)),
        }
        with SOFTWARE.with_suffix(".lock").open("w") as lock:  # parallel workers share downloads and ports
            fcntl.flock(lock, fcntl.LOCK_EX)
            started = run(script, "start", scheduler, env=settings, status=None)
        if started.returncode:
            unavailable(f"{scheduler} could not be started: {started.stderr[-1000:]}")
        try:
            yield [line.removeprefix("export ").split("=", 1) for line in started.stdout.splitlines()]
        finally:
            run(script, "stop", scheduler, env=settings)


@pytest.fixture(scope="session")
def _clusters():
    """For each cluster that this worker has running: what stops it, and its variables."""
    running = {}
    yield running
    for stack, _ in running.values():
        stack.close()


@pytest.fixture
def use_cluster(_clusters, clean_start):
    """Puts a real private cluster on PATH, starting it if need be, and returns its site's name."""
    used, plain_environment = set(), dict(os.environ)

    def use(name):
        if name == "local":
            os.environ["JAXHPC_SIMULATE_GPUS"] = "1"
            return name
        if os.getuid() == 0:
            unavailable("HTCondor runs no job as root; scripts/test.sh tests as another user")
        used.add(name)
        with mock.patch.dict(os.environ, plain_environment, clear=True):
            for done in _clusters.keys() - used:
                _clusters.pop(done)[0].close()
            if name not in _clusters:
                stack = ExitStack()
                _clusters[name] = stack, stack.enter_context(_practice_cluster(name))
        for variable, value in _clusters[name][1]:
            os.environ[variable] = value.replace('"$PATH"', os.environ["PATH"])
        return name.partition("-")[0]

    return use


@pytest.fixture
def site(request, use_cluster):
    """The site of a cluster that the test is parametrized with."""
    return use_cluster(request.param)


@pytest.fixture
def driver(site):
    """The scheduler's own commands."""
    from drivers import DRIVERS  # not at the top: the GPU tests need only pytest

    return DRIVERS[site]


@pytest.fixture
def image(site, tmp_path_factory):
    """An Apptainer image of this Python. There is one for all of the test run's workers."""
    from images import build_image

    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "image.sif"
    with SOFTWARE.with_suffix(".image-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            build_image(path)
    os.environ["APPTAINER_NO_MOUNT"] = "tmp,home,cwd"  # so that the job sees only what jaxhpc binds
    return path


@pytest.fixture
def home(clean_start):
    """An empty home folder with a space in its name, as the current folder."""
    folder = Path("Ada Lovelace").absolute()
    folder.mkdir()
    os.environ["HOME"] = str(folder)
    os.chdir(folder)
    return folder


@pytest.fixture
def page():
    """A page in a real Chromium."""
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        unavailable("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def gpu_compiler():
    if not any("jax-cuda" in name for name in installed_versions()):
        unavailable("the preflight extra is not installed")
