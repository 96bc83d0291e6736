"""No program takes a link of the working folder for the data itself."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest
from support import crowd, finished, run, script, submit, write

ALONE_AND_IN_A_SWEEP = pytest.mark.parametrize("sweep", [[], ["--sweep=x=1,5"]])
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


def test_a_link_that_every_task_renews_in_the_project_gives_no_warning():
    write("logs/old/a", ""), Path("logs/latest").symlink_to("old")
    code = 'mkdir "logs/$2"; rm logs/latest; ln -s "$2" logs/latest'
    tasks = finished(submit(write("s.sh", code), "--sweep=x=1,5", "--max-running=1"))
    assert not any(task["warnings"] for task in tasks) and Path("logs/latest").readlink() == Path("5")
