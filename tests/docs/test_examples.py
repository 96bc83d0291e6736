"""Each page's commands and code, as it shows them and in its order."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import (
    PAGES,
    ROOT,
    SOFTWARE,
    eventually,
    examples,
    finished,
    in_this_process,
    run,
    slow_but,
    status,
)

from jaxhpc import results

NOT_RUN_HERE = {
    r"scripts/(quickstart|install)\.sh|pip install|jaxhpc init": "tests/end_to_end/test_install.py runs it",
    r"source \.venv|jupyter lab|jaxhpc run --all": "so does that",
    r"scripts/test\.sh": "it is what runs this",
    r"(python|jaxhpc submit) scripts/benchmark\.py": "its result is a timing",
    r"scripts/build_site\.sh": "test_site.py runs it",
    r"python scripts/store_outputs\.py": "it rewrites the lessons",
    r"CMAKE_ARGS=": "it needs nvcc",
}
CLUSTERS = {
    "README.md": ["htcondor"],
    "docs/own-work.md": ["htcondor"],
    "docs/multi-node.md": ["htcondor"],
    "docs/orangegrid.md": ["orangegrid"],
    "docs/submitit.md": ["htcondor"],
    "docs/troubleshooting.md": ["slurm"],
}


def steps(page):
    """A block that opens with a file's name is that file. A profile is jaxhpc.toml."""
    for language, text in examples(page):
        if name := re.match(r"# ([\w/]+\.py)\n", text):
            yield f"printf %s {shlex.quote(text)} >{name[1]}"
        elif language == "toml":
            # Any later command would try to log in to the example's host.
            name = "remote.toml" if re.search("(?m)^host =", text) else "jaxhpc.toml"
            yield f"printf %s {shlex.quote(text)} >{name}"
        elif language == "python":
            yield f"printf %s {shlex.quote(text)} >example.py; python example.py"
        elif language == "bash":
            yield from (line for line in text.splitlines() if not re.match("|".join(NOT_RUN_HERE), line))
        else:
            assert language in ("", "text", "yaml"), f"nothing runs {language}"


def case(page, cluster):
    needs = {"docs/preflight.md": pytest.mark.compiler, "docs/recipes.md": pytest.mark.flax}
    return pytest.param(page, cluster, marks=needs.get(page, pytest.mark.cluster))


@pytest.mark.parametrize(
    ("page", "cluster"),
    [case(page, c) for page in PAGES for c in CLUSTERS.get(page, ["local"]) if any(steps(page))],
)
def test_a_page_can_be_followed(home, use_cluster, page, cluster):
    use_cluster(cluster)
    in_this_process("init", ".")
    printed = follow(page)
    # The output that a page shows below its Python is what that prints.
    for output in re.findall(r"(?ms)^```python\n[^`]*^```\n\n```text\n(.*?)^```", (ROOT / page).read_text()):
        assert output in printed
    if page == "docs/working-folder.md":
        (listing,) = (text for _, text in examples(page) if text.startswith("runs/save-"))
        assert re.sub(r"-\d{8}-\d{6}", "", listing) in re.sub(r"-\d{8}-\d{6}", "", printed)
    if page == "docs/projects.md":
        (table,) = (text for _, text in examples(page) if text.startswith("rate  completed"))
        assert table in printed and results("last")[0]["val.loss"] < 0.02


@pytest.fixture
def first_release(home):
    """The README, docs, job files and tutorials of commit 5fc1569, from `git archive`, as the current folder."""
    shutil.unpack_archive(ROOT / "tests/stored/first-release.tar.gz", filter="data")
    in_this_process("init", ".")  # it adds logs/ and the practice cluster, and overwrites nothing


REWRITTEN = {
    "README.md": "htcondor",
    "docs/own-work.md": "slurm",
    "docs/checkpoints.md": "local",
    "docs/submitit.md": "htcondor",
    "docs/preflight.md": "local",
}


@pytest.mark.slow
@pytest.mark.parametrize(("page", "cluster"), [case(page, cluster) for page, cluster in REWRITTEN.items()])
def test_a_page_of_the_first_release_can_still_be_followed(first_release, use_cluster, page, cluster):
    use_cluster(cluster)
    follow(Path(page).absolute())


def test_its_other_pages_have_only_examples_that_are_still_in_the_docs(first_release):
    others = set(map(str, Path().glob("docs/*.md"))) - set(REWRITTEN)
    assert len(others) > 10
    todays = {step for page in PAGES for step in steps(page)}
    for page in others:
        assert set(steps(Path(page).absolute())) <= todays, f"add {page} to REWRITTEN"


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize(
    "file",
    slow_but(["slurm/install.sbatch", "orangegrid/install.sub", "htcondor/jit.sub"], "slurm/install.sbatch"),
)
def test_a_job_file_of_the_first_release_runs_its_notebook(first_release, use_cluster, file):
    use_cluster(site := Path(file).parent.name)
    run("sbatch" if site == "slurm" else "condor_submit", f"jobs/{file}")
    (report,) = eventually(lambda: list(Path("runs").glob("*/index.html")), 380)
    assert ">completed<" in report.read_text()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_notebooks_of_the_first_release_run(first_release):
    run(
        "jaxhpc",
        "run",
        *sorted(Path("tutorials").glob("*.ipynb")),
        env={"JAXHPC_SIMULATE_GPUS": "1"},
        timeout=1700,
    )


def follow(page):
    """Returns what the page's steps print, once their jobs have completed."""
    practice = f"/tmp/jx-docs-{os.getpid()}"
    settings = {"JAXHPC_PRACTICE_DIR": practice, "JAXHPC_PRACTICE_SOFTWARE": str(SOFTWARE)}
    try:
        printed = run("bash", "-ex", "-c", "\n".join(steps(page)), env=settings).stdout
    finally:
        if Path(practice).exists():
            run("scripts/practice_cluster.sh", "stop", "slurm", env=settings)
            run("rm", "-r", practice)
        runs = [entry["run"] for entry in json.loads(in_this_process("status", "--json"))["runs"]]
        for name in (name for name in runs if name.startswith("lab-")):
            in_this_process("cancel", name)
    for name in (name for name in runs if not name.startswith("lab-")):
        if name.startswith("search-") and status(name)["state"] != "completed":  # Optuna has pruned these
            assert {task["state"] for task in finished(name, 1)} == {"cancelled"}
        else:
            finished(name)
    # A job file that was submitted by hand leaves a report.
    by_hand = len(re.findall(r"(?m)^(condor_submit|sbatch) ", "\n".join(steps(page))))
    eventually(lambda: len(list(Path("runs").glob("*/index.html"))) >= by_hand)
    assert all(">completed<" in report.read_text() for report in Path("runs").glob("*/index.html"))
    if Path(page).name == "own-work.md":
        table = [line.split(",") for line in Path("results.csv").read_text().splitlines()]
        assert [row[2] for row in table] == ["state", *["completed"] * 4] and "not all done" in printed
        assert float(table[3][table[0].index("loss")]) < 1e-6
    return printed
