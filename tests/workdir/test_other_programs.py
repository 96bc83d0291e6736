"""A shell, a compiled program and a C library are guarded as Python is."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import crowd, finished, jaxhpc, logs, results, run, script, submit, write

from jaxhpc.workdir.preload import find_library

IN_TURN = ["--sweep=x=1,5", "--max-running=1"]
LARGE = "0" + " " * 2**23


@pytest.fixture(scope="module")
def savers(tmp_path_factory):
    """The folder of saver.c's programs: `plain`, `large` with 64-bit offsets and checks, and `static`."""
    folder = tmp_path_factory.mktemp("savers")
    kinds = {"plain": [], "large": ["-D_FILE_OFFSET_BITS=64", "-D_FORTIFY_SOURCE=2"], "static": ["-static"]}
    for name, options in kinds.items():
        run("cc", "-O1", "-w", *options, Path(__file__).with_name("saver.c"), "-o", folder / name)
    return folder


def shell(code, *options):
    """Submits a shell script. Its `$2` is its first parameter."""
    return submit(write("s.sh", code), *options)


def assert_second_is_stopped(name, path="store/state"):
    first, second = finished(name, 1)
    assert (first["state"], second["state"]) == ("completed", "failed")
    assert "task 0" in second["reason"] and f"--share {path}" in second["reason"]


@pytest.mark.parametrize("kind", ["plain", "large"])
def test_a_program_that_makes_up_its_path_stops_before_it_overwrites_anothers_file(savers, kind):
    ways = ["fopen", "freopen", "creat", "update", "openat", "spawn", "rename", "link"]
    code = f'[ "$4" = 1 ] || until [ -s "$2/store/state" ]; do sleep 0.05; done; cd "$2"; exec {savers / kind} "$2" "$4"'
    for way in ways:
        crowd(f"{way}/store")
    tasks = finished(shell(code, f"--sweep=way={','.join(ways)}", "--sweep=x=1,5"), 1)
    assert [task["state"] for task in tasks] == ["completed", "failed"] * len(ways)
    for way, task in zip(ways, tasks[1::2], strict=True):
        assert f"--share {way}/store/state" in task["reason"]
        assert Path(way, "store/state").read_text() == "1"


@pytest.mark.parametrize(
    "second_time",
    [
        'cat "$F" > result.json',
        'rm "$F"',
        'cd store; env -i /bin/sh -c "echo > state"',
        'LD_PRELOAD=libm.so.6 sh -c "echo > $F"',
        "python -I -c \"import subprocess; subprocess.run(['/bin/cp', 's.sh', '$F'], env={})\"",
    ],
)
def test_a_shell_stops_before_it_meets_anothers_file_and_does_no_more(second_time):
    crowd("store")
    code = (
        f'F=$(echo store)/state; if [ -e $F ]; then {second_time}; echo > went-on; else printf "$2" > $F; fi'
    )
    assert_second_is_stopped(name := shell(code, *IN_TURN))
    assert Path("store/state").read_text() == "1" and not list(Path("runs").rglob("went-on"))
    assert jaxhpc("retry", name, "--share=store", "--wait")


def test_outside_the_project_a_program_stops_before_it_overwrites_anothers_output(savers, open_folder):
    (open_folder / "results/store").mkdir(parents=True)
    name = shell(f'cd {open_folder}/results; {savers}/plain fopen "$2"', *IN_TURN)
    assert_second_is_stopped(name, open_folder / "results/store/state")


@pytest.mark.parametrize(
    "saving",
    [
        'printf "$2" > "$F"',
        'printf "$2" > new; cp new "$F"',
        'SAVER link 0 "$F"; SAVER rename "$2" "$F"',
    ],
)
def test_each_task_overwrites_its_own_file_whatever_its_size(savers, saving):
    write("state", LARGE)
    code = 'F=$(echo state); head -c 1 "$F" > result.json; ' + saving.replace("SAVER", f"{savers}/plain")
    tasks = finished(shell(code, "--sweep=x=1,5,7"))
    assert [task["result"] for task in tasks] == [0] * 3 and Path("state").read_text() == LARGE
    assert [Path(task["folder"], "state").read_text() for task in tasks] == ["1", "5", "7"]


def test_a_task_that_reads_a_file_all_the_time_never_gets_the_one_that_another_publishes():
    write("state", "0")
    code = """
        import ctypes, time
        libc, seen, gate = ctypes.CDLL(None), set(), Path(os.environ["GATE"])
        while x == "1" and not gate.exists(): time.sleep(0.02)
        if x == "1": Path("state").write_text("1"); sys.exit()
        gate.touch()
        claims, reads_left = os.environ["JAXHPC_OUTPUT"] + "/../../claims", 500  # the first claim is that of the state
        while reads_left:
            reads_left -= os.path.isdir(claims)
            opened = libc.open(b"state", 0)
            seen.add(os.read(opened, 1).decode()); os.close(opened)
        report(seen=sorted(seen))
    """
    name = submit(script("s.py", code), "--sweep=x=1,5", f"--env=GATE={Path.cwd().parent}/gate")
    assert results(name)[1] == {"seen": ["0"]} and Path("state").read_text() == "1"


