"""One behaviour suite for submitit, on every site."""

import os
import pickle
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import sample_work as work
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError
from support import AWKWARD, eventually, python, run, spy_on, write, written

import jaxhpc
from jaxhpc.errors import BadInput
from jaxhpc.integrations.submitit import job as job_module

pytestmark = pytest.mark.cluster
everywhere = pytest.mark.parametrize("site", ["local", "htcondor", "slurm"], indirect=True)
on_clusters = pytest.mark.parametrize("site", ["htcondor", "slurm"], indirect=True)
also_without_accounting = pytest.mark.parametrize(
    "site", ["local", "htcondor", "slurm", "slurm-no-accounting"], indirect=True
)
on_htcondor = pytest.mark.parametrize("site", ["htcondor"], indirect=True)


@pytest.fixture
def site(request, use_cluster):
    job_module._VIEWS = job_module._RunViews()
    return use_cluster(request.param)


def make(site, folder="logs", **parameters):
    """On HTCondor, this is plain submitit."""
    executor = submitit.AutoExecutor(folder) if site == "htcondor" else jaxhpc.executor(site, folder=folder)
    assert executor.cluster == site
    executor.update_parameters(
        **{f"{site}_{name}": value for name, value in {"mem_gb": 1, **parameters}.items()}
    )
    return executor


def started(ranks=1):
    eventually(lambda: all(written(f"started-{rank}") for rank in range(ranks)))


@pytest.mark.every_site
@everywhere
def test_submit(site):
    job = make(site).submit(work.add, 1, b=2)
    assert (job.result(), job.exception(), job.done(), job.state) == (3, None, True, "COMPLETED")
    assert "to stdout" in job.stdout() and "to stderr" in job.stderr() and "to stderr" not in job.stdout()
    assert job.submission().args == (1,) and job.paths.submission_file.exists()


@also_without_accounting
def test_arrays_batches_and_job_folders(site):
    executor = make(site, "lo gs/%j", stderr_to_stdout=True)
    jobs = executor.map_array(work.add, range(6), range(6))
    with executor.batch():
        batch = [executor.submit(work.where) for _ in range(2)]
    assert sorted(job.result() for job in submitit.helpers.as_completed(jobs, poll_frequency=0.2)) == [
        0,
        2,
        4,
        6,
        8,
        10,
    ]
    assert "to stderr" in jobs[5].stdout() and jobs[5].paths.stdout.parent.name == jobs[5].job_id
    assert [(job.result()["job"], job.result()["cluster"]) for job in batch] == [
        (job.job_id, site) for job in batch
    ]


@everywhere
def test_array_parallelism_and_cancelling_a_task_that_has_not_started(site):
    jobs = make(site, array_parallelism=1).map_array(work.overlap, range(4))
    jobs.pop().cancel()
    spans = sorted(job.result() for job in jobs)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


@everywhere
def test_a_pickled_job_is_read_in_another_process_without_jax(site):
    jobs = make(site).map_array(work.end_badly, ["kill all", "raise"])
    Path("jobs.pkl").write_bytes(pickle.dumps(jobs))
    code = "import pickle, sys; jobs = pickle.load(open('jobs.pkl', 'rb'))\n"
    code += "print([(type(job.exception()).__name__, job.state) for job in jobs], 'jax' in sys.modules)"
    assert python(code).stdout == "[('UncompletedJobError', 'FAILED'), ('FailedJobError', 'FAILED')] False\n"


@also_without_accounting
def test_every_bad_ending_raises_with_its_cause(site, driver):
    causes = {
        "raise": "ValueError: a bad value",
        "exit": "without returning a result",
        "kill": "SIGKILL",
        "kill all": "no result",
    }
    jobs = make(site).map_array(work.end_badly, causes)
    for job, cause in zip(jobs, causes.values(), strict=True):
        with pytest.raises(UncompletedJobError, match=cause):
            job.result()
        assert job.state == "FAILED"
    eventually(lambda: not any(driver.has(job.job_id) for job in jobs))


@on_clusters
def test_running_out_of_memory_says_so(site):
    job = make(site, mem_gb=0.2).submit(work.end_badly, "memory")
    with pytest.raises(UncompletedJobError, match=r"(?is)memory.*mem_gb"):
        job.result()
    job.cancel()


