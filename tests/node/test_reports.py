"""A notebook's report, whatever the notebook does."""

import json
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat import v4
from support import ROOT, eventually, finished, jaxhpc, submit, wait_for, write, write_notebook

from jaxhpc.node.notebook.execution import OutputLimit

pytestmark = pytest.mark.lengthy

ENDLESS = "import itertools, pathlib, time\nfor n in itertools.count():\n    print(n, 'x' * 1000)\n"
ENDLESS += "    if n == 30_000:\n        pathlib.Path('printing').touch()\n"
ENDLESS += "    if n > 60_000:\n        time.sleep(0.01)  # to leave the cores to other tests"


def report_of(*cells):
    nbformat.write(v4.new_notebook(cells=list(cells)), "a.ipynb")
    jaxhpc("run", "a.ipynb", "--out", "out")
    return Path("out/a.html").absolute()


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("ending", ["time", "cancel"])
def test_endless_output_is_bounded_and_leaves_a_report(ending):
    name = submit(write_notebook("a.ipynb", ENDLESS), *(["--time", "30s"] if ending == "time" else []))
    if ending == "cancel":
        wait_for("printing")
        jaxhpc("cancel", name)
    finished(name, 1)
    page = Path("runs", name, "tasks/0/a.html").read_text()
    assert "did not finish" in page and "\n1 xxx" in page
    assert sum(path.stat().st_size for path in Path("runs", name).rglob("*") if path.is_file()) < 15e6


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize("site", ["htcondor"], indirect=True)
def test_a_notebook_that_is_killed_with_no_warning_leaves_its_page_so_far(site):
    name = submit(write_notebook("a.ipynb", "import time; print('so', 'far'); time.sleep(999)"))
    page = Path("runs", name, "tasks/0/a.html")
    eventually(lambda: page.exists() and "so far" in page.read_text(), 240)
    jaxhpc("cancel", name)
    assert finished(name, 1)[0]["state"] == "cancelled" and "did not finish" in page.read_text()


def limited(*outputs):
    kept, limit = [], OutputLimit()
    for output in outputs:
        kept.append(output)
        limit.apply(kept, can_be_updated=False)
    return kept


def test_the_start_the_latest_text_and_the_error_are_kept():
    stream = v4.new_output("stream")  # once, since it checks each output against the schema
    lines = [nbformat.NotebookNode(stream, text=f"line {n}\n") for n in range(200_000, 300_000)]
    start, latest, error = limited(*lines, v4.new_output("error", ename="E", evalue="", traceback=[]))
    assert start.text.startswith("line 200000\n") and len(start.text) + len(latest.text) < 1e6
    assert (
        "left out" in latest.text
        and latest.text.endswith("line 299998\nline 299999\n")
        and error.ename == "E"
    )
    (whole,) = limited(*(v4.new_output("stream", text="a\n") for _ in range(5000)))
    assert whole.text == "a\n" * 5000
    pictures = limited(*(v4.new_output("display_data", {"text/plain": "x"}) for _ in range(3000)))
    assert len(pictures) == 2001 and "left out" in pictures[-1].text


def test_a_stored_output_is_never_shown_as_new():
    stored = v4.new_code_cell("1", outputs=[v4.new_output("stream", text="from long ago")])
    label = v4.new_markdown_cell("from long ago", metadata={"tags": ["stored-outputs"]})
    nbformat.write(v4.new_notebook(cells=[label, v4.new_code_cell("1 / 0"), stored]), "a.ipynb")
    jaxhpc("run", "a.ipynb", "--out", "out", status=1)
    assert not any("long ago" in path.read_text() for path in Path("out").iterdir())


def test_it_has_contents_alt_text_folded_code_and_says_when_its_jobs_were_simulated():
    draw = f"from IPython.display import Image; Image({str(ROOT / 'docs/images/report.png')!r})"
    described = {"mystnb": {"image": {"alt": "A <wave>"}}, "tags": ["hide-input"]}
    path = report_of(
        v4.new_markdown_cell("## One\n[a term](glossary.md#term)\n## Two & `three`"),
        v4.new_code_cell(draw, metadata=described),
        v4.new_code_cell(draw),
        v4.new_code_cell("print('running s with 2 simulated', 'GPUs on the CPU of node')"),
    )
    page = BeautifulSoup(path.read_text(), "html.parser")
    links = page.select("nav.contents a")
    assert [page.find(id=link["href"][1:]).name for link in links] == ["h2", "h2"] and links[
        1
    ].text == "Two & three"
    first, second = (image["alt"] for image in page("img"))
    assert first == "A <wave>" and "from IPython.display" in second
    assert len(page("details")) == 1 and not page.details.img and not page.find(href="glossary.md#term")
    assert "The jobs below used no GPU" in page.text


def test_a_diagram_travels_with_a_submitted_notebook():
    write("diagrams/a.svg", (ROOT / "tutorials/diagrams/cluster.svg").read_text())
    nbformat.write(v4.new_notebook(cells=[v4.new_markdown_cell("![A cluster](diagrams/a.svg)")]), "a.ipynb")
    finished(name := submit("a.ipynb"))
    assert 'src="data:image/svg+xml;base64,' in Path("runs", name, "tasks/0/a.html").read_text()


@pytest.mark.browser
def test_markup_in_text_is_inert_and_the_page_fits_a_phone(page):
    scripts = [
        "<script>window.ran = 1</script>",
        '<img src="x" onerror="window.ran = 1"> <svg onload="window.ran = 1"></svg>',
        '<iframe srcdoc="<script>parent.ran = 1</script>"></iframe> <a href="javascript:window.ran = 1">click</a>',
    ]
    wide = [
        "| a | b |\n|---|---|\n| `" + "x" * 90 + "` | some words |",
        "$$" + " + ".join(f"a_{n}" for n in range(30)) + "$$",
        "https://example.org/" + "y" * 90,
    ]
    path = report_of(*map(v4.new_markdown_cell, scripts + wide), v4.new_raw_cell(scripts[0]))
    page.set_viewport_size({"width": 360, "height": 700})
    for address in (path.with_name("index.html"), path):
        page.goto(address.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_text("click").click()
    assert page.evaluate("window.ran") is None
    cut = "elements => elements.filter(e => e.scrollWidth > e.clientWidth + 1).length"
    assert page.eval_on_selector_all("div.table, math", cut) == 0
    assert json.loads(Path("out/a.ipynb").read_text())["cells"][0]["source"] == [scripts[0]]
