"""A task that goes to the live project, as a job script does with `cd ~/project`, still uses its own frozen files."""

import os
import shutil
from pathlib import Path

import pytest
from support import eventually, finished, jaxhpc, links_in, queue_closed, results, run, script, submit, write

READERS = {
    "cat": "cat PROJECT/conf/a.toml",
    "cp": "cp PROJECT/conf/a.toml copy; cat copy",
    "cp -r": "cp -r PROJECT/conf copies; cat copies/a.toml",
    "tar": "tar -C PROJECT -cf - conf | tar -xOf -",
    "cd": "cd PROJECT; cat conf/a.toml",
    "cd further": "cd PROJECT/conf; read -r line < a.toml; echo $line",
    "source": "cd PROJECT; . ./settings.sh; echo $word",
    "script": "PROJECT/step.sh",
    "link to the project": "cat PROJECT/../alias/conf/a.toml",
    "size": '[ $(stat -c %s PROJECT/conf/a.toml) = 4 ] && python -c "$SIZE" PROJECT/conf/a.toml',
    "import": 'PYTHONPATH=PROJECT python -P -c "import words; print(words.word)"',
    "import with no guard": 'cd PROJECT; python -S -c "import words; print(words.word)"',
}


def set_word(word):
    write("conf/a.toml", f"{word}\n")
    write("settings.sh", f"word={word}")
    write("words.py", f"word = {word!r}")
    write("step.sh", f"#!/bin/sh\necho {word}").chmod(0o755)


@pytest.mark.parametrize("edited", ["while it waits", "while it runs"])
def test_any_program_reads_what_was_submitted_by_any_path(project, edited):
    set_word("old")
    Path("../alias").symlink_to(project)
    lines = [f'echo "{name}: $({code})"' for name, code in READERS.items()]
    gate = "touch $WHERE/../started; until [ -e $WHERE/../edited ]; do sleep 0.05; done"
    code = "\n".join([gate, "{", *lines, "} > read 2>&1"]).replace("PROJECT", "$WHERE")
    size = "import os, sys; print('old' * (os.path.getsize(sys.argv[1]) == 4))"
    with queue_closed():
        name = submit(write("s.sh", code), f"--env=WHERE={project}", f"--env=SIZE={size}")
        if edited == "while it waits":
            set_word("newer")
    eventually(Path("../started").exists)
    set_word("newer")
    write("../edited", "")
    (task,) = finished(name)
    assert Path(task["folder"], "read").read_text().splitlines() == [f"{name}: old" for name in READERS]


WRITERS = [
    'sed -i "s/0/$2/" a.toml',
    'echo "$2" > a.toml',
    'echo "$2" > "new-$2"; cp "new-$2" a.toml; rm "new-$2"',
    'echo "$2" > "new-$2"; python -c "import os; os.replace(\'new-$2\', \'a.toml\')"',
    "python -c \"import os; os.write(os.open('a.toml', os.O_WRONLY | os.O_TRUNC), b'$2\\n')\"",
]


@pytest.mark.parametrize("writer", WRITERS)
def test_each_task_that_rewrites_a_config_in_the_live_project_reads_its_own(project, writer):
    write("a.toml", "0\n")
    write("read.py", "import os; print([int(open('a.toml').read()), int(os.popen('cat a.toml').read())])")
    job = write("s.sh", f"set -e; (cd {project}; {writer}; python read.py) > result.json")
    assert results(submit(job, "--sweep=x=1,5")) == [[1, 1], [5, 5]]
    assert sorted(os.listdir()) == ["a.toml", "read.py", "runs", "s.sh"] and not links_in("runs")  # noqa: PTH208
    assert Path("a.toml").read_text() == "0\n"
    assert results(submit(job, "--set=x=7")) == [[7, 7]]
    assert Path("a.toml").read_text() == "7\n"


REPLACERS = ["rm a.toml; echo 7 > a.toml", "sed -i.bak s/0/7/ a.toml"]


@pytest.mark.parametrize("replacer", REPLACERS)
def test_a_task_that_removes_a_config_of_the_live_project_goes_on_as_by_hand(project, replacer):
    write("a.toml", "0\n")
    script("read.py", f"report(values=[int(open(path).read()) for path in ['a.toml', '{project}/a.toml']])")
    job = write("s.sh", f"set -e; (cd {project}; {replacer}); python read.py")
    assert results(submit(job)) == [{"values": [7, 7]}]
    assert Path("a.toml").read_text() == "7\n" and not links_in("runs")


@pytest.mark.parametrize("writer", [WRITERS[0], WRITERS[1], *REPLACERS])
def test_an_edit_that_the_task_cannot_see_is_not_lost(project, writer):
    write("a.toml", "0\n")
    with queue_closed():
        name = submit(write("s.sh", f"cd {project}; {writer}"), "--set=x=7")
        write("a.toml", "0 # my edit\n")
    (task,) = finished(name)
    kept = Path(task["folder"], "removed-files/a.toml") if writer in REPLACERS else Path("a.toml")
    assert (
        kept.read_text() == "0 # my edit\n" and "changed since the run was submitted" in task["warnings"][0]
    )