@also_without_accounting
def test_cancelling_does_not_checkpoint(site, driver):
    job = make(site).submit(work.Counter(), 1)
    started()
    eventually(lambda: job.state == "RUNNING")
    job.cancel()
    with pytest.raises(UncompletedJobError, match="CANCELLED"):
        job.result()
    eventually(lambda: not driver.has(job.job_id))
    assert not written("checkpointed")
    job.cancel()  # again, which is no error


@on_clusters
def test_a_held_job_raises_with_the_reason_and_the_remedy(site, driver):
    job = make(site).submit(work.sleep)
    started()
    driver.hold(job.job_id)
    with pytest.raises(UncompletedJobError, match=r"HELD.*holds it.*release " + job.job_id):
        job.result()
    job.cancel()


@on_clusters
@pytest.mark.parametrize("nodes", [1, 2])
def test_checkpointable_work_resumes_after_an_eviction(site, driver, nodes):
    job = make(site, timeout_min=5, nodes=nodes).submit(work.Counter(), 1)
    started(nodes)
    driver.evict(job.job_id)
    for checkpoints, count in job.results():
        assert checkpoints == 1 and count > 0


@pytest.mark.sampled
@everywhere
@pytest.mark.parametrize("nodes", [1, 2])
def test_checkpointable_work_resumes_after_its_time_limit(site, nodes):
    executor = jaxhpc.executor(site, time="16s", nodes=nodes)
    assert [checkpoints for checkpoints, _ in executor.submit(work.Counter(), 1).results()] == [1] * nodes


@pytest.mark.slow
@on_htcondor
def test_timing_out_is_bounded(site):
    again = jaxhpc.executor(site, time="8s", max_num_timeout=1).submit(work.Counter(), 5)
    plain = jaxhpc.executor(site, time="3s").submit(work.sleep)
    with pytest.raises(FailedJobError, match="timed-out too many times"):
        again.result()
    with pytest.raises(FailedJobError, match="time limit of 3 s"):
        plain.result()
    assert written("checkpointed").read_text() == "xx"


@everywhere
def test_an_evicted_function_simply_runs_again(site, driver):
    job = make(site, timeout_min=5).submit(work.only_the_second_time)
    started()
    driver.evict(job.job_id)
    assert job.result() == "done"
    assert "first try\nsecond try" in job.stdout()


@pytest.mark.every_site
@everywhere
def test_two_nodes(site):
    executor = make(site, nodes=2)
    with executor.batch():
        jobs = [executor.submit(work.where) for _ in range(2)]
    for job in jobs:
        assert [(found["rank"], found["job"]) for found in job.results()] == [
            ((0, 2), job.job_id),
            ((1, 2), job.job_id),
        ]
        assert site == "local" or job.task(1).result()["hosts"] == 2


@everywhere
@pytest.mark.parametrize(("how", "cause"), [("raise", "a bad value"), ("kill all", "(?i)killed|no result")])
def test_a_failure_on_any_node_fails_the_job_and_frees_the_others(site, driver, how, cause):
    job = make(site, nodes=2).submit(work.end_badly, how, rank=1)
    with pytest.raises(UncompletedJobError, match=cause):
        job.results()
    assert job.state == "FAILED"
    eventually(lambda: not driver.has(job.job_id), 30)


@everywhere
def test_names_paths_and_values_stay_text(site):
    values = {f"V{i}": text for i, text in enumerate(AWKWARD)}
    awkward = """it's "$(x)" #1 50% é""" + ("" if site == "slurm" else " \\ b")
    Path(awkward).mkdir()
    os.chdir(awkward)
    job = make(site, awkward, name=awkward, environment=values, array_parallelism=1).map_array(
        eval, ["__import__('sample_work').where()"] * 2
    )[1]
    assert values.items() <= job.result()["environment"].items()
    assert job.paths.stdout.exists() and job.paths.folder.name == awkward


@everywhere
def test_a_failed_set_up_line_stops_the_job(site):
    good = make(site, setup=["export A=1", "if true; then\n  export B=$A$$\nfi"]).submit(work.where)
    bad = make(site, setup=["module load nothing"]).submit(work.where)
    assert good.result()["environment"]["B"].startswith("1")
    with pytest.raises(UncompletedJobError, match="set-up line failed: module load nothing"):
        bad.result()


