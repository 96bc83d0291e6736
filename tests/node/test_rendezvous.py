import json
import os
import socket
import subprocess
import sys

import pytest
from support import finished, python, submit, write

from jaxhpc.runtime.rendezvous import share_of_gpus


@pytest.mark.parametrize(
    ("gpus_by_rank", "shares"),
    [
        (["ab", "cd"], [[0, 1], [0, 1]]),
        (["a", "b"], [[0], [0]]),
        (["abcd", "abcd"], [[0, 1], [2, 3]]),
        (["", ""], [[], []]),
    ],
)
def test_each_rank_gets_its_share_of_the_gpus_that_it_sees(gpus_by_rank, shares):
    assert [share_of_gpus(gpus_by_rank, rank) for rank in range(2)] == shares


def srun_task(rank, ranks):
    return {
        "SLURM_JOB_ID": "1",
        "SLURM_PROCID": str(rank),
        "SLURM_STEP_NUM_TASKS": str(ranks),
        "JAXHPC_SIMULATE_GPUS": "1",
    }


def test_a_rank_that_never_arrives_is_named():
    done = python("import jaxhpc; jaxhpc.initialize(timeout=1)", env=srun_task(1, 3), status=1)
    assert "rank 0, rank 2 of 3 never arrived" in done.stderr


def test_alone_it_is_harmless():
    code = "import jaxhpc; jaxhpc.initialize(); import jax; jaxhpc.initialize(); print(jax.distributed.is_initialized())"
    assert python(code, env={"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"}).stdout == "False\n"


def test_programs_in_turn_meet_through_a_proxy():
    code = "import jaxhpc, os; jaxhpc.initialize(timeout=60); jaxhpc.initialize(); import jax\n"
    code += "print(jax.device_count(), os.environ['no_proxy'])"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        shared = {
            **os.environ,
            "https_proxy": proxy,
            "http_proxy": proxy,
            "no_proxy": "a.org",
            "CUDA_VISIBLE_DEVICES": "0",
        }
        command = ["sh", "-c", '"$0" -c "$1" && "$0" -c "$1"', sys.executable, code]
        ranks = [
            subprocess.Popen(command, env=shared | srun_task(rank, 2), stdout=subprocess.PIPE, text=True)
            for rank in (0, 1)
        ]
        assert [rank.communicate(timeout=200)[0].count("2 a.org,127.0.0.1\n") for rank in ranks] == [
            2,
            2,
        ]


@pytest.mark.oldest_too
def test_sys_exit_on_one_rank_does_not_wait_for_the_others():
    code = "import jaxhpc, sys, time; jaxhpc.initialize(); import jax\n"
    code += "try:\n    sys.exit(2)\nexcept SystemExit:\n    pass\nsys.exit(3) if jax.process_index() else time.sleep(999)"
    tasks = finished(submit(write("s.py", code), "--site", "local", "--nodes", "2", "--time", "100s"), 1)
    assert "Rank 1 failed: s.py exited with status 3" in json.dumps(tasks)


def test_the_coordinators_port_is_held_until_jax_takes_it():
    code = """
import errno, socket, jax, jaxhpc
from jaxhpc.runtime import rendezvous
rendezvous._meet = lambda peers, context, own, timeout: [own, own]

def initialize(address, *_, **__):
    with socket.socket() as rival:
        try:
            rival.bind(("127.0.0.1", int(address.rpartition(":")[2])))
        except OSError as error:
            print(errno.errorcode[error.errno])

jax.distributed.initialize = initialize
jaxhpc.initialize()
"""
    assert python(code, env=srun_task(0, 2)).stdout == "EADDRINUSE\n"
