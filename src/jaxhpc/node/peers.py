"""How the processes of one job leave word for each other, on the shared file system."""

import json
import os
from pathlib import Path
from typing import Any

from jaxhpc.files import write_atomically
from jaxhpc.schedulers.states import Place

PEERS = "JAXHPC_PEERS"


def peers_folder(place: Place) -> Path:
    """The supervisor's choice, or else one that every rank works out alike."""
    if PEERS in os.environ:
        return Path(os.environ[PEERS])
    runs = Path(os.environ.get("JAXHPC_RUNS") or "runs").expanduser()
    return Path(place.submitted_from, runs, ".peers").absolute()


class Peers:
    def __init__(self, parent: Path, place: Place) -> None:
        self.parent = parent
        # Named for this start, so that a restarted job reads nothing that an earlier one left.
        self.folder = parent / f"{place.task}-{place.start}"

    def post(self, name: str, message: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / name, json.dumps(message))

    def read(self, prefix: str) -> dict[str, Any]:
        # Listing the folder makes NFS look again; asking for a file that was absent may not.
        try:
            names = [name for name in os.listdir(self.folder) if name.startswith(prefix)]  # noqa: PTH208
            return {name: json.loads((self.folder / name).read_text()) for name in names}
        except OSError:
            return {}
