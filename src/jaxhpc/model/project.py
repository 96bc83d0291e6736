"""The names by which the parts of a research project are known."""

import re

RESULT_FILE = "result.json"
LARGEST_RESULT = 2**20
SHELL_SUFFIXES = (".sh", ".bash")
LOCK_FILES = ("uv.lock", "pixi.lock", "poetry.lock", "pdm.lock", "Pipfile.lock", "conda-lock.yml")
MANIFESTS = ("pyproject.toml", "pixi.toml", "uv.toml", ".python-version")
"""With the lock files, these say what a project's environment holds."""


def _named(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(.*[_-])?({words})([_-].*)?")


CONFIG_FOLDER = _named("conf|configs?|configurations?|cfgs?|settings|h?params|scripts")
OUTPUT_FOLDER = _named(
    "out|outputs?|results?|logs?|multirun|checkpoints?|ckpts?|saved|weights|figures|figs|plots|wandb|mlruns"
)
DATA_FOLDER = _named("data|datasets?|inputs?|corpus|images|raw|annotations|labels")
CHECKPOINT = re.compile(
    r"(?i)ckpt|checkpoint|snapshot|restart|\.(pkl|pickle|np[yz]|pth?|msgpack|safetensors|h5|hdf5|eqx|zarr|nc|joblib)(/|$)"
    r"|(^|[/_-])(state|model|weights|params)[^/]*$"
)
ONLY_FOR_READERS = re.compile(
    r"^result(\.before-\d+)?\.json$|\.(log|out|err|html|ipynb|png|pdf|svg)$|tfevents|(^|/)\.hydra/"
)
"""Files that a program does not read again."""
