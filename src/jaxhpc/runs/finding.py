"""Finds a run by what the user typed. A laptop keeps the address of each run on a cluster in runs/.remote/."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from jaxhpc._util.files import names_in, plain_name, runs_folder, typed_path, write_atomically
from jaxhpc._util.messages import say, warn
from jaxhpc._util.text import counted, listed
from jaxhpc.errors import BadInput, JaxhpcError, suggest
from jaxhpc.runs.folder import IF_DELETED, Run
from jaxhpc.runs.records import read_content
from jaxhpc.workdir.links import real_path

_TIME_STAMP = re.compile(r"-\d{8}-\d{6}")
# A run's folder has its name, and then the time, or the id of a job that was submitted by hand.
_STAMPED = re.compile(r"(.+)-\d{8}-\d{6}(-\d+)?")
_WITH_JOB_ID = re.compile(r"(.+)-\d+([._]\d+)?")
_MOST_FOLDERS_SEARCHED, _MOST_NAMES_SHOWN = 200, 5


@dataclass(frozen=True)
class Address:
    """How to reach a project's copy on a login node."""

    host: str
    folder: str
    python: str
    start: str
    """The folder that commands are typed in, relative to the project's own. It is the same at both ends."""
    profile: str
    """The site's profile on the laptop, relative to that folder."""


def folder() -> Path:
    return runs_folder() / ".remote"


def names() -> set[str]:
    return {name.removesuffix(".json") for name in names_in(folder()) if name.endswith(".json")}


def record_file(name: str) -> Path:
    return folder() / f"{name}.json"


def newest(among: set[str]) -> str:
    return max(among, key=lambda name: record_file(name).stat().st_mtime)


def remember(name: str, address: Address) -> None:
    if not record_file(name).exists():  # its time is that of the run
        folder().mkdir(parents=True, exist_ok=True)
        write_atomically(record_file(name), json.dumps(asdict(address)))


def address_of(name: str) -> Address:
    own, latest = _read(name), _read(newest(names()))
    return (
        replace(own, python=latest.python) if latest.host == own.host else own
    )  # the environment may have moved


def addresses_of(among: Collection[str]) -> set[Address]:
    """Returns one address for each project's copy that has some of these runs."""
    newest_last = sorted(among, key=lambda name: record_file(name).stat().st_mtime)
    places = {
        (address.host, address.folder): name
        for name, address in zip(newest_last, map(_read, newest_last), strict=True)
    }
    return set(map(address_of, places.values()))


def _read(name: str) -> Address:
    try:
        return Address(**json.loads(record_file(name).read_text()))
    except (ValueError, TypeError):
        raise JaxhpcError(
            f"{record_file(name)} is damaged. Delete it: the run is then looked for on the host in your site profile."
        ) from None


def is_run(folder: Path | str) -> bool:
    """Says whether a folder is a run, even a damaged one. Other programs, such as Sacred, write a run.json too."""
    if not os.path.isfile(f"{folder}/run.json"):
        return False
    if os.path.isdir(f"{folder}/submissions"):
        return True
    with suppress(JaxhpcError, OSError):
        return {"tasks", "created"} <= read_content(Path(folder, "run.json")).keys()
    return False


def run_names() -> set[str]:
    """Lists the runs in the folder of runs. A link to one of them, such as runs/best, is not another run."""
    top = runs_folder().resolve()
    found = {name for name in names_in(top) if is_run(f"{top}/{name}")}
    links = {name for name in found if os.path.islink(f"{top}/{name}")}
    return found - {name for name in links if (top / name).resolve().parent == top}


def names_matching(word: str) -> set[str]:
    """Lists the runs that a word may mean, here and on other machines."""
    return _matching(word, run_names() | names())


def submitted_at(run: Run) -> float:
    """Returns the time in a run's record, since a copy of the folder has new times on its files."""
    with suppress(JaxhpcError, OSError):
        return run.description.created
    with suppress(OSError):
        return (run.folder / "run.json").stat().st_mtime
    return 0


def _oldest_first(folders: Iterable[Path]) -> list[Run]:
    return sorted(map(Run, folders), key=lambda run: (submitted_at(run), run.name))


def all_runs() -> list[Run]:
    """Lists the runs, newest first."""
    top = runs_folder()
    return _oldest_first(top / name for name in run_names())[::-1]


def nearby_runs_folders() -> list[Path]:
    """Runs land under the folder that they were submitted from. For a notebook, that is the notebook's own."""
    here = Path.cwd()
    near = [*sorted(islice(here.glob("*/"), _MOST_FOLDERS_SEARCHED)), *here.parents[:3], here]
    return [
        runs for folder in near if (runs := folder / "runs") != runs_folder() and os.access(runs, os.R_OK)
    ]


def where_else(word: str = "last") -> str:
    """Returns a sentence that names a nearby folder with such a run, or ""."""
    for runs in nearby_runs_folders():
        if any(is_run(runs / name) for name in _matching(word, names_in(runs))):
            which = "runs" if word == "last" else f"a run {word!r}"
            return f"{runs} has {which}, submitted from {runs.parent}. Go to that folder, or give the run's whole name."
    return ""


def is_pattern(word: str) -> bool:
    """Says whether a word may mean many runs. A folder that has such characters in its path does not."""
    return bool(re.search(r"[*?[]", word)) and not os.path.exists(word)


