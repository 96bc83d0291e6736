import re
import runpy
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from support import CORE, ROOT, TUTORIALS, in_this_process, python, run

from jaxhpc.hardware import wheels

JOB_FILES = {"htcondor": ".sub", "orangegrid": ".sub", "slurm": ".sbatch", "chtc": ".sub"}

TIMED = ("install", "jit", "training", "profiling", "data", "scaling", "gmres", "top_k", "nonzero", "nufft")


def tags_of(cell):
    return cell.metadata.get("tags", ())


def exercises_of(cells):
    return [(exercise, attempt) for exercise, attempt in pairwise(cells) if "exercise" in tags_of(exercise)]


def printed_by(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def answer_of(exercise):
    (code,) = re.findall(r"(?s)<details>.*?```python\n(.*?)```.*?</details>", exercise.source)
    return code


def mistakes_of(exercise):
    """Each wrong answer is the right one with a replacement, which the exercise's metadata gives."""
    right = answer_of(exercise)
    assert all(old in right for old, _ in exercise.metadata.mistakes), exercise.source
    return [right.replace(old, new) for old, new in exercise.metadata.mistakes]


def with_answers(cells, most_mistakes):
    """Puts each exercise's wrong answers, and then its right one, in the place of its starter code."""
    starters = {starter.id: exercise for exercise, starter in exercises_of(cells)}
    for cell in cells:
        if cell.id in starters:
            for source in mistakes_of(starters[cell.id])[:most_mistakes]:
                yield nbformat.v4.new_code_cell(source, metadata={"tags": ["wrong"]})
            yield nbformat.v4.new_code_cell(answer_of(starters[cell.id]), metadata={"tags": ["right"]})
        else:
            yield cell


def lesson(name):
    """A lesson with a section on the GPU compiler runs where that is installed."""
    has_compiler = any("compiler" in tags_of(cell) for cell in nbformat.read(TUTORIALS[name], 4).cells)
    marks = [pytest.mark.compiler] * has_compiler + [pytest.mark.oldest_too] * (name == "meshes")
    return pytest.param(name, marks=marks + [pytest.mark.optimised] * (name in TIMED))


@pytest.mark.tutorial
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", [lesson(name) for name in TUTORIALS])
@pytest.mark.parametrize("most_mistakes", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_passes_plain_nbconvert_with_the_answers_filled_in(name, most_mistakes, home):
    in_this_process("init", ".")
    notebook = Path("tutorials", TUTORIALS[name].name)
    content = nbformat.read(notebook, 4)
    content.cells = list(with_answers(content.cells, most_mistakes))
    if name == "training":  # enough to beat the baseline, which the lesson checks
        (parameters,) = (cell for cell in content.cells if "parameters" in tags_of(cell))
        parameters.source += "\nsteps = 500"
    nbformat.write(content, notebook)
    run(
        "jupyter",
        "nbconvert",
        "--execute",
        "--to",
        "notebook",
        "--inplace",
        notebook,
        env={"JAXHPC_SIMULATE_GPUS": "1"},
        timeout=1100,  # beside five other tests, the capstone takes several times its usual minute
    )
    cells = nbformat.read(notebook, 4).cells
    outputs = [out for cell in cells for out in cell.get("outputs", ())]
    assert any("image/png" in out.get("data", ()) for out in outputs)
    assert not [out.text for out in outputs if out.get("name") == "stderr" and "Warning" in out.text]
    assert not [out.text for out in outputs if "is skipped" in out.get("text", "")]
    for cell in cells:
        if "right" in tags_of(cell):
            assert "Correct." in printed_by(cell) and "Not yet" not in printed_by(cell), cell
        if "wrong" in tags_of(cell):
            assert "Not yet." in printed_by(cell), cell
        if "raises-exception" in tags_of(cell):
            assert cell.outputs[-1].output_type == "error", cell.source


@pytest.mark.tutorial
def test_finufft_is_timed_with_threads_that_do_not_spin():
    """If they spin, one device can seem slower than the sharded call, which turns the lesson round."""
    cells = [cell.source for cell in nbformat.read(TUTORIALS["nufft"], 4).cells if cell.cell_type == "code"]
    loading = next(index for index, source in enumerate(cells) if "jax_finufft" in source)
    env = {"JAXHPC_SIMULATE_GPUS": "1", "OMP_DISPLAY_ENV": "verbose", "PYTHONPATH": str(ROOT / "tutorials")}
    settings = python("\n".join(cells[: loading + 1]), env={**env, "OMP_WAIT_POLICY": None}).stderr
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", settings)) == {"0"}


@pytest.mark.parametrize("name", TUTORIALS)
def test_has_the_common_shape(name):
    notebook = nbformat.read(TUTORIALS[name], 4)
    cells = notebook.cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert re.search(rf"jaxhpc.initialize\(gpus={notebook.metadata.jaxhpc.gpus}[,)]", code[0].source)
    if notebook.metadata.jaxhpc.gpus > 1:
        assert notebook.metadata.jaxhpc.runs_on_one_gpu and "**With one GPU" in prose
    assert sum("parameters" in tags_of(cell) for cell in code) == 1
    assert all(f"**{words}" in cells[0].source for words in ["You will learn", "You need", "Time"])
    assert re.findall(r"(?m)^## (.*)", prose)[-3:] == ["Run it on a cluster", "Key points", "Further reading"]
    assert len(exercises_of(cells)) >= 3
    assert all("Not answered yet" in printed_by(starter) for _, starter in exercises_of(cells))
    assert all(mistakes_of(exercise) for exercise, _ in exercises_of(cells))
    assert f"from exercises import {name} as check" in "\n".join(cell.source for cell in code)
    for cell in code:  # it must be safe to run twice
        if re.search(r"(?m)(^|\$\(|\")(sbatch|condor_submit|jaxhpc (submit|rerun)) ", cell.source):
            assert re.search("--once|once=True", cell.source) and "--wait" not in cell.source, cell.source
    following = dict(pairwise(TUTORIALS.values())).get(TUTORIALS[name])
    assert following is None or f"]({following.name})" in cells[-1].source.splitlines()[-1]
    for path in re.findall(r"jobs/[\w/]+\.\w+", prose):
        assert (ROOT / path).is_file()
    for link in re.findall(r"\]\(([\w./-]+)[#)]", prose):
        assert (ROOT / "tutorials" / link).is_file()
    assert "](glossary.md#" in prose and re.search(r"!\[[^\]]{30,}\]\(diagrams/[\w-]+\.svg\)", prose)
    for cell in code:
        if any("image/png" in output.get("data", ()) for output in cell.outputs):
            assert cell.metadata.mystnb.image.alt


@pytest.mark.parametrize("name", TUTORIALS)
def test_its_stored_outputs_were_made_by_this_code(name):
    script = runpy.run_path(str(ROOT / "scripts/store_outputs.py"))
    notebook = nbformat.read(TUTORIALS[name], 4)
    record, again = notebook.metadata[script["RECORD"]], f"run: python scripts/store_outputs.py {name}"
    assert record.code == script["code_digest"](notebook), again
    assert record.helpers == script["helpers_digest"](notebook), again
    assert record.hardware in notebook.cells[1].source
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1)), again
    outputs = [output for cell in code for output in cell.outputs]
    text = "\n".join(
        output.get("text")
        or output.get("data", {}).get("text/plain")
        or "\n".join(output.get("traceback", ()))
        for output in outputs
    )
    assert "is skipped" not in text
    assert not re.findall(r"(?<![\w.])/(?:home/(?!you/)|root/|opt/|work/|tmp/|Users/)\S*", text)


