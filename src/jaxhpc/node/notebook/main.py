"""The process that executes one notebook and writes its report."""

import json
import os
import sys
import time
from pathlib import Path

from jaxhpc.errors import JaxhpcError, explained
from jaxhpc.messages import say
from jaxhpc.node.notebook import report
from jaxhpc.node.notebook.execution import execute, load_notebook
from jaxhpc.node.notebook.progress import cell_progress
from jaxhpc.node.startup import Node
from jaxhpc.targets import Target
from jaxhpc.versions import installed_versions


def run_notebook(source: Path, copy: Path, parameters: dict[str, str], series: list[str], node: Node) -> bool:
    notebook = load_notebook(Target(source.stem, source), parameters)
    notebook.metadata[report.RECORD] = {
        "title": report.title_of(notebook, source.stem),
        "host": node.host,
        "devices": str(node),
        "simulated": node.simulated,
        "assigned": list(node.assigned),
        "versions": installed_versions(),
        "started": time.strftime("%Y-%m-%d %H:%M %Z"),
        "seconds": 0,
        "error": "It was interrupted.",
    }
    record = notebook.metadata[report.RECORD]
    # As in Jupyter, modules beside the notebook can be imported.
    paths = [str(source.parent.absolute()), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    copy.parent.mkdir(exist_ok=True)
    report.save_notebook(notebook, copy)  # a folder that cannot be written fails now, not after the work
    start = time.monotonic()
    try:
        with cell_progress() as progress:
            record["error"] = execute(
                notebook, environment, progress, lambda: report.save_notebook(notebook, copy)
            )
    finally:
        record["seconds"] = time.monotonic() - start
        report.save_notebook(notebook, copy)
        report.write_pages(notebook, source, copy, series)
    return record["error"] is None


def main() -> int:
    order = json.loads(sys.argv[1])
    try:
        paths = Path(order["source"]), Path(order["copy"])
        return (
            0
            if run_notebook(*paths, order["parameters"], order["series"], Node.from_json(order["node"]))
            else 1
        )
    except KeyboardInterrupt:
        return 130
    except (JaxhpcError, OSError) as error:
        say(explained(error))
        return 2


if __name__ == "__main__":
    sys.exit(main())