def test_tasks_write_files_of_their_own_names_in_a_folder_of_any_size():
    Path("store").mkdir()
    for number in range(10_001):
        Path(f"store/{number}").touch()
    finished(shell('printf "$2" > "store/new-$2"; printf "$2" >> store/all', *IN_TURN))
    assert [Path("store", name).read_text() for name in ["new-1", "new-5", "all"]] == ["1", "5", "15"]


@pytest.mark.parametrize("kind", ["plain", "static"])
def test_tasks_share_an_input_that_they_could_write_and_keep_no_copy_of_it(savers, kind):
    crowd("store")
    inputs = [write("store/state", "0"), write("small", "0"), write("large", LARGE)]
    tasks = finished(shell("\n".join(f"{savers / kind} look 0 {path}" for path in inputs), *IN_TURN))
    assert not any(list(Path(task["folder"]).iterdir()) or task["warnings"] for task in tasks)


@pytest.mark.parametrize("is_the_command", [True, False])
def test_a_static_program_is_guarded_by_its_arguments(savers, is_the_command):
    crowd("store")
    words = [f"{savers}/static", "fopen", "{x}", "store/state"]
    command = words if is_the_command else ["sh", "-c", "echo >> store/log; " + " ".join(words)]
    assert_second_is_stopped(submit(*IN_TURN, "--", *command))
    assert Path("store/state").read_text() == "1"
    write("small", "0")
    tasks = finished(submit(*IN_TURN, "--", *(word.replace("store/state", "small") for word in command)))
    assert [Path(task["folder"], "small").read_text() for task in tasks] == ["1", "5"]


def test_tasks_that_had_one_file_open_when_it_changed_fail():
    crowd("store")
    write("store/state", "0")
    gates = Path("..").resolve()
    wait = f"touch {gates}/STEP-$2; until [ -e {gates}/STEP-1 -a -e {gates}/STEP-5 ]; do sleep 0.05; done"
    lines = [
        "exec 3<> store/state",
        wait.replace("STEP", "open"),
        'printf "$2" >&3',
        wait.replace("STEP", "end"),
    ]
    tasks = finished(shell("\n".join(lines), "--sweep=x=1,5"), 1)
    assert all(task["state"] == "failed" and "--share store/state" in task["reason"] for task in tasks)


SAFETENSORS = """
import numpy as np
from safetensors.numpy import load_file, save_file
path = "checkpoints/last.safetensors"
if not os.path.exists(path):
    save_file({"w": np.array([int(x)])}, path)
report(w=int(load_file(path)["w"][0]))
"""


@pytest.mark.parametrize("by", ["a library", "a shell"])
def test_another_experiment_does_not_resume_from_a_checkpoint_that_python_never_opened(by):
    Path("checkpoints").mkdir()
    by_shell = (
        'cd checkpoints; [ -e last ] || echo "{\\"w\\": $2}" > last; cat last > "$JAXHPC_OUTPUT/result.json"'
    )
    file = script("s.py", SAFETENSORS) if by == "a library" else write("s.sh", by_shell)
    assert results(submit(file, "--set=x=1")) == results(submit(file, "--set=x=1")) == [{"w": 1}]
    assert "looks like a checkpoint" in finished(submit(file, "--set=x=5"), 1)[0]["reason"]
    jaxhpc("retry", "last", "--resume")
    assert results("last") == [{"w": 1}]


@pytest.mark.parametrize("database", ["study", "store/study", "store/study.db"])
def test_tasks_share_a_database_a_lock_and_git(database):
    crowd("store")
    run("git", "init", "--quiet")
    with closing(sqlite3.connect(database)) as study:
        study.execute("create table trials (x)")
    code = f"""
        import sqlite3, subprocess
        with sqlite3.connect("{database}") as study:
            study.execute("insert into trials values (?)", [x])
        subprocess.run("set -e; exec 9> store/turn.lock; flock 9; git config trial.x " + x, shell=True, check=True)
    """
    finished(submit(script("s.py", code), *IN_TURN))
    with closing(sqlite3.connect(database)) as study:
        assert study.execute("select x from trials").fetchall() == [("1",), ("5",)]
    assert run("git", "config", "trial.x").stdout == "5\n"


def test_no_call_fails_or_passes_unasked_in_a_storm_of_signals_and_threads():
    crowd("store")
    code = """
        import ctypes, signal
        from concurrent.futures import ThreadPoolExecutor
        libc = ctypes.CDLL(None)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        def save(number):
            return libc.close(libc.creat(f"store/new-{x}-{number}".encode(), 0o600))
        failures = [*map(save, range(200)), *ThreadPoolExecutor(8).map(save, range(200, 400))]
        signal.setitimer(signal.ITIMER_REAL, 0)
        report(failures=sum(failures))
    """
    name = submit(script("s.py", code), *IN_TURN)
    assert results(name) == [{"failures": 0}] * 2
    assert len(list(Path("runs", name, "claims").glob("[0-9a-f]" * 32))) == 800


