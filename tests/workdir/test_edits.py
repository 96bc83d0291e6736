"""What cannot be frozen does not change a waiting task's result in silence."""

import time
from pathlib import Path

import pytest
from support import eventually, finished, jaxhpc, queue_closed, results, run, script, submit, write

USES = {
    "../lab/library.py": ("rate = {}", "PYTHONPATH=LAB python -c 'import library; print(library.rate)'"),
    "../lab/env.sh": ("rate={}", ". LAB/env.sh; echo $rate"),
    "../lab/config.yaml": ("{}", "cd LAB; cat config.yaml"),
    "build/simulate.bin": ("#!/bin/sh\necho {}", "build/simulate.bin"),
}


def edit(path, rate):
    time.sleep(0.02)  # a file's time is coarse
    write(path, USES[path][0].format(rate)).chmod(0o755)


def job(path):
    command = USES[path][1].replace("LAB", str(Path("../lab").resolve()))
    return write("s.sh", f"({command}) > result.json")


@pytest.mark.parametrize("path", USES)
def test_a_task_stops_before_it_uses_code_that_was_edited_while_it_waited(path):
    edit(path, 1)
    with queue_closed():
        name = submit(job(path))
        edit(path, 99)
        run("bash", "s.sh"), Path("result.json").unlink()  # so that Python has fresh bytecode
    (task,) = finished(name, 1)
    assert f"{Path(path).resolve()}, which is not frozen" in task["reason"] and not task["result"]
    jaxhpc("retry", name)
    assert results(name) == [99]


def test_a_sweep_does_not_mix_two_versions_of_a_library_and_a_running_task_goes_on():
    edit(path := "../lab/library.py", 1), write("../lab/other.py", "")
    code = f"""
        import time
        sys.path.append("{Path("../lab").resolve()}"); import library
        Path("{Path("../imported").resolve()}").touch()
        while "99" not in Path(library.__file__).read_text(): time.sleep(0.05)
        os.system("{Path("../lab/notify").resolve()}"); time.sleep(0.05); report(rate=library.rate)
    """
    name = submit(script("s.py", code), "--sweep=x=1,5", "--max-running=1")
    eventually(Path("../imported").exists)
    write("../lab/notify", "#!/bin/sh").chmod(0o755), edit(path, 99)
    assert [task["result"] for task in finished(name, 1)] == [{"rate": 1}, None]


def test_an_evicted_task_is_not_stopped_for_an_edit():
    edit(path := "../lab/env.sh", 1), write("../lab/other.sh", "")
    lab = Path("../lab").resolve()
    code = f". {lab}/env.sh; [ $rate = 99 ] || {{ touch {lab}/began-$2; exec sleep 100; }}"
    name = submit(write("s.sh", code), "--sweep=x=1,5", "--max-running=1")
    eventually(Path("../lab/began-1").exists)
    edit(path, 99), jaxhpc("evict", name, "--task=0")
    assert [task["state"] for task in finished(name, 1)] == ["completed", "failed"]


def test_a_run_may_make_its_own_code_and_copy_the_users_new_files():
    write("../lab/other.py", "")
    lab = Path("../lab").resolve()
    code = f"""set -e
        cp *.py $JAXHPC_OUTPUT
        for n in $(seq 25); do echo "rate=$2" > {lab}/$2-$n.sh; . {lab}/$2-$n.sh; done
        [ "$2" = 5 ] || cp s.sh {lab}/backup.sh
        [ -d {lab}/clone ] || cp -r many {lab}/clone; cat {lab}/clone/*.sh
        printf '#!/bin/sh' > tool; chmod +x tool; ./tool
    """
    for number in range(30):
        write(f"many/{number}.sh", "")
    with queue_closed():
        name = submit(write("s.sh", code), "--sweep=x=1,5", "--max-running=1")
        write("plot.py", ""), write("../lab/backup.sh", "")
    finished(name)


def git(*words):
    return run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words).stdout.strip()


def commit(rate):
    write("model.py", f"rate = {rate}"), git("add", "."), git("commit", f"--message=rate {rate}")


@pytest.mark.parametrize("folder", [".", "$PROJECT"])
def test_git_shows_the_submitted_commit_and_a_task_cannot_undo_a_later_one(project, folder):
    asks = (
        "git rev-parse HEAD; git branch --show-current; git status --short --untracked-files=no; git remote"
    )
    commits = "git -c user.name=a -c user.email=a@example.org commit --all --allow-empty --message=snapshot"
    (
        write(".gitignore", "runs"),
        write("s.sh", f"set -e; (cd {folder}; {asks}) > answers; cd {folder}; {commits}"),
    )
    git("init", "--initial-branch=work"), git("remote", "add", "lab", "/nowhere"), commit(1)
    first = git("rev-parse", "HEAD")
    with queue_closed():
        name = submit("s.sh", f"--env=PROJECT={project}")
        time.sleep(0.02), commit(2)
    (task,) = finished(name)
    assert Path(task["folder"], "answers").read_text().split() == [first, "work", "lab"]
    assert git("log", "--format=%s") == "rate 2\nrate 1" and not git("status", "--short")


def test_a_task_does_not_run_on_the_commit_that_another_has_checked_out():
    gates = Path("..").resolve()
    gate = f'[ "$2" = 1 ] || touch {gates}/1; until [ -e {gates}/$2 ]; do sleep 0.05; done'
    write(".gitignore", "runs"), write("s.sh", f'{gate}; git checkout "v$2"; touch {gates}/5'), git("init")
    for rate in (1, 5, 7):
        commit(rate), git("tag", f"v{rate}")
    first, second = finished(submit("s.sh", "--sweep=x=1,5"), 1)
    assert first["state"] == "completed" and ".git/HEAD" in second["reason"]