@everywhere
def test_start_up_and_x64_reach_the_function(site):
    code = "import jax, jaxhpc, sample_work; jax.config.update('jax_enable_x64', True)\n"
    code += f"print(jaxhpc.executor({site!r}, gpus=2).submit(sample_work.jax_facts).result())"
    assert python(code, env={"PYTHONPATH": str(Path(work.__file__).parent)}).stdout == "(2, 'float64')\n"
    del os.environ["JAXHPC_SIMULATE_GPUS"]
    with (
        pytest.warns(UserWarning),
        pytest.raises(FailedJobError, match="Asked for 2 GPUs, but JAX sees none"),
    ):
        jaxhpc.executor(site, gpus=2).submit(work.jax_facts).result()


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_a_parent_jobs_variables_and_submitits_wckey_are_left_out(site):
    os.environ.update(
        SLURM_JOB_ID="999", SLURM_MEM_PER_CPU="1", SLURM_CPU_BIND="mask_cpu:0xF0", SLURM_ARRAY_TASK_ID="7"
    )
    job = make(site, nodes=2).submit(work.where)
    assert not {"SLURM_MEM_PER_CPU", "SLURM_ARRAY_TASK_ID"} & job.results()[1]["environment"].keys()
    assert "wckey" not in job.paths.submission_file.read_text()


@on_htcondor
def test_parameters_reach_htcondor(site):
    executor = make(
        site, gpus_per_node=1, cpus_per_task=2, mem_gb=1.5, gpu_capability=8.0, gpu_memory="80G", gpu_type="pretend new",
        disk="1G", requirements='OpSys == "LINUX"', python=sys.executable,
        additional_parameters={"+Project": '"jax"', "batch_name": None},
    )  # fmt: skip
    os.environ["SEED"] = "7"
    job = executor.submit(work.where)
    environment = job.result()["environment"]
    assert (
        environment["CUDA_VISIBLE_DEVICES"].startswith("GPU-bbbb")
        and "HOME" in environment
        and environment["SEED"] == "7"
    )
    names = ["RequestCpus", "RequestMemory", "RequestDisk", "Project", "JobBatchName"]
    history = eventually(lambda: run("condor_history", job.job_id, "-af", *names).stdout)
    assert history.split() == ["2", "1536", str(2**20), "jax", "undefined"]


@on_htcondor
def test_an_array_is_one_submission_and_waiting_asks_the_schedd_nothing(site):
    calls = spy_on("condor_submit", "condor_q", "condor_history")
    jobs = make(site).map_array(work.add, range(8))
    assert [job.result() for job in jobs] == list(range(8))
    assert calls() == ["condor_submit"] and len({job.job_id.split("_")[0] for job in jobs}) == 1


@on_htcondor
def test_a_submission_that_fails_half_way_leaves_nothing_in_the_queue(site, driver):
    before = int(make(site).submit(work.add, 1).job_id)
    write(f"logs/{before + 1}_2", "a file where the third task's folder should go")
    with pytest.raises(FileExistsError):
        make(site, "logs/%j", requirements="false").map_array(work.add, range(4))
    eventually(lambda: not driver.has(str(before + 1)), 20)
    with pytest.raises(FailedSubmissionError, match=r"(?s)condor_submit.*failed.*request_cpus = \(\("):
        make(site, additional_parameters={"request_cpus": "(("}).submit(work.add, 1)


@pytest.mark.parametrize("site", ["orangegrid"], indirect=True)
def test_what_the_pool_cannot_run_is_refused(site):
    assert make("htcondor").submit(work.add, 1).result() == 1  # this pool bans getenv = true
    with pytest.raises(BadInput, match="no dedicated scheduler"):
        make("htcondor", nodes=2).submit(work.add, 1)
    with pytest.raises(BadInput, match="one process on each node"):
        make("htcondor", tasks_per_node=2).submit(work.add, 1)
    with pytest.raises(BadInput, match=r"The job's name holds '\$\$'"):
        make("htcondor", name="a$$b")
    os.environ["_CONDOR_FILESYSTEM_DOMAIN"] = "elsewhere"
    with pytest.raises(BadInput, match="shares this one's file system"):
        make("htcondor").submit(work.add, 1)


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_the_plugin_takes_nothing_from_slurms_users(site, use_cluster):
    use_cluster("htcondor")
    executor = submitit.AutoExecutor("logs")
    with pytest.warns(UserWarning, match="slurm_array_parallelism"):
        executor.update_parameters(array_parallelism=3, htcondor_array_parallelism=9)
    assert (executor.cluster, executor.parameters["array_parallelism"]) == ("slurm", 3)
    assert submitit.AutoExecutor("logs", cluster="htcondor").submit(work.add, 1).result() == 1
