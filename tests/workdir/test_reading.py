"""A task reads the code and configs that were submitted, and the project's data as it is."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import (
    eventually,
    finished,
    jaxhpc,
    links_in,
    python,
    queue_closed,
    results,
    run,
    script,
    status,
    submit,
    write,
    write_notebook,
)

from jaxhpc.submission.snapshot import plan_snapshot

ROUTES = {
    "relative path": "rate = open('conf/a.toml').read().split()[-1]",
    "__file__": "rate = (Path(__file__).resolve().parent / 'conf/a.toml').read_text().split()[-1]",
    "runpy": "import runpy; rate = runpy.run_path('configs/base.py')['rate']",
    "sys.path": "sys.path.insert(0, 'lib'); from consts import rate",
    "subprocess": "rate = os.popen('python lib/consts.py').read().strip()",
    "another program": "rate = os.popen('cat params.txt').read().split()[-1]",
    "lock file": "rate = open('uv.lock').read().split()[-1]",
    "folder of JSON": "rate = open('experiments/a.json').read().split()[-1]",
    "linked folder": "from vendored.consts import rate",
    "absolute path": "rate = open('PROJECT/conf/a.toml').read().split()[-1]",
    "absolute sys.path": "sys.path.insert(0, 'PROJECT/lib'); from consts import rate",
    "cd to the project": "rate = os.popen('cd PROJECT && python lib/consts.py').read().strip()",
    "another program, by an absolute path": "rate = os.popen('cat PROJECT/params.txt').read().split()[-1]",
    "up from a folder of data": "rate = os.popen('cd data; cat ../params.txt; sed -n p ../uv.lock').read().split()[-1]",
    "argument": "rate = os.popen('cat ' + sys.argv[1]).read().split()[-1]",
    "argument outside": "rate = os.popen('cat ' + sys.argv[2]).read().split()[-1]",
}


def set_rate(rate):
    for name in [
        "conf/a.toml",
        "configs/base.py",
        "params.txt",
        "uv.lock",
        "experiments/a.json",
        "../far.yaml",
    ]:
        write(name, f"rate = {rate}")
    for name in ["lib/consts.py", "../library/consts.py"]:
        write(name, f"rate = {rate}\nif __name__ == '__main__': print(rate)")


def test_every_route_leads_to_the_version_that_was_submitted(project):
    set_rate(0.1)
    write("data/a.npy", "")
    Path("vendored").symlink_to("../library")
    lines = [
        f"sys.modules.pop('consts', 0); {code}; found[{name!r}] = float(rate)"
        for name, code in ROUTES.items()
    ]
    code = "\n".join(["found = {}", *lines, "report(**found)"]).replace("PROJECT", str(project))
    with queue_closed():
        name = submit(script("read.py", code), "--", project / "conf/a.toml", "../far.yaml")
        shell = submit(write("job.sh", "python lib/consts.py > result.json"))
        set_rate(0.9)
    (task,) = finished(name)
    assert (task["result"], task["warnings"]) == (dict.fromkeys(ROUTES, 0.1), [])
    assert results(shell) == [0.1] and not links_in("runs")


def test_a_notebook_a_function_and_hydra_read_the_frozen_config_and_write_into_their_own_folders():
    write("a.toml", "old")
    write("conf/config.yaml", "n: 0")
    body = "open('seen.txt', 'w').write(open('a.toml').read())"
    app = "import hydra\n@hydra.main(config_path='conf', config_name='config', version_base=None)\ndef main(config):\n"
    app += f"    {body}\n    assert open(hydra.utils.to_absolute_path('a.toml')).read() == 'old'\nmain()"
    with queue_closed():
        submit(write_notebook("book.ipynb", body))
        python(f"import jaxhpc\ndef call(n): {body}\njaxhpc.executor().map_array(call, [1, 2])")
        run(
            sys.executable,
            write("app.py", app),
            "-m",
            "+x=1,2",
            "hydra/launcher=jaxhpc",
            "hydra.launcher.wait=false",
        )
        write("a.toml", "new")
    tasks = [task for name in ("book", "call", "app") for task in finished(name)]
    assert [Path(task["folder"], "seen.txt").read_text() for task in tasks] == ["old"] * 5
    assert not Path("seen.txt").exists() and not links_in("runs")


@pytest.mark.parametrize("sweep", [[], ["--sweep=x=1,2"]])
def test_data_is_the_projects_own_wherever_it_lies_and_whenever_it_was_made(sweep):
    write("pyproject.toml", "")
    script(
        "experiments/read.py",
        """
        import glob
        report(
            read=[open(name).read() for name in ["../data/train/a.txt", "../../beside/b.txt", "here.txt"]],
            is_same=os.path.samefile("../data/train/a.txt", os.environ["ORIGINAL"]),
            walked=[names for _, _, names in os.walk("../data") if "a.txt" in names],
            found=[len(list(Path("..").rglob("a.txt"))), len(glob.glob("../**/a.txt", recursive=True))],
        )
        """,
    )
    write("data/prepare.py", "")
    os.chdir("experiments")
    with queue_closed():
        name = submit("read.py", *sweep, f"--env=ORIGINAL={Path('../data/train/a.txt').resolve()}")
        for path in ["../data/train/a.txt", "../../beside/b.txt", "here.txt"]:
            write(path, "later")
    expected = {"read": ["later"] * 3, "is_same": True, "walked": [["a.txt"]], "found": [1, 1]}
    assert results(name) == [expected] * (len(sweep) + 1)
    assert os.listdir("../data/train") == ["a.txt"] and not links_in("runs")  # noqa: PTH208


def test_a_script_in_another_folder_starts_where_it_was_submitted():
    script("../tools/read.py", "from helper import name; report(text=open(name).read())")
    write("../tools/helper.py", "name = 'a.toml'")
    write("a.toml", "old")
    with queue_closed():
        names = submit("../tools/read.py"), submit("--", "python", "../tools/read.py")
        write("a.toml", "new")
        write("../tools/helper.py", "raise SystemExit(1)")
    assert [results(name) for name in names] == [[{"text": "old"}]] * 2


def test_a_running_task_sees_a_new_file_of_the_project_and_shows_its_own():
    name = submit(
        script(
            "s.py", "import time\nPath('started').touch()\nwhile not os.path.exists('STOP'): time.sleep(0.05)"
        )
    )
    eventually(Path("runs", name, "tasks/0/started").exists)
    write("STOP", "")
    finished(name)
    assert os.listdir(f"runs/{name}/tasks/0") == ["started"] and not links_in("runs")  # noqa: PTH208


@pytest.mark.parametrize("how", ["option", "profile"])
def test_no_isolate_starts_in_the_live_project_and_says_what_has_changed(how):
    if how == "profile":
        with Path(os.environ["JAXHPC_SITE"]).open("a") as profile:
            profile.write("\nisolate = false")
    write("a.toml", "old")
    write("data.txt", "data")
    code = "here = Path(__file__).parent\nprint(open('a.toml').read(), (here / 'a.toml').read_text(), "
    with queue_closed():
        script("s.py", code + "(here / 'data.txt').read_text(), file=open('seen.txt', 'w'))")
        name = submit("s.py", *["--no-isolate"] * (how == "option"))
        write("a.toml", "new")
    assert "a.toml" in finished(name)[0]["warnings"][0] and Path("seen.txt").read_text() == "new old data\n"


def test_a_run_finds_the_new_files_of_the_runs_that_it_follows():
    write("stats.json", "1")
    script(
        "prepare.py",
        "os.mkdir('made'); Path('made/a').write_text('a'); Path(__file__).with_name('stats.json').write_text('2')",
    )
    script(
        "train.py",
        "Path('made/a').write_text(Path('made/a').read_text() + x); Path('model').write_text(open('stats.json').read())",
    )
    script(
        "judge.py",
        "report(model=open('model').read(), a=open('made/a').read(), stats=open('stats.json').read())",
    )
    with queue_closed():
        first = submit("prepare.py")
        submit("train.py", "--set=x=b", "--after=prepare")
        last = submit("judge.py", "--after=train", "--sweep=x=1,2")
    assert results(last) == [{"model": "2", "a": "ab", "stats": "2"}] * 2
    assert Path("runs", first, "tasks/0/made/a").read_text() == "a" and Path("stats.json").read_text() == "2"


def test_a_task_reads_an_earlier_run_by_its_path_and_a_run_that_it_submits_reads_its_files():
    first = submit(script("first.py", "Path('model').write_text('m')"), "--wait")
    script("inner.py", "report(text=open('copy').read())")
    code = f"Path('copy').write_text(open('runs/{first}/tasks/0/model').read())\n"
    finished(submit(script("outer.py", code + "sys.exit(os.system('jaxhpc submit inner.py') > 0)")))
    assert results("inner") == [{"text": "m"}]
    assert jaxhpc("rerun", "inner", "--wait") and status("last")["tasks"][0]["result"] == {"text": "m"}


def test_a_run_that_a_task_submits_waits_for_a_file_that_is_being_put_away():
    script("inner.py", "report(text=open('copy').read())")
    code = "Path('copy').write_text('m'); sys.exit(os.system('jaxhpc submit inner.py') > 0)"
    finished(outer := submit(script("outer.py", code)))
    finished("inner")
    kept, work = Path(f"runs/{outer}/tasks/0/copy"), Path(f"runs/{outer}/.work/0")
    work.mkdir(parents=True)
    kept.rename(work / "copy")
    jaxhpc("rerun", "inner")
    eventually(lambda: list(Path("runs").glob("inner*/.work/0/owner")))
    (work / "copy").rename(kept)
    assert results("last") == [{"text": "m"}]


def test_which_files_are_frozen():
    frozen = [
        "train.toml",
        "pkg/m.py",
        "pkg/table.json",
        "conf/data/a.json",
        "experiments/b.yaml",
        "scripts/c.sh",
    ]
    frozen += ["uv.lock", ".env", ".envrc", "requirements.txt", "data/named.json", "bin/train", "bin/go.sh"]
    others = ["data/meta.json", "images/info.yaml", "outputs/1/config.yaml", "notes.txt", "big.json"]
    for path in [*frozen, *others, "bin/table.csv"]:
        write(path, "")
    write("bin/train", "#!/bin/sh").chmod(0o755), write("bin/compiled", "\x7fELF").chmod(0o755)
    os.truncate("big.json", 2**21)
    os.truncate("uv.lock", 2**21)
    files = plan_snapshot(None, Path.cwd(), ["--splits=data/named.json"]).files
    assert {str(file.relative_to(Path.cwd())) for file in files} == set(frozen)


def test_a_second_submit_stores_no_second_copy_and_data_takes_no_inodes():
    for number in range(50):
        write(f"part{number}.json", str(number))
        write(f"sample{number}.npy", "")

    def inodes():
        return set(
            run("find", "runs", "-path", "*code*", "!", "-type", "d", "-printf", "%i\n").stdout.split()
        )

    old = submit(script("s.py", "report(text=open('part7.json').read())"), "--wait")
    before = inodes()
    new = submit("s.py", "--wait")
    assert inodes() == before and len(before) == 51
    shutil.rmtree(Path("runs", old))
    shutil.rmtree("runs/.code")
    jaxhpc("rerun", new)
    assert results("last") == [{"text": "7"}]


def test_data_far_above_the_project_is_found_in_a_crowded_folder():
    Path("a/b").mkdir(parents=True)
    for name in [*range(30), "my-images"]:
        write(f"{name}/x.txt", str(name))
    os.chdir("a/b")
    write("paths.yaml", "../../my-images/x.txt")
    code = "report(text=open(open('paths.yaml').read()).read(), linked=len(os.listdir('../..')))"
    (found,) = results(submit(script("s.py", code)))
    assert found["text"] == "my-images" and found["linked"] < 10
