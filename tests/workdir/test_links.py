"""No program takes a link of the working folder for the data itself."""

import json
import os
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from support import crowd, finished, run, script, submit, write

ALONE_AND_IN_A_SWEEP = pytest.mark.parametrize("sweep", [[], ["--sweep=x=1,5", "--max-running=1"]])
LOOKS = """
find data small table.txt -type f | sort
find . -path ./runs -prune -o -name '*.deep' -print | sort
grep -rl needle . --exclude-dir=runs --exclude-dir=.git --exclude=s.sh | sort
du -sb data
stat -c '%s %F' table.txt; stat -c %F latest
[ -L data ] || echo no link
tar c data small table.txt latest | tar t | sort
rsync -a data table.txt synced; find synced -type f | sort
gzip -k table.txt; zcat table.txt.gz
git describe --always --dirty
"""


def contents(folder):
    return {path: path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


@ALONE_AND_IN_A_SWEEP
def test_tools_give_the_same_answers_as_by_hand(sweep):
    crowd("data"), write("small/a.txt", "needle"), write("table.txt", "12345\n")
    for top in ("data", "more", "zoo"):  # deeper than the few folders that a walk keeps open
        write(f"{top}/1/2/3/4/5/6/7/a.deep", "needle"), crowd(f"{top}/1")
    Path("latest").symlink_to("small")
    write("s.sh", f"set -e; ({LOOKS}) > answers")
    write(".gitignore", "runs")
    run("git", "init", "--quiet"), run("git", "add", ".")
    run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "--quiet", "--message=a")
    run("bash", "s.sh", cwd=shutil.copytree(".", "../by-hand", symlinks=True))
    for task in finished(submit("s.sh", *sweep)):
        assert Path(task["folder"], "answers").read_text() == Path("../by-hand/answers").read_text()


@ALONE_AND_IN_A_SWEEP
@pytest.mark.parametrize("copying", ["cp -r", "cp -a"])
def test_a_copy_can_be_edited_and_deleted_and_the_project_keeps_its_files(copying, sweep):
    crowd("template"), write("template/in.txt", "T=XX")
    before = contents("template")
    code = f"set -e; {copying} template case; sed -i s/XX/7/ case/in.txt; cp case/in.txt seen; rm -rf case/*"
    for task in finished(submit(write("s.sh", code), *sweep)):
        assert Path(task["folder"], "seen").read_text() == "T=7"
    assert contents("template") == before


@ALONE_AND_IN_A_SWEEP
@pytest.mark.parametrize(
    "backing_up",
    ["cp -r outputs backup", "mv outputs backup", "python -c \"import os; os.rename('outputs', 'backup')\""],
)
def test_a_backup_keeps_the_old_content(backing_up, sweep):
    write("outputs/table", "old")
    tasks = finished(
        submit(write("s.sh", f"{backing_up}; mkdir -p outputs; printf new > outputs/table"), *sweep)
    )
    assert {Path(task["folder"], "backup/table").read_text() for task in tasks} == {"old"}
    assert Path("outputs/table").read_text() == "new"


def test_pythons_archive_holds_the_files():
    write("outputs/table", "old")
    (task,) = finished(
        submit(script("s.py", "import shutil; shutil.make_archive('all', 'tar', base_dir='outputs')"))
    )
    with tarfile.open(Path(task["folder"], "all.tar")) as archive:
        assert archive.extractfile("outputs/table").read() == b"old"


def test_deleting_by_a_walk_reaches_only_what_it_would_by_hand(project):
    write("data/old.tmp", ""), write("cache/a/b", ""), write("kept/a", ""), write("../beside/old.tmp", "")
    code = (
        f"set -e; find {project}/runs -name '*.tmp' -delete; find cache -delete; rm -r kept; [ ! -e cache ]"
    )
    finished(submit(write("s.sh", code)))
    assert (
        all(map(os.path.exists, ["data/old.tmp", "../beside/old.tmp", "kept/a"]))
        and not Path("cache").exists()
    )


@pytest.mark.parametrize(
    "emptying",
    [
        "find runs -delete",
        "rm -rf runs/*",
        "python -c \"import shutil; shutil.rmtree('runs'); shutil.rmtree('package')\"",
        "python -c \"import os; [os.remove(f'{top}/{n}') for top, _, names in os.walk('runs') for n in names]\"",
    ],
)
def test_emptying_a_folder_of_the_mirror_spares_other_runs_and_the_projects_data(emptying):
    write("package/code.py", ""), write("package/tables/a.npy", "")
    finished(first := submit(write("first.sh", "echo 1 > result.json")))
    finished(submit(write("s.sh", emptying)))
    assert finished(first)[0]["result"] == 1 and Path("package/tables/a.npy").exists()


def test_a_link_that_every_task_renews_in_the_project_gives_no_warning():
    write("logs/old/a", ""), Path("logs/latest").symlink_to("old")
    code = 'mkdir "logs/$2"; rm logs/latest; ln -s "$2" logs/latest'
    tasks = finished(submit(write("s.sh", code), "--sweep=x=1,5", "--max-running=1"))
    assert not any(task["warnings"] for task in tasks) and Path("logs/latest").readlink() == Path("5")


