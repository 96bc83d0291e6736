"""Each way of installing that the docs show, in an empty home folder with a space in its name."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import (
    CORE,
    ROOT,
    TUTORIALS,
    examples,
    record_of,
    run,
    shorten,
    shown,
    unavailable,
    write,
    write_notebook,
)

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
NEED_AN_EXTRA = {"top_k", "nufft"}  # for a section, and must go on without it
NEED_THE_COURSE_EXTRA = {"data", "language_model"}
PLAIN = {
    name: path
    for name, path in TUTORIALS.items()
    if not json.loads(path.read_text())["metadata"]["jaxhpc"].get("needs")
}


@pytest.fixture
def clone(uv_cache, home):
    copy = home / "a clone"
    unwanted = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__")
    shutil.copytree(
        ROOT, copy, ignore=lambda at, names: unwanted(at, names) | ({"runs"} if at == str(ROOT) else set())
    )
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "test", cwd=copy)
    del os.environ["VIRTUAL_ENV"]
    os.environ["PATH"] = os.environ["PATH"].replace(f"{sys.prefix}/bin", f"{sys.base_prefix}/bin")
    os.environ["PIP_COMPILE"] = "false"  # most of pip's time, for modules that are never imported
    yield copy
    shutil.rmtree(home)  # an environment is a gigabyte or more


@pytest.fixture
def uv_cache(clean_start):
    os.environ["UV_CACHE_DIR"] = run("uv", "cache", "dir").stdout.strip()


def in_a_new_environment(*lines, **variables):
    """Runs the lines without their CUDA extra, and with uv as a quicker pip."""
    uv = f"{sys.prefix}/bin/uv"
    start = f"{uv} venv -q --allow-existing --python {sys.executable} ~/env; . ~/env/bin/activate\n"
    start += f'pip() {{ {uv} pip "$@"; }}'
    return run(
        "bash", "-ec", "\n".join([start, *lines]).replace("[cuda13]", ""), env=variables, timeout=1500
    ).stdout


@contextmanager
def jupyter_lab(folder):
    """Started by the README's lines. Yields its address."""
    lines = [
        shown("README.md", "source"),
        "exec " + shown("README.md", "jupyter lab") + " --no-browser --ip 127.0.0.1",
    ]
    with subprocess.Popen(
        ["bash", "-ec", "\n".join(lines)], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(
                found[0] for line in server.stderr if (found := re.search(r"http://\S+/lab\?token=\w+", line))
            )
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate()


def follow_the_links(page):
    """Clicks a link of each kind. test_references.py checks that all the others are written in the same way."""
    lesson = page.locator("#jp-main-dock-panel .lm-TabBar-tab", has_text="01_install")
    headings = page.locator(".jp-MarkdownViewer:visible").locator("h1, h2")
    page.locator(".jp-MarkdownCell a[href*='docs/install.md']").first.dispatch_event("click")
    headings.filter(has_text="Installing on a cluster").wait_for()
    page.set_viewport_size({"width": 1200, "height": 700})  # in a window of the usual size, it must scroll
    for term in ["driver", "CUDA"]:
        lesson.click()
        page.locator(f".jp-MarkdownCell a[href*='#{term.lower()}']").first.dispatch_event("click")
        expect(headings.filter(has_text=re.compile(f"^{term}")).first).to_be_in_viewport(timeout=60_000)


@pytest.mark.browser
def test_the_readme_leads_from_a_bare_clone_to_a_tutorial_in_jupyterlab(page, clone):
    with chdir(clone):
        for name in ["basics", *CORE[1:]]:  # test_tutorials.py runs them whole
            shorten(name)
        run("git", "update-index", "--assume-unchanged", *Path("tutorials").glob("*.ipynb"))
    done = run(shown("README.md", "scripts/quickstart"), cwd=clone, timeout=1500)
    folder = Path(re.search("Report: (.*)", done.stdout)[1]).parent
    assert [record_of(folder / TUTORIALS[name].name)["error"] for name in CORE] == [None] * 4
    run(clone / ".venv/bin/python", "-c", "import grain, huggingface_hub, jax_plugins.xla_cuda13")
    lines = re.findall(r"(?m)^\[\d/5] \w+.ipynb +\.{20} \d+ s$", done.stdout)
    assert len(lines) == 5 and len(done.stdout.splitlines()) < 16 and "jupyter lab" in done.stdout
    assert (clone / "logs").is_dir() and run("git", "status", "--short", cwd=clone).stdout == ""
    with jupyter_lab(clone) as address:
        page.set_default_timeout(180_000)
        page.set_viewport_size({"width": 1200, "height": 16000})  # JupyterLab draws only the cells in view
        page.goto(address.replace("/lab?", "/lab/tree/tutorials/01_install.ipynb?"))
        page.get_by_text("| Idle").wait_for()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_text("Run All Cells", exact=True).click()
        page.locator(
            ".jp-OutputArea", has_text=f" of {socket.gethostname()} ("
        ).first.wait_for()  # not a stored one
        page.locator(".jp-OutputArea", has_text="assigned by the scheduler: none").first.wait_for()
        page.wait_for_function(
            "![...document.querySelectorAll('.jp-InputPrompt')].some(p => p.innerText.includes('*'))"
        )
        assert not page.locator("[data-mime-type='application/vnd.jupyter.error']").count()
        assert (
            page.locator(".jp-OutputArea img").count() >= 1
            and page.locator("details:not([open])").count() >= 3
        )
        diagrams = page.eval_on_selector_all(
            ".jp-MarkdownCell img", "all => all.map(image => image.naturalWidth)"
        )
        assert diagrams and min(diagrams) > 400
        follow_the_links(page)
    install_again(clone, "venv", clone / ".venv")


@pytest.mark.slow
@pytest.mark.browser
def test_from_a_wheel_the_whole_course_is_one_report_that_needs_no_network(page, clone):
    run(
        f"{sys.prefix}/bin/uv", "build", "--python", sys.executable, "--out-dir", "dist", clone
    )  # through the sdist
    shutil.rmtree(clone)
    (wheel,) = Path("dist").glob("*.whl")
    install = [shown("docs/install.md", start) for start in ['pip install "${WHEEL}', "jaxhpc init"]]
    in_a_new_environment(*install, WHEEL=str(wheel))
    os.chdir("jax-course")
    Path("tutorials", TUTORIALS["nufft"].name).unlink()  # so that the installed copy is taken
    for name in TUTORIALS.keys() - NEED_AN_EXTRA:
        shorten(name)
    printed = in_a_new_environment(shown("README.md", "jaxhpc run --all") + " 2>&1", JAXHPC_SIMULATE_GPUS="1")
    assert "pip install 'jax[cuda13-local]'" in printed and "pip install jax-finufft" in printed
    assert "a lesson is left out: language_model needs huggingface_hub" in printed
    assert "replicated-work" in printed, "the stand-in for jax-finufft does not show the trap"
    assert "usage" in run("scripts/practice_cluster.sh", status=2).stderr
    assert Path("scripts/practice/condor_config").is_file()
    read_the_report(page, Path(re.search("Report: (.*)", printed)[1]))


def read_the_report(page, index):
    requested, heights = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(index.as_uri())
    assert page.locator("td", has_text="completed").count() == len(PLAIN)
    page.locator("td a").first.click()
    for number, source in enumerate(PLAIN.values(), 1):
        page.wait_for_url(f"**/{source.stem}.html")
        assert page.locator("[rel=prev]").count() == 2 * (number > 1)
        widths = page.eval_on_selector_all("main img", "images => images.map(image => image.naturalWidth)")
        assert source.stem[3:] not in NEED_AN_EXTRA or min(widths) > 400
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert (
            page.locator("nav.contents a").count() > 3 and page.locator("img[src^='data:image/svg']").count()
        )
        answers = page.locator("details pre").all()
        assert answers and not any(answer.is_visible() for answer in answers)
        for fold in page.locator("summary").all():
            fold.click()
        assert all(answer.is_visible() for answer in answers)
        page.eval_on_selector_all("p code", "all => all.forEach(code => code.remove())")
        prose = "".join(page.locator(".text_cell p").all_inner_texts())
        assert "\\" not in prose and not re.search(r"\$[^(A-Z]", prose), "a formula was left as LaTeX"
        heights += page.eval_on_selector_all("math", "all => all.map(formula => formula.clientHeight)")
        if number < len(PLAIN):
            page.locator("[rel=next]").first.click()
    assert max(heights) > 30
    assert all(url.startswith(("file:", "data:")) for url in requested)


@pytest.mark.slow
def test_from_a_git_url_the_ci_recipe_runs_a_users_notebooks(clone):
    ((_, workflow),) = [block for block in examples("docs/notebooks.md") if block[0] == "yaml"]
    write_notebook("notebooks/a.ipynb", "import jax; assert jax.device_count() == 2")
    settings = dict(re.findall(r'(JAXHPC_\w+): "(.*)"', workflow)) | dict.fromkeys(
        ["URL", "JAXHPC_URL"], clone.as_uri()
    )
    in_a_new_environment(*re.findall("- run: (.*)", workflow), **settings)
    assert record_of("report/a.ipynb")["error"] is None
    for line in ['pip install "jaxhpc[', 'pip install ".[']:
        lines = ["pip uninstall jaxhpc", "cd 'a clone'", shown("docs/install.md", line), "jaxhpc --version"]
        assert in_a_new_environment(*lines, **settings).startswith("jaxhpc 0.")


def install(clone, *options, status=0):
    return run(
        clone / "scripts/install.sh",
        *options,
        status=status,
        timeout=1700,
    )


def install_again(clone, tool, prefix):
    assert (
        "JAX ran a kernel on the CPU"
        in install(clone, "--cuda=cpu", "--with", tool, "--prefix", prefix).stdout
    )
    kernel = json.loads(Path(".local/share/jupyter/kernels/jaxhpc/kernel.json").read_text())
    assert str(Path(prefix, "bin/python").absolute()) in kernel["argv"]
    assert "holds other files" in install(clone, "--prefix", clone, status=2).stderr
    assert "Choose 13, 12 or cpu" in install(clone, "--cuda", "11", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["venv", "micromamba"])
def test_the_installer_can_be_run_twice_with_a_prefix(clone, tool):
    if tool != "venv" and not shutil.which(tool):
        unavailable(f"{tool} is not on PATH")
    for _ in range(2):
        install_again(clone, tool, "my env")


@pytest.mark.slow
def test_the_cluster_environment_can_be_created(clone):
    tool = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None) or unavailable("no conda")
    prefix = Path("env").absolute()
    run(
        tool,
        "env",
        "create",
        "--yes",
        "--file",
        "environment.yml",
        "--prefix",
        prefix,
        cwd=clone,
        timeout=1700,
    )
    report = install(clone, "--with", tool, "--prefix", prefix).stdout
    assert (
        "jax-cuda13-plugin" in report and f"in {prefix}/cuda-compat" in report and "\nwarning" not in report
    )
    assert (
        "already has CUDA 13"
        in install(clone, "--with", tool, "--prefix", prefix, "--cuda", "12", status=2).stderr
    )
    run(prefix / "bin/jaxhpc", "run", "install", "--out", "out", env={"JAXHPC_SIMULATE_GPUS": "1"})
    assert record_of("out/01_install.ipynb")["versions"]["python"].startswith("3.12.")
    # The real plugin, in a job with no GPU.
    script = write("s.py", "import jax; jax.numpy.ones(1)")
    assert run(prefix / "bin/jaxhpc", "run", script, env={"SLURM_JOB_ID": "1"}).stderr == ""
