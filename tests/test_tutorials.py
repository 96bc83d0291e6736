import json
import re
import sys

import pytest
from support import CORE, ROOT, TUTORIALS, jaxhpc, run

JOB_FILES = {"htcondor": ".sub", "orangegrid": ".sub", "slurm": ".sbatch"}


@pytest.mark.tutorial
@pytest.mark.alone
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.oldest_too] * (name in CORE)) for name in TUTORIALS]
)
def test_passes_plain_nbconvert(name, tmp_path):
    jaxhpc("init", ".")
    notebook = f"tutorials/{TUTORIALS[name].name}"
    run(sys.executable, "-m", "jupyter", "nbconvert", "--execute", "--to", "notebook", "--inplace", notebook,
        env={"JAXHPC_SIMULATE_GPUS": "1"})  # fmt: skip
    outputs = [
        out
        for cell in json.loads((tmp_path / notebook).read_text())["cells"]
        for out in cell.get("outputs", ())
    ]
    assert any("image/png" in out.get("data", ()) for out in outputs)
    assert not [
        out["text"] for out in outputs if out.get("name") == "stderr" and "Warning" in str(out["text"])
    ]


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
    for path in re.findall(r"jobs/[\w/]+\.\w+", prose):
        assert (ROOT / path).is_file()
    for link in re.findall(r"\]\(([\w.]+)\)", prose):
        assert (ROOT / "tutorials" / link).is_file()


@pytest.mark.parametrize("site", JOB_FILES)
def test_job_files_are_what_jobfile_prints(site):
    committed = {path.name: path.read_text() for path in (ROOT / "jobs" / site).iterdir()}
    printed = {
        name + JOB_FILES[site]: jaxhpc("jobfile", name, "--site", site, cwd=ROOT).stdout for name in TUTORIALS
    }
    assert committed == printed, "run scripts/write_job_files.sh"
    for text in committed.values():
        assert not re.search(r"""[\s='"]/\w""", text), "an absolute path"
