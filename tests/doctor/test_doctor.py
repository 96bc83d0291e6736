"""Each known way for an install to fail is produced, and must be diagnosed."""

import json
import os
import re
import resource
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from stand_in_node import pretend_installed, put_on_path, stand_in_node
from support import finished, jaxhpc, python, run, submit, write

from jaxhpc.doctor import choice, facts, rules
from jaxhpc.hardware import host as processor
from jaxhpc.hardware import probe

COMPAT_13_2 = "595.45.04"


def doctor(*options, status, **more):
    return json.loads(jaxhpc("doctor", "--json", *options, status=status, **more).stdout)


def said(report, *levels):
    return "\n".join(f"{f['message']} -> {f['fix']}" for f in report["findings"] if f["level"] in levels)


def errors(**more):
    return said(doctor(status=1, **more), "error")


@pytest.mark.parametrize(
    "node",
    [
        {},
        {"driver": "535.104.05", "cuda": 12},
        {"driver": "535.104.05", "compat": COMPAT_13_2},
        {"compat": COMPAT_13_2},
    ],
)
def test_a_healthy_node_gives_no_warning(node):
    stand_in_node(**node)
    report = doctor(status=0)
    assert said(report, "error", "warning") == "" and "ran a kernel on 2 x NVIDIA A100" in said(
        report, "info"
    )
    assert "NVIDIA A100, capability 8.0" in jaxhpc("doctor").stdout


def test_another_cuda_on_the_library_path():
    compat = stand_in_node(driver="535.104.05", compat=COMPAT_13_2)
    other = write("cuda/lib64/libcusparse.so.12", "").parent.absolute()
    put_on_path(f"{other}:{compat}")
    found = errors()
    assert f"{other} is on LD_LIBRARY_PATH, and its libcusparse.so.12" in found
    assert found.endswith(f"-> export LD_LIBRARY_PATH={compat}:{Path('system').absolute()}")


def test_a_silent_fall_back_to_the_cpu():
    stand_in_node(cuda=None)
    assert python("import jax; print(jax.default_backend())", env={"JAX_PLATFORMS": "cpu"}).stdout == "cpu\n"
    report = doctor(status=1, env={"JAX_PLATFORMS": "cpu"})
    assert said(report, "error").endswith("the NVIDIA A100. -> pip install --upgrade 'jax[cuda13]!=0.12.2'")
    assert "unset JAX_PLATFORMS" in said(report, "warning")


@pytest.mark.parametrize(
    ("node", "diagnosis"),
    [
        ({"driver": "450.80.02"}, "Driver 450 is too old for any JAX wheel.*administrators"),
        ({"driver": "535.104.05"}, r"Driver 535 is too old for jax\[cuda13\].*cuda-compat=13.2"),
        ({"driver": "575.57.08"}, "Driver 575 is too old.*cuda-compat does not accept it.*--cuda 12"),
        (
            {"driver": "535.104.05", "gpu": "Quadro RTX 6000", "capability": 75},
            "does not serve the Quadro.*--cuda 12",
        ),
        (
            {"gpu": "Tesla V100-SXM2-16GB", "capability": 70},
            "capability 7.0, and CUDA 13 needs 7.5.*--cuda 12",
        ),
        ({"gpu": "Tesla K80", "capability": 37, "cuda": 12}, "capability 3.7, and JAX needs 5.2"),
    ],
)
def test_a_driver_or_a_gpu_that_is_too_old(node, diagnosis):
    stand_in_node(**node)
    assert re.fullmatch(f".*{diagnosis}.*", errors())


def test_a_cuda_compat_that_does_not_accept_the_driver():
    stand_in_node(driver="550.54.15", compat=COMPAT_13_2)
    found = errors(env={"STAND_IN_COMPAT_CUINIT": "803"})
    assert re.search("does not accept it.*--cuda 12", found) and "conda install" not in found


@pytest.mark.parametrize(
    ("node", "code"),
    [
        ({"driver": "610.10.01"}, 803),
        ({"driver": "570.86.10", "gpu": "NVIDIA GeForce RTX 4090", "cuda": 12}, 804),
    ],
)
def test_a_libcuda_that_does_not_fit(node, code):
    compat = stand_in_node(**node, compat=COMPAT_13_2)
    put_on_path(compat)
    found = errors(env={"STAND_IN_COMPAT_CUINIT": str(code)})
    assert (
        f"error {code}): {compat}/libcuda.so.{COMPAT_13_2} loads, over kernel driver {node['driver']}"
        in found
    )
    assert found.endswith(f"-> export LD_LIBRARY_PATH={Path('system').absolute()}")


