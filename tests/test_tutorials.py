import json
import re
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from support import CORE, ROOT, TUTORIALS, in_this_process, jaxhpc, python, run

JOB_FILES = {"htcondor": ".sub", "orangegrid": ".sub", "slurm": ".sbatch"}


def answer_of(exercise):
    (code,) = re.findall(r"(?s)<details>.*?```python\n(.*?)```.*?</details>", exercise.source)
    return code


@pytest.mark.tutorial
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.oldest_too] * (name in CORE)) for name in TUTORIALS]
)
def test_passes_plain_nbconvert_with_the_answers_filled_in(name, home):
    in_this_process("init", ".")
    notebook = Path("tutorials", TUTORIALS[name].name)
    content = nbformat.read(notebook, 4)
    for exercise, attempt in pairwise(content.cells):
        if "exercise" in exercise.metadata.get("tags", ()):
            attempt.source = answer_of(exercise)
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
    )
    outputs = [out for cell in json.loads(notebook.read_text())["cells"] for out in cell.get("outputs", ())]
    assert any("image/png" in out.get("data", ()) for out in outputs)
    assert not [
        out["text"] for out in outputs if out.get("name") == "stderr" and "Warning" in str(out["text"])
    ]


@pytest.mark.tutorial
def test_finufft_is_timed_with_threads_that_do_not_spin():
    """If they spin, one device can seem slower than the sharded call, which turns the lesson round."""
    cells = [cell.source for cell in nbformat.read(TUTORIALS["nufft"], 4).cells if cell.cell_type == "code"]
    loading = next(index for index, source in enumerate(cells) if "jax_finufft" in source)
    env = {"JAXHPC_SIMULATE_GPUS": "1", "OMP_DISPLAY_ENV": "verbose", "PYTHONPATH": str(ROOT / "tutorials")}
    settings = python("\n".join(cells[: loading + 1]), env={**env, "OMP_WAIT_POLICY": None}).stderr
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", settings)) == {"0"}


@pytest.mark.compiler
@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize("name", ["offloading", "meshes"])
def test_the_preflight_sections_run_with_the_gpu_compiler(name):
    printed = jaxhpc("run", name, env={"JAXHPC_SIMULATE_GPUS": "1"}).stdout
    assert "is skipped" not in printed and "Traceback" not in printed


@pytest.mark.parametrize("name", TUTORIALS)
def test_has_the_common_shape(name):
    notebook = json.loads(TUTORIALS[name].read_text())
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert f"jaxhpc.initialize(gpus={notebook['metadata']['jaxhpc']['gpus']})" in "".join(code[0]["source"])
    assert sum("parameters" in cell["metadata"].get("tags", ()) for cell in code) == 1
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code)
    prose = "".join(line for cell in notebook["cells"] if cell not in code for line in cell["source"])
    exercises = [
        i for i, cell in enumerate(notebook["cells"]) if "exercise" in cell["metadata"].get("tags", ())
    ]
    assert len(exercises) >= 3 and all(notebook["cells"][i + 1] in code for i in exercises)
    assert not any(notebook["cells"][i + 1]["source"] for i in exercises)
    following = dict(pairwise(TUTORIALS.values())).get(TUTORIALS[name])
    assert following is None or f"]({following.name})" in notebook["cells"][-1]["source"][-1]
    for path in re.findall(r"jobs/[\w/]+\.\w+", prose):
        assert (ROOT / path).is_file()
    for link in re.findall(r"\]\(([\w.]+)\)", prose):
        assert (ROOT / "tutorials" / link).is_file()


@pytest.mark.parametrize("site", JOB_FILES)
def test_job_files_are_what_jobfile_prints(site):
    committed = {path.name: path.read_text() for path in (ROOT / "jobs" / site).iterdir()}
    printed = {name + JOB_FILES[site]: in_this_process("jobfile", name, "--site", site) for name in TUTORIALS}
    assert committed == printed, "run scripts/write_job_files.sh"
    for text in committed.values():
        assert not re.search(r"""[\s='"]/\w""", text), "an absolute path"
