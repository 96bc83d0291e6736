"""Sends a job's files with it, where the nodes cannot see ours. node/sandbox.py receives them.

What it sends is a tree of links, laid out as the job's own folder on the node will be. The scheduler follows the links,
so nothing is copied here. `all/` goes to every job, and a folder that is named after an index goes to that job alone.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from jaxhpc._util.files import regular_files
from jaxhpc.errors import BadInput
from jaxhpc.model.job import Transfer
from jaxhpc.model.project import OUTPUT_FOLDER
from jaxhpc.model.queue import Pattern, Slot
from jaxhpc.model.site import Site
from jaxhpc.model.work import Function, Program, Work
from jaxhpc.node import transferred
from jaxhpc.runs.folder import RETURNED, Run, runs_before
from jaxhpc.runs.records import Description, Submission, SubmitOptions
from jaxhpc.runs.tracker import Tracker
from jaxhpc.schedulers.limits import NeedsSharedDisk
from jaxhpc.submission.inputs import files_of, is_url
from jaxhpc.targets.notebooks import read_notebook
from jaxhpc.workdir.folders import Written
from jaxhpc.workdir.links import is_environment
from jaxhpc.workdir.mirror import was_rewritten

MOST_BYTES, MOST_FILES = 2**30, 10_000
_MOST_EMPTY_FOLDERS = 200
_PICTURE = re.compile(r"""(?:\]\(|src=["'])([^\s"')]+\.(?:svg|png|jpe?g|gif))""")


def check_inputs(options: SubmitOptions, site: Site, folder: Path, warn: Callable[[str], None]) -> None:
    paths = [Path(one) for one in options.inputs if not is_url(one)]
    urls = list(filter(is_url, options.inputs))
    if site.shared_disk:
        for url in urls:
            raise BadInput(
                f"Nothing would fetch the input {url}: that takes an HTCondor site with shared_disk = false. "
                "Download it, and give its path."
            )
        for missing in (path for path in paths if not os.path.exists(path)):  # noqa: PTH110
            raise BadInput(f"The input {missing} is missing. Check its path.")
        return
    files = list(islice(chain.from_iterable(map(files_of, paths)), MOST_FILES + 1))
    if len(files) > MOST_FILES or sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise BadInput(
            f"The inputs are over the limit of {MOST_BYTES // 2**30} GB in {MOST_FILES:,} files, and each job would "
            "take them from this machine. Put an archive in the site's storage, and give its URL, such as "
            "--input osdf:///PATH/data.tar"
        )
    for path in paths:
        if not path.is_relative_to(folder):
            warn(f"the job will find {path} only by a relative path: {os.path.relpath(path, folder)}")
    _check_urls(urls)


def _check_urls(urls: Iterable[str]) -> None:
    """Checks the inputs that are URLs. Each lands in the job's folder under its last name."""
    taken = set(transferred.OWN_NAMES)
    for url in urls:
        if re.search(r"[,\s]", url):
            raise BadInput(
                f"The input {url!r} has a comma or a space, which would split it. Write %2C or %20."
            )
        if (name := Path(urlsplit(url).path).name) in taken:
            raise BadInput(
                f"The input {url} would land as {name!r}, and the job has that already. Rename it."
            )
        taken.add(name)


def refuse_what_needs_a_shared_disk(work: Work, options: SubmitOptions, site: Site) -> None:
    if not (site.image or site.python):
        raise BadInput(
            "The nodes of this pool cannot see your environment. Give --image FILE_OR_URL, or name an 'image', "
            "or a 'python' that the nodes have, in the site's profile."
        )
    wanted = {
        NeedsSharedDisk.SEVERAL_NODES: options.ranks > 1,
        NeedsSharedDisk.SHARE: options.shared,
        NeedsSharedDisk.CACHE: options.cache,
        NeedsSharedDisk.LAB: isinstance(work, Program) and work.name == "lab",
    }
    for need in filter(wanted.get, wanted):
        raise need.refusal()


def transfer_of(run: Run, description: Description, submission: Submission, site: Site) -> Transfer:
    """Lists what HTCondor sends with a job, and brings back.

    Its paths are relative to the run folder, whose own path may hold a comma.
    """
    links = run.transfer_folder(submission.number).relative_to(run.folder)
    inputs: list[Pattern] = [[f"{links}/all/"]]
    if _jobs_differ(description, submission):
        inputs.append([f"{links}/", Slot.INDEX, "/"])
    image = site.image if not site.image or is_url(site.image) else str(links / transferred.IMAGE)
    return Transfer([*inputs, *([url] for url in submission.options.inputs if is_url(url))], RETURNED, image)


def _jobs_differ(description: Description, submission: Submission) -> bool:
    """Says whether the jobs of an array need different files.

    Each has a call of its own, or may have an earlier attempt's checkpoints.
    """
    return isinstance(description.work, Function) or submission.number > 1 or submission.options.resume


def write_transfer_list(run: Run, description: Description, submission: Submission, site: Site) -> None:
    number, links = submission.number, run.transfer_folder(submission.number)
    shutil.rmtree(links, ignore_errors=True)
    common = links / "all"
    for name in RETURNED:  # a job that ends without them would be held
        (common / name).mkdir(parents=True)
    if site.image and not is_url(site.image):
        _link(links / transferred.IMAGE, Path(site.image))
    shared_calls = (
        file for file in regular_files(run.folder / "calls") if not re.fullmatch(r"\d+\.pkl", file.name)
    )
    records = [run.order_file(number), run.setup_file(number), run.variables_file(number)]
    for file in filter(Path.exists, [*records, *shared_calls]):
        _link(common / file.relative_to(run.folder), file)
    for place, file in _project_files(run, description, submission.options).items():
        _link(transferred.mirrored(common, place), file)
    if submission.options.code:
        for folder in _project_folders(Path(description.folder), run.folder.parent):
            transferred.mirrored(common, folder).mkdir(parents=True, exist_ok=True)
    for position, task in enumerate(submission.tasks if _jobs_differ(description, submission) else ()):
        own = links / str(position // submission.pack)
        own.mkdir(exist_ok=True)
        if isinstance(description.work, Function):
            _link(own / run.call_file(task).relative_to(run.folder), run.call_file(task))
        earlier = transferred.earlier_attempts(own, task)
        for file in regular_files(run.output(task)):
            _link(earlier.output / file.relative_to(run.output(task)), file)
        record = _record_of_files(run, task, description, submission)
        if record.exists():
            _link(earlier.written_file, record)


def _record_of_files(run: Run, task: int, description: Description, submission: Submission) -> Path:
    """Returns the record of what a task wrote by relative paths. A run that has none kept those in two folders."""
    folders = run.task_folders(task)
    first_code = run.submission(1).options.code if submission.number > 1 else None
    if first_code and not first_code.digest and not folders.written_file.exists():
        tops = {"files": Path(first_code.project or description.folder), "other-files": Path("/")}
        kept_at = {
            str(top / file.relative_to(folders.output / name)): str(file.relative_to(folders.output))
            for name, top in tops.items()
            for file in regular_files(folders.output / name)
        }
        folders.save_written(Written(kept_at))
    return folders.written_file


def _project_folders(start: Path, runs: Path) -> list[Path]:
    """Lists the folders that a script may expect to write into, such as outputs/. They are sent empty.

    One that holds data is left out, so that a missing --input is an error and not an empty data set.
    """
    folders, wanted = [start], []
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as listing:
            entries = [entry for entry in islice(listing, MOST_FILES) if entry.name[0] not in "._"]
            is_empty = all(entry.name.endswith(".md") for entry in entries)
            if is_empty or any(map(OUTPUT_FOLDER.fullmatch, folder.relative_to(start).parts)):
                wanted.append(folder)
            inner = (Path(entry) for entry in entries if entry.is_dir() and not is_environment(entry.path))
            folders += islice((path for path in inner if path != runs), _MOST_EMPTY_FOLDERS - len(folders))
    return wanted


def _project_files(run: Run, description: Description, options: SubmitOptions) -> dict[Path, Path]:
    """Lists the files to send, by their paths at home.

    Where the frozen code and an input both have one, the frozen wins.
    """
    files = {file: file for one in options.inputs if not is_url(one) for file in files_of(Path(one))}
    if (code := options.code) and (name := code.top):
        copy, code = run.folder / name, replace(code, project=code.project or description.folder)
        if code.target:
            original = Path(code.original_of(os.path.relpath(code.target, name)))
            files |= {file: file for file in _pictures(run.folder / code.target, original.parent)}
        files |= {Path(code.original_of(str(file.relative_to(copy)))): file for file in regular_files(copy)}
    return files | _files_of_earlier_runs(description, files, options.code.frozen_at if options.code else 0)


def _files_of_earlier_runs(
    description: Description, sent: dict[Path, Path], frozen_at: float
) -> dict[Path, Path]:
    """Lists what a task finds of the runs that it follows: their folders, and their new files by relative paths."""
    files: dict[Path, Path] = {}
    for earlier in runs_before(description.after):
        if str(earlier.folder) in description.after:
            parts = (earlier.folder / name for name in ("tasks", "attempts", "submissions", "logs"))
            records = (earlier.folder / name for name in ("run.json", "parameters.json"))
            files |= {file: file for file in chain(records, *map(regular_files, parts))}
        folders = earlier.task_folders(0)
        files |= {path: path for path in sent if was_rewritten(str(path), [earlier.folder], frozen_at)}
        for text, place in folders.written().kept_at.items() if earlier.description.tasks == 1 else ():
            path, kept = Path(text), folders.output / place
            source = kept if kept.exists() else path  # it may have been moved into the project
            for file in regular_files(source) if source.is_dir() else filter(Path.is_file, [source]):
                at_home = path / file.relative_to(source)
                if not at_home.exists() or file.stat().st_mtime >= min(at_home.stat().st_mtime, frozen_at):
                    files[at_home] = file
    return files


def _pictures(target: Path, folder: Path) -> Iterator[Path]:
    """Lists those that a notebook's text shows, for its report. `folder` is where its original lies."""
    for cell in read_notebook(target)["cells"] if target.suffix == ".ipynb" else ():
        for found in _PICTURE.findall(cell["source"] if cell["cell_type"] == "markdown" else ""):
            file = Path(os.path.normpath(folder / found))
            if file.is_relative_to(folder.parent) and file.is_file():
                yield file


def _link(name: Path, file: Path) -> None:
    name.parent.mkdir(parents=True, exist_ok=True)
    name.symlink_to(file)


def main(folder: str, number: str) -> int:
    """Adds the earlier runs' files to a waiting job's links. HTCondor runs this on the login node, before the job."""
    run = Run(Path(folder))
    submission = run.submission(int(number))
    states = {task.state for earlier in submission.awaited for task in Tracker(Run(Path(earlier))).refresh()}
    if states & {"failed", "cancelled"}:
        return 1
    if states != {"completed"}:
        return os.EX_TEMPFAIL
    write_transfer_list(run, run.description, submission, run.site(submission))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