def _matching(word: str, among: Collection[str]) -> set[str]:
    """Chooses the whole names that a word may mean: those that fit a pattern, have a bare name, or start with it."""
    if word == "last":
        return set(among)
    if is_pattern(word):
        pattern = re.sub(r"[^\w*?[\]!/]", "-", word, flags=re.ASCII)  # as in the name of a run's folder
        return {
            name
            for name in among
            if fnmatchcase(name, word) or any(fnmatchcase(one, pattern) for one in (name, _bare(name)))
        }
    if _STAMPED.fullmatch(word):  # a whole name does not mean the next run of the same second
        return {word} & set(among)
    named = {name for name in among if _has_name(name, word)}
    return named or {name for name in among if word and name.startswith(word)}


def _bare(name: str) -> str:
    found = _STAMPED.fullmatch(name) or _WITH_JOB_ID.fullmatch(name)
    return found[1] if found else name


def _has_name(name: str, word: str) -> bool:
    return _bare(name) == plain_name(word) and bool(re.search("[A-Za-z0-9]", word))


def folders_matching(pattern: str) -> list[Path]:
    """Lists the runs' folders that fit a pattern with a path, such as ../runs/rates*."""
    paths = (Path(real_path(path)) for path in glob.glob(str(typed_path(pattern))))
    return list(dict.fromkeys(filter(is_run, paths)))


def find_run(word: str) -> Run:
    """Finds one run. It refuses a word that may mean several, so no command acts on a run that was not meant.

    `word` is a run's whole name, its folder, the start of its name, a pattern, or `last`. A bare name means the newest.
    """
    first, *others = runs = _find(word)
    if not others:
        return first
    shown = listed([run.name for run in reversed(runs)], _MOST_NAMES_SHOWN, ", ")
    raise BadInput(f"{word!r} matches {len(runs):,} runs, so give a name in full: {shown}.")


def find_runs(words: Sequence[str]) -> list[Run]:
    """Finds the runs that the words mean, each once. A pattern gives all that fit it, oldest first."""
    found: dict[str, Run] = {}
    for word in without_other_files(words):
        for run in _find(word) if is_pattern(word) else [find_run(word)]:
            found.setdefault(os.path.realpath(run.folder), run)
    return list(found.values())


def without_other_files(words: Sequence[str]) -> Sequence[str]:
    """Leaves out what other programs keep beside the runs, since the shell's runs/* gives that too."""
    beside = {Path(word).parent for word in words if "/" in word and is_run(Path(word))}
    others = [
        word
        for word in words
        if "/" in word
        and Path(word).parent in beside
        and os.path.lexists(word)
        and not (is_run(Path(word)) or os.path.isdir(Path(word, "submissions")))
    ]
    if others:
        say(f"left out what is not a run: {listed(others, _MOST_NAMES_SHOWN, ', ')}")
    return [word for word in words if word not in others]


def _find(word: str) -> list[Run]:
    """Lists the runs that a word may mean, oldest first. There is at least one."""
    inside = Path(word).absolute().parents if "/" in word and Path(word).exists() else ()
    for folder in (runs_folder() / word, Path(word).absolute(), *inside):
        if word and word != "last" and is_run(folder):
            return [Run(Path(real_path(str(folder))))]
    if is_pattern(word) and "/" in word:
        return _oldest_first(folders_matching(word)) or _elsewhere(word)
    top, here = runs_folder(), run_names()
    chosen = _matching(word, here | names())
    runs, absent = _oldest_first(top / name for name in chosen & here), chosen - here
    if absent and not runs:
        raise _not_pulled(newest(absent))
    if not runs:
        return _elsewhere(word)
    if word == "last":
        return runs[-1:]
    if is_pattern(word) or not _has_name(runs[-1].name, word):
        if absent:
            count = counted(len(absent), "run")
            warn(f"{word!r} also matches {count} that you have not pulled. {_not_pulled(newest(absent))}")
        return runs
    if absent and record_file(newest(absent)).stat().st_mtime > submitted_at(runs[-1]):
        raise _not_pulled(newest(absent))
    return runs[-1:]


def _not_pulled(name: str) -> BadInput:
    return BadInput(f"{name} is on another machine. Bring its results here first: jaxhpc pull {name}")


def _elsewhere(word: str) -> list[Run]:
    """Looks for a whole name in the nearby folders of runs. Failing that, it says where the run may be."""
    for folder in (runs / word for runs in nearby_runs_folders()):
        if word and is_run(folder):  # a whole name means one run, wherever it was submitted from
            return [Run(Path(real_path(str(folder))))]
    if word and word != "last" and os.path.isdir(runs_folder() / word):
        raise BadInput(
            f"{runs_folder() / word} has no run.json of jaxhpc's. It is the output of `jaxhpc run` or of another "
            "program, or nothing was submitted from it. Look in the folder itself."
        )
    event = f"There is no run {'that matches ' if is_pattern(word) else ''}{word!r} in {runs_folder()}."
    if hint := where_else(word):
        raise BadInput(f"{event} {hint}")
    latest = [run.name for run in all_runs()[:10]]
    advice = suggest(word, latest) if latest else "Go to the folder that you submitted from."
    if _TIME_STAMP.search(word):  # a whole name, so it was once there
        advice += f" {IF_DELETED}"
    raise BadInput(f"{event} {advice}")