IN_PYTHON = """
import shutil, tarfile
def regular(top): return sorted(e.name for e in os.scandir(top) if e.is_file(follow_symlinks=False))
found = [regular("."), regular("checkpoints"), os.lstat("model.pt").st_size, os.readlink("checkpoints/latest")]
found.append(os.path.realpath("checkpoints/latest") == os.path.abspath("checkpoints/c2.pt"))
found.append(os.path.getmtime("config.json"))
shutil.copytree(".", "stage", symlinks=True, ignore=shutil.ignore_patterns("runs", "stage", "new-*"))
shutil.rmtree("stage/data/sub"); Path("stage/data/1.npy").write_text("edited")
os.link("model.pt", "best.pt"); Path("draft").write_text("new"); os.replace("draft", "model.pt")
with tarfile.open("a.tar", "w") as archive:
    archive.add("best.pt", f"data/new-{x}")
tarfile.open("a.tar").extractall(filter="data")
os.chdir("data/sub"); os.chdir("../..")
report(found=found, best=open("best.pt").read(), unpacked=open(f"data/new-{x}").read())
"""


@ALONE_AND_IN_A_SWEEP
def test_python_gives_the_same_answers_as_by_hand(sweep):
    crowd("data"), crowd("data/sub"), write("model.pt", "old"), write("checkpoints/c2.pt", "")
    Path("checkpoints/latest").symlink_to("c2.pt")
    os.utime(write("config.json", "{}"), (10**9, 10**9))
    script("s.py", IN_PYTHON)
    run(sys.executable, "s.py", cwd=shutil.copytree(".", "../by-hand", symlinks=True))
    for task in finished(submit("s.py", *sweep)):
        assert task["result"] == json.loads(Path("../by-hand/result.json").read_text())
        assert Path(task["folder"], "best.pt").read_text() == "old"
    assert Path("data/1.npy").read_text() == "" and Path("data/sub/1.npy").exists()


def test_a_hard_link_gets_the_projects_file_and_not_one_that_another_task_has_put_there(project):
    write("model.pt", "old")
    waiting = f"touch {project}/../waits; until [ $(stat -c %s {project}/model.pt) = 1 ]; do sleep 0.05; done"
    first = f"until [ -e {project}/../waits ]; do sleep 0.05; done; printf 1 > model.pt"
    code = f'if [ "$2" = 1 ]; then {first}; else {waiting}; ln model.pt best.pt; fi'
    second = finished(submit(write("s.sh", code), "--sweep=x=1,5"))[1]
    assert Path(second["folder"], "best.pt").read_text() == "old"


def test_an_absolute_path_and_a_path_up_from_data_lead_to_the_newest_version_of_a_file(project):
    write("config.json", "0"), write("data/a", "")
    code = f"""set -e
        cp {project}/config.json first
        printf 1 > config.json; (cd data; cat ../config.json) > second
        printf m > model; cp {project}/model third
    """
    (task,) = finished(submit(write("s.sh", code)))
    found = [Path(task["folder"], name).read_text() for name in ("first", "second", "third")]
    assert found == ["0", "1", "m"]


def test_pruning_by_real_paths_keeps_the_latest_checkpoint_and_a_link_from_pwd_outlasts_the_task():
    write("checkpoints/c1.pt", "")
    code = """set -e
        printf 2 > checkpoints/c2.pt; ln -sfn "$PWD/checkpoints/c2.pt" checkpoints/latest
        printf own > own; ln -s "$PWD/own" alias; ln -s "$PWD/own" checkpoints/own
        find "$PWD/checkpoints" -name '*.pt' ! -path "$(realpath checkpoints/latest)" -delete
    """
    (task,) = finished(submit(write("s.sh", code)))
    assert not Path("checkpoints/c1.pt").exists() and Path("checkpoints/latest").read_text() == "2"
    assert Path(task["folder"], "alias").read_text() == Path("checkpoints/own").read_text() == "own"


@pytest.mark.parametrize("name", ["study.db", "study"])
def test_a_database_can_be_copied_and_keeps_its_journal_beside_it(name, project):
    with closing(sqlite3.connect(name)) as study:
        study.executescript("create table t (x); insert into t values (1)")
    code = f"""
        import sqlite3
        os.system("cp -a {name} copy.db")
        sqlite3.connect("copy.db").executescript("delete from t")
        (study := sqlite3.connect("{name}")).execute("insert into t values (2)")
        report(rows=len(study.execute("select * from t").fetchall()), beside=os.path.exists("{project / name}-journal"))
    """
    assert finished(submit(script("s.py", code)))[0]["result"] == {"rows": 2, "beside": True}


def test_a_task_that_deletes_another_tasks_mirror_or_is_asked_to_take_down_its_own_spares_the_project(
    project,
):
    write("data/a", "")
    code = f"""
        import shutil
        from jaxhpc.workdir import folders, links, outputs
        os.mkdir("{project}/../left"); links.link("{project}/data", "{project}/../left/data")
        shutil.rmtree("{project}/../left")
        outputs.take_down(folders.mirror_of(Path.cwd()))
    """
    finished(submit(script("s.py", code)))
    assert Path("data/a").exists()


def test_without_the_library_pythons_walks_still_find_the_data():
    write("data/deep/a.txt", "")
    script(
        "s.py",
        "report(found=[len(list(Path().rglob('a.txt'))), sum('a.txt' in n for *_, n in os.walk('.'))])",
    )
    (task,) = finished(submit(write("s.sh", "JAXHPC_PRELOAD= LD_PRELOAD= python s.py")))
    assert task["result"] == {"found": [1, 1]}