@pytest.mark.parametrize("path", sorted((ROOT / "tutorials/diagrams").iterdir()), ids=lambda path: path.name)
def test_a_diagram_is_small_used_and_has_its_own_background(path):
    picture, text = ElementTree.parse(path).getroot(), path.read_text()
    background = picture.find("{*}rect")
    assert (
        float(background.get("width")) >= float(picture.get("width")) - 2 and background.get("fill") != "none"
    )
    assert picture.find("{*}title").text and len(text) < 20_000 and not re.search('href="[^#]|<script', text)
    assert any(f"](diagrams/{path.name})" in lesson.read_text() for lesson in TUTORIALS.values())


@pytest.mark.parametrize("site", JOB_FILES)
def test_job_files_are_what_jobfile_prints(site):
    committed = {
        path.name: re.sub("# This file follows.*\n", "", path.read_text())
        for path in (ROOT / "jobs" / site).iterdir()
    }
    names = CORE if site == "chtc" else TUTORIALS
    printed = {name + JOB_FILES[site]: in_this_process("jobfile", name, "--site", site) for name in names}
    assert committed == printed, "run scripts/write_job_files.sh"
    for text in committed.values():
        assert not re.search(r"""[\s='"]/(?!usr/bin/env)\w""", text), "an absolute path"


def test_a_job_file_accepts_older_gpus_where_cuda_12_is_installed(monkeypatch):
    monkeypatch.setattr(wheels, "installed_wheel", lambda: wheels.CUDA12)
    assert ">= 5.2" in in_this_process("jobfile", "install", "--site", "htcondor")