@pytest.mark.parametrize("clearing", ["shutil.rmtree(folder)", "folder.rename(f'{folder}.old')"])
def test_a_task_that_clears_a_folder_of_the_live_project_does_not_resume_from_its_frozen_file(
    project, clearing
):
    write("trial/progress.json", "100")
    code = f"""
        import shutil
        folder = Path("{project}/trial")
        was_there = (folder / "progress.json").exists()
        {clearing}
        folder.mkdir()
        report(there=[was_there, (folder / "progress.json").exists()])
        (folder / "progress.json").write_text("1")
    """
    name = submit(script("s.py", code))
    assert (
        results(name) == [{"there": [True, False]}]
        and Path("runs", name, "code/trial/progress.json").exists()
    )
    assert Path("trial/progress.json").read_text() == "1"


BY_BOTH_PATHS = """
mkdir -p a/b; echo 1 > $P/a/b/f; cat a/b/f; echo 2 > a/b/g; cat $P/a/b/g; ls a/b; ls $P/a/b; echo $P/a/b/* | wc -w
mkdir -p $P/c/d; echo 3 > c/d/f; cat $P/c/d/f; ls $P/c/d
echo 4 > $P/top; cat top; mv $P/top $P/renamed; cat renamed; ls | grep -c top || true
mkdir e; echo 5 > e/f; [ -d $P/e -a -r $P/e/f ]; ls $P/e; cp $P/e/f copy; (cd $P/e; cat f); tar -C $P -c e | tar t
echo 6 >> $P/e/f; cat e/f; mv $P/e/f $P/e/g; ls e; rm -r $P/e; [ ! -e e ]
printf '#!/bin/sh\\necho 7' > tool; chmod +x $P/tool; $P/tool; rm $P/tool; [ ! -e tool ]
rm -r $P/old; mkdir old; ls old; rm -r $P/a; [ ! -e a ]; mkdir a; mkdir k; echo > $P/k/f; rm -r $P/k; [ ! -e k ]; mkdir k
echo > $P/l; rm $P/l; ln -s copy l; cat l; rm l
mkdir $P/m; rm -r $P/m; mkdir n; python -c "import os; os.rename('n', 'm')"; ls -d m
mkdir o; echo 8 > o/f; echo > $P/o/g; python -c "import shutil; shutil.copytree('$P/o', 'p'); shutil.rmtree('$P/o')"
ls p; [ ! -e o ]
python -c "import os, shutil; os.mkdir('h'); shutil.copytree('$P/c', '$P/h/i'); print(os.listdir('h/i/d'))"
"""


@pytest.mark.parametrize("sweep", [[], ["--sweep=x=1,5", "--max-running=1"]])
def test_an_absolute_path_and_a_relative_one_are_the_same_place(project, sweep):
    write("old/a", ""), write("s.sh", f'set -e; [ "$2" != 5 ] || exit 0; ({BY_BOTH_PATHS}) > $ANSWERS 2>&1')
    by_hand = Path(shutil.copytree(".", "../by-hand")).resolve()
    run("bash", "s.sh", cwd=by_hand, env={"P": str(by_hand), "ANSWERS": "../expected"})
    Path("../alias").symlink_to(project)
    name = submit(
        "s.sh", *sweep, f"--env=P={project.parent}/alias", f"--env=ANSWERS={project.parent}/answers"
    )
    jaxhpc("wait", name, status=None)
    assert Path("../answers").read_text() == Path("../expected").read_text()
    assert finished(name) and not links_in(".")


def test_an_rmdir_that_cannot_succeed_changes_nothing(project):
    write("trial/model.py", "old"), write("outputs/earlier", "")
    code = (
        f'echo "$2" > outputs/model; rmdir {project}/trial {project}/outputs; cat outputs/model > result.json'
    )
    with queue_closed():
        name = submit(write("s.sh", code), "--sweep=x=1,5", "--max-running=1")
        write("trial/model.py", "new")
    assert results(name) == [1, 5] and Path("trial/model.py").read_text() == "new"


def test_a_listing_by_an_absolute_path_has_the_tasks_files_and_the_projects_newest(project):
    Path("outputs").mkdir()
    code = f"""set -e
        echo > outputs/own; JAXHPC_PRELOAD= LD_PRELOAD= touch {project}/outputs/unseen
        [ "$(echo $(ls {project}/outputs))" = "own unseen" ]
    """
    finished(submit(write("s.sh", code), "--sweep=x=1,5", "--max-running=1"))


def test_a_run_finds_an_earlier_runs_folder_from_the_live_project(project):
    submit(write("a.sh", "mkdir ckpt; echo 7 > ckpt/model"))
    code = f"(cd {project}; [ -f ckpt/model ] && cat ckpt/model) > result.json"
    assert results(submit(write("b.sh", code), "--after=a")) == [7]


def test_a_task_that_has_left_its_folder_is_told_so_when_it_is_stopped(project):
    name = submit(write("s.sh", f'cd {project}; echo "$2" > model.pkl'), "--sweep=x=1,5", "--max-running=1")
    assert f"no `cd {project}`" in finished(name, 1)[1]["reason"] and Path("model.pkl").read_text() == "1\n"