@pytest.mark.parametrize(
    ("variables", "diagnosis"),
    [
        ({"STAND_IN_CUINIT": "802"}, "daemon"),
        ({"STAND_IN_NVML": "18", "STAND_IN_CUINIT": "803"}, "driver is not working.*mismatch"),
        ({"STAND_IN_CRASH": "1"}, "library crashed"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-12345678"}, "names none of this node's GPUs"),
    ],
)
def test_a_broken_node(variables, diagnosis):
    stand_in_node()
    assert re.search(diagnosis, errors(env=variables))


def test_a_login_node_is_no_error_and_the_plugins_traceback_is_explained():
    pretend_installed("jax-cuda13-plugin", facts.installed_versions()["jaxlib"])
    report = doctor(status=0)
    assert said(report, "warning") == ""
    for text in [
        "normal for a login node",
        "submit doctor --gpus 1",
        "Jax plugin configuration error",
        "kernel on the CPU",
    ]:
        assert text in said(report, "info")


@pytest.mark.parametrize(
    ("package", "version", "diagnosis"),
    [
        ("jax", "0.4.13", "JAX 0.4.13 is too old"),
        ("jax", "0.10.0", "JAX 0.10.0 is too old"),  # it cannot restore a random key from a checkpoint
        ("jax-cuda12-plugin", "0.5.0", "0.5.0 does not match jaxlib"),
    ],
)
def test_old_or_mismatched_packages(package, version, diagnosis):
    pretend_installed(package, version)
    assert diagnosis in errors()


def test_an_old_python_and_both_plugins_are_named():
    healthy = facts.gather()
    versions = dict.fromkeys(["jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin"], "0.10.2") | {
        "python": "3.11.2"
    }
    messages = " ".join(finding.message for finding in rules.judge(replace(healthy, versions=versions)))
    assert "Python 3.11.2 holds JAX at 0.10.2" in messages and "both installed" in messages


def test_no_avx(monkeypatch):
    monkeypatch.setattr(processor, "CPUINFO", write("cpuinfo", "flags\t: fpu sse sse2 sse4_2\n"))
    os.environ["PYTHONPATH"] = str(write("broken/jax.py", "import os; os.kill(os.getpid(), 4)").parent)
    gathered = facts.gather()
    assert gathered.probe.failure == "JAX was killed by SIGILL"
    assert [f.message for f in rules.judge(gathered) if f.level == "error"] == [
        "This CPU has no AVX instructions, and jaxlib cannot run without them."
    ]


@pytest.mark.parametrize(
    ("source", "diagnosis"),
    [("import os; os.abort()", "killed by SIGABRT"), ("raise ImportError('bad')", "ImportError: bad")],
)
def test_a_jax_that_crashes(source, diagnosis):
    assert diagnosis in errors(env={"PYTHONPATH": str(write("broken/jax.py", source).parent)})


def test_a_jax_that_hangs(monkeypatch):
    monkeypatch.setattr(probe, "_IDLE_SECONDS", 1)
    monkeypatch.setattr(probe, "_SECONDS_BETWEEN_POLLS", 0.5)
    hanging = {"PYTHONPATH": str(write("broken/jax.py", "import time; time.sleep(100)").parent)}
    assert "did not answer" in probe.probe_jax(hanging).failure


@pytest.mark.oldest_too
def test_a_stale_xla_flag():
    found = errors(
        env={"XLA_FLAGS": "--xla_cpu_enable_fast_math=false --xla_gpu_enable_triton_softmax_fusion=true"}
    )
    assert "holds --xla_gpu_enable_triton_softmax_fusion=true, which" in found
    assert found.endswith("-> export XLA_FLAGS=--xla_cpu_enable_fast_math=false")


def test_a_gpu_that_another_process_has_preallocated():
    stand_in_node()
    write(
        "packages/jax.py",
        Path("packages/jax.py").read_text() + "assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false'",
    )
    report = doctor(status=0, env={"STAND_IN_USED_MB": "30000", "CUDA_VISIBLE_DEVICES": "GPU-bbbb0003"})
    assert said(report, "warning").count("30,000 of the NVIDIA A100's 40,000 MB are in use") == 1


@pytest.mark.skipif(processor.usable_cores() < 2, reason="needs two cores")
def test_more_threads_than_were_granted():
    report = doctor(status=0, env={"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "1"})
    assert "granted 1 core and sees" in said(report, "info") and "PJRT_NPROC=1" in said(report, "info")
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    assert report["facts"]["process_limit"] == (None if limit == resource.RLIM_INFINITY else limit)
    crowded = replace(facts.gather(), cores_seen=128, process_limit=512)
    assert "ulimit -u is 512" in rules.judge(crowded)[0].message


def test_a_damaged_cache():
    os.environ.update(JAX_COMPILATION_CACHE_DIR="cache", JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    python("import jax; jax.jit(lambda x: x + 1)(1.0)")
    assert said(doctor(status=0), "warning") == ""
    (entry,) = Path("cache").glob("*lambda*-cache")
    os.truncate(entry, entry.stat().st_size // 2)
    assert said(doctor(status=0), "warning").endswith(f"-> rm {entry}")


def test_the_report_holds_no_secret():
    secrets = {
        "https_proxy": "http://me:hunter2@/x@proxy.example.org:3128",
        "HTTP_PROXY": "me:hunter2@proxy.example.org:3128",
        "JAX_API_TOKEN": "hunter2",
        "HF_TOKEN": "hunter2hunter2",
        "PYTHONPATH": str(write("broken/jax.py", "import os; raise OSError(os.environ['HF_TOKEN'])").parent),
    }
    for options in ([], ["--json"]):
        text = jaxhpc("doctor", *options, env=secrets, status=1).stdout
        assert "hunter2" not in text and "proxy.example.org:3128" in text


@pytest.mark.parametrize(
    ("driver", "gpu", "capability", "cuda12", "cuda13"),
    [
        ("580.65.06", "NVIDIA H100 80GB HBM3", "9.0", "native", "native"),
        ("535.104.05", "A100", None, "native", "compat"),
        ("550", "NVIDIA L40S", "8.9", "native", "no"),
        ("525.60", "A40", "8.6", "native", "no"),
        ("570", "NVIDIA GeForce RTX 4090", "89", "native", "no"),
        ("535", "Quadro RTX 6000", "7.5", "native", "no"),
        ("580", "Tesla V100", None, "native", "no"),
        ("470", "A100", "8", "no", "no"),
        ("580", "Tesla K80", "3.7", "no", "no"),
    ],
)
def test_which_wheel_for_nodes_like_this(driver, gpu, capability, cuda12, cuda13):
    options = ["--driver", driver, "--gpu", gpu, *(["--capability", capability] if capability else [])]
    assert doctor(*options, status=int(cuda12 == "no"))["wheels"] == {"cuda12": cuda12, "cuda13": cuda13}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu A100", "--driver must be"),
        ("--driver 12.4 --gpu A100", "driver 550"),
        ("--driver 535 --gpu Z9", "--capability"),
    ],
)
def test_an_unclear_node_is_refused(options, message):
    assert message in jaxhpc("doctor", *options.split(), status=2).stderr


def test_orangegrids_sample_listing():
    listing = (
        [("NVIDIA A100", 8.0)] * 16
        + [("NVIDIA A40", 8.6)] * 24
        + [("Quadro RTX 6000", 7.5)] * 96
        + [("Quadro RTX 5000", 7.5)] * 4
    )
    counts, _ = choice.survey((name, capability, 12.2) for name, capability in listing)
    assert (counts["cuda13"]["compat"], counts["cuda13"]["no"], counts["cuda12"]["native"]) == (40, 100, 140)


@pytest.mark.sampled
@pytest.mark.cluster
@pytest.mark.parametrize(
    ("site", "remark"),
    [
        ("htcondor", "jax[cuda12] can use 8 of the pool's 8 GPUs"),
        ("slurm", "does not say enough of its 4 GPUs"),
    ],
)
def test_on_a_login_node_it_reads_the_pool_and_can_examine_a_node(use_cluster, site, remark):
    use_cluster(site)
    assert remark in said(doctor(status=0), "info")
    del os.environ["JAXHPC_SIMULATE_GPUS"]
    (task,) = finished(submit("doctor", "--gpus", "1"), 1)
    assert task["result"]["gpu"] == "none" and "no NVIDIA driver" in jaxhpc("logs", "last").stdout
    assert json.loads(Path(task["folder"], "doctor.json").read_text())["facts"]["variables"][
        "CUDA_VISIBLE_DEVICES"
    ]


@pytest.mark.cluster
def test_submit_asks_only_for_gpus_that_the_wheel_can_use(use_cluster):
    use_cluster("htcondor")  # its driver is 550
    del os.environ["JAXHPC_SIMULATE_GPUS"]
    write("s.py", "import jax; print(jax.libcuda()[1][0])")
    compat = stand_in_node(driver="550.54.15", compat="580.95.05")
    exports = [
        f"export {name}='{value}'" for name, value in os.environ.items() if name.startswith("STAND_IN")
    ]
    write("jaxhpc.toml", f'scheduler = "htcondor"\ncuda13_capability = 8.0\nsetup = {json.dumps(exports)}')
    assert "warning" not in jaxhpc("submit", "s.py", "--gpus", "2", "--wait").stderr
    log = jaxhpc("logs", "last").stdout
    assert "2 x NVIDIA A100" in log and "GPU-bbbb0002, GPU-bbbb0003" in log and f"{compat}/libcuda" in log

    run("rm", "-r", compat)
    assert (
        "that the installed JAX can use" in jaxhpc("submit", "s.py", "--gpus", "1", "--name", "none").stderr
    )
    job = json.loads(jaxhpc("status", "none", "--json").stdout)["tasks"][0]["job"]
    assert "DriverVersion >= 13.0" in run("condor_q", job, "-af:r", "RequireGPUs").stdout
    jaxhpc("cancel", "none")


def test_the_doctor_does_not_import_jax():
    assert " jax\n" not in run(sys.executable, "-X", "importtime", "-m", "jaxhpc", "doctor").stderr


@pytest.mark.parametrize(("jax", "is_named"), [("0.12.1", False), ("0.12.2", True)])
def test_a_flax_that_cannot_be_imported_is_named(jax, is_named):
    found = facts.gather(probe=probe.Probe())
    versions = found.versions | {"jax": jax, "jaxlib": jax, "flax": "0.12.12"}
    fixes = [f.fix for f in rules.judge(replace(found, versions=versions)) if "Flax" in f.message]
    assert ["!=0.12.2" in fix for fix in fixes] == [True] * is_named