def test_a_job_that_a_task_submits_is_not_taken_for_a_part_of_it():
    crowd("store")
    write("inner.sh", 'printf "$2" > store/state; echo $LD_PRELOAD | tr : "\\n" | wc -l > result.json')
    finished(shell('jaxhpc submit inner.sh --set=x="$2" --name="inner-$2" --wait', *IN_TURN))
    assert results("inner-5") == [1] and Path("store/state").read_text() == "5"


def test_the_library_loads_from_a_folder_with_a_space_and_with_any_glibc():
    library = find_library()
    assert "GLIBC_2.3" not in run("objdump", "-p", library).stdout
    Path("../my packages").mkdir()
    shutil.copy(library, "../my packages")
    crowd("store")
    folder = Path("../my packages").resolve()
    code = 'echo $LD_PRELOAD > loaded; printf "$2" > store/state'
    assert_second_is_stopped(name := shell(code, *IN_TURN, f"--env=PYTHONPATH={folder}"))
    link = Path("runs", name, "tasks/0/loaded").read_text().strip()
    assert link != library and not os.path.lexists(link)


def test_a_program_goes_on_when_its_supervisor_is_gone():
    finished(name := shell('echo "$JAXHPC_PRELOAD" > settings'))
    settings = Path("runs", name, "tasks/0/settings").read_text().removesuffix("\n")
    done = run(
        "sh",
        "-c",
        "echo 1 > a; mv a b; cat b",
        env={"LD_PRELOAD": find_library(), "JAXHPC_PRELOAD": settings},
    )
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_calls_that_only_try_a_path_claim_nothing(savers):
    crowd("store"), crowd("store/sub")
    code = f"""set -e
        echo > "a$2"; mv "a$2" store/sub/; echo > "b$2"; ln "b$2" store/sub/
        ! {savers}/plain look 0 store/absent
        ! (set -C; echo > store/1.npy) 2>/dev/null
    """
    finished(shell(code, *IN_TURN))


def test_an_input_or_a_build_that_is_named_like_a_checkpoint_belongs_to_no_experiment(savers):
    write("params.dat", "0"), Path("build").mkdir()
    code = f"set -e; {savers}/plain look 0 params.dat; [ -e build/model.o ] || echo > build/model.o; cat build/model.o"
    finished(shell(code, "--set=x=1"))
    finished(shell(code, "--set=x=5"))


def test_a_file_that_one_task_only_looked_at_may_be_changed_by_the_next():
    crowd("store")
    finished(shell('exec 3<> store/1.npy; [ "$2" = 1 ] || printf "$2" >&3', *IN_TURN))
    assert Path("store/1.npy").read_text() == "5"


@pytest.mark.parametrize(
    "path", ["../saved/m.txt", "../results/cache_ablation/m.txt", "store/phase_lock.csv"]
)
def test_no_name_of_a_folder_or_file_lets_a_task_overwrite_anothers(path):
    crowd("store"), Path(path).parent.mkdir(parents=True, exist_ok=True)
    absolute = Path(path).resolve()
    assert_second_is_stopped(shell(f'printf "$2" > {absolute}', *IN_TURN), path)
    assert Path(path).read_text() == "1"


def test_tasks_reuse_a_temporary_file_a_lock_of_pythons_and_jaxs_cache(open_folder):
    crowd("store")
    code = f"""
        for path in ["{open_folder}/scratch", "store/model.lock", "store/jit_step-0123-cache"]:
            Path(path).write_text(x)
    """
    finished(submit(script("s.py", code), *IN_TURN))


def test_a_program_that_is_paused_or_says_nothing_holds_up_no_other():
    code = """
        import socket, subprocess
        address = "\\0" + os.environ["JAXHPC_PRELOAD"].split()[0]
        paused, gone = (socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2))
        paused.connect(address); gone.connect(address); gone.close()
        subprocess.run("echo > new", shell=True, check=True, timeout=20)
    """
    finished(name := submit(script("s.py", code)))
    assert "Traceback" not in logs(name)


def test_tasks_that_start_together_append_to_one_new_file():
    Path("logs").mkdir()
    gates = Path("..").resolve()
    code = f"touch {gates}/at-$2; until [ -e {gates}/at-5 ]; do sleep 0.02; done\n"
    code += '[ "$2" = 1 ] || until [ -e PROJECT/logs/all ]; do sleep 0.01; done; echo "$2" >> logs/all'
    finished(shell(code.replace("PROJECT", str(Path.cwd())), "--sweep=x=1,5"))
    assert sorted(Path("logs/all").read_text().split()) == ["1", "5"]


def test_unpacking_a_data_set_outside_the_project_leaves_few_claims():
    for top in ("a", "b"):
        crowd(f"data/{top}")
    Path("../node").mkdir()
    code = f'set -e; cp -r data "$TMPDIR/results-$2"; cp -r data "{Path("..").resolve()}/unpacked-$2"'
    name = shell(code, *IN_TURN, f"--env=TMPDIR={Path('../node').resolve()}")
    finished(name)
    assert len(list(Path("runs", name, "claims").iterdir())) == 2 * 2 * 20
