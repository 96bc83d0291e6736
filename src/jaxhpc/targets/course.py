"""The tutorials, manual, job files and practice cluster that ship with the package."""

import shutil
from pathlib import Path

from jaxhpc._util.files import replacing
from jaxhpc.errors import BadInput

_PACKAGE = Path(__file__).parents[1]
# A wheel holds them inside the package; an editable install finds them in the clone.
ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
_SHIPPED = (
    "tutorials/**/*",
    "docs/*.*",
    "docs/images/*",
    "jobs/**/*",
    "scripts/practice/*",
    "scripts/practice_cluster.sh",
)
_MADE_BY_USE = ("__pycache__", "logs", "runs", "scratch")


def tutorials() -> dict[str, Path]:
    """Returns each tutorial by its name without the number, in order. The copy in ./tutorials comes first."""
    found = {}
    for shipped in sorted((ROOT / "tutorials").glob("[0-9][0-9]_*.ipynb")):
        own = Path("tutorials", shipped.name)
        found[shipped.stem[3:]] = own if own.is_file() else shipped
    return found


def copy_to(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the files that it copied, and those that it left because they were there."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Name a folder, new or existing.")
    for package in ROOT.glob("tutorials/*/__init__.py"):
        module = folder / "tutorials" / f"{package.parent.name}.py"
        if module.exists():  # as in a copy of the lessons of 0.2
            raise BadInput(
                f"The lessons have a package that would hide {module}, so nothing was copied. Name a new folder."
            )
    copied, kept = [], []
    for source in sorted(path for pattern in _SHIPPED for path in ROOT.glob(pattern)):
        relative = source.relative_to(ROOT)
        if source.is_dir() or any(part.startswith(".") or part in _MADE_BY_USE for part in relative.parts):
            continue
        copy = folder / relative
        if copy.exists() or copy.is_symlink():
            kept.append(copy)
        else:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as draft:  # half of a file would be kept for ever
                shutil.copyfile(source, draft)
                if copy.suffix == ".sh":
                    draft.chmod(draft.stat().st_mode | 0o100)
            copied.append(copy)
    # Neither scheduler makes the folder for a job's log.
    (folder / "logs").mkdir(exist_ok=True)
    return copied, kept
