"""The files that a submitit job and its submitter both touch, beyond those that submitit names."""

from pathlib import Path
from typing import Literal

from jaxhpc.files import replacing
from jaxhpc.private_apis.of_submitit import JobPaths, cloudpickle_dump


def private_folder(folder: str | Path) -> Path:
    """Holds no job id in its path, so that it can be made before a submission and found after it."""
    return JobPaths.get_first_id_independent_folder(folder) / ".jaxhpc"


def cancel_marker(paths: JobPaths) -> Path:
    """Cancels a task that HTCondor has not yet put in its queue."""
    return paths.submitted_pickle.with_suffix(".cancelled")


def traceback_file(paths: JobPaths) -> Path:
    return paths.result_pickle.with_suffix(".traceback")


def dump_atomically(value: object, path: Path) -> None:
    # Not submitit's own way, which fails for ever once a kill has left its temporary file behind.
    with replacing(path) as draft:
        cloudpickle_dump(value, draft)


def publish_result(paths: JobPaths, outcome: Literal["success", "error"], value: object) -> None:
    paths.folder.mkdir(parents=True, exist_ok=True)
    dump_atomically((outcome, value), paths.result_pickle)


def succeeded(paths: JobPaths) -> bool | None:
    """None while there is no result. It reads only the pickle's first word: the rest may be huge."""
    try:
        with paths.result_pickle.open("rb") as file:
            return b"\x07success" in file.read(24)
    except FileNotFoundError:
        return None
