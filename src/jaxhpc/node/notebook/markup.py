"""A notebook as HTML that needs no network: formulas become MathML, and pictures are embedded."""

import copy
import html
import logging
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jinja2
from latex2mathml.converter import convert_to_element
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode

_WRAPPERS = re.compile(r"\\(begin|end)\{(equation|displaymath)\*?\}|\\label\{[^}]*\}|\\nonumber")


def to_html(notebook: NotebookNode, folder: Path) -> str:
    """`folder` is where the pictures that its text names are looked for."""
    shown = copy.deepcopy(notebook)
    shown.cells = [cell for cell in shown.cells if cell.source.strip()]
    for data in (output.get("data", {}) for cell in shown.cells for output in cell.get("outputs", ())):
        if "text/latex" in data:  # as from SymPy, which nbconvert would leave to MathJax
            data.setdefault("text/markdown", data["text/latex"])

    @jinja2.pass_context
    def markdown(context: Any, source: str) -> str:
        attachments = context.get("cell", {}).get("attachments")
        renderer = _Renderer(escape=False, embed_images=True, path=str(folder), attachments=attachments)
        return MarkdownWithMath(renderer=renderer).render(source)

    quiet = logging.getLogger(__name__)
    quiet.setLevel(logging.ERROR)  # nbconvert warns of every plot that has no alternative text
    exporter = HTMLExporter(template_name="basic", log=quiet, filters={"markdown2html": markdown})
    return exporter.from_notebook_node(shown)[0]


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        # Spaces just inside the signs mark prices or shell variables, as in "$5 and $10".
        is_prose = body[-1:].isspace() and not body[:1].isspace()
        return super().inline_math(body) if is_prose else _mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return _mathml(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        return _mathml(f"\\begin{{{name}}}{body}\\end{{{name}}}", "block")

    def image(self, text: str, url: str, title: str | None = None) -> str:
        try:
            return super().image(text, url, title)
        except (InvalidNotebook, OSError):  # a lost picture must not cost the report
            return html.escape(f"[{url} is missing]")

    # To embed pictures nbconvert reparses each piece of HTML, which would close a <details> too soon.
    def block_html(self, html: str) -> str:
        return super().block_html(html) if "<img" in html else html + "\n"

    def inline_html(self, html: str) -> str:
        return super().inline_html(html) if "<img" in html else html


def _mathml(latex: str, display: str) -> str:
    plain = re.sub(r"\{(aligned|align|eqnarray\*?)\}", "{align*}", _WRAPPERS.sub("", latex))
    try:
        formula = convert_to_element(plain, display=display)
    except Exception:  # its errors share no base class
        return f"<code>{html.escape(latex)}</code>"
    for element in formula.iter():
        element.text = element.text and html.unescape(element.text)  # it writes symbols as entities
    return ElementTree.tostring(formula, encoding="unicode", short_empty_elements=False)
