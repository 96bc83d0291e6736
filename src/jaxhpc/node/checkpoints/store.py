"""A folder of Orbax checkpoints, one for each step, which every rank reads and writes together."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as orbax  # type: ignore[import-untyped]
from etils import epath  # type: ignore[import-untyped]
from jax.experimental import multihost_utils

from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.messages import say
from jaxhpc.node.checkpoints import leaves

FORMAT = 1


def from_every_rank(*numbers: float) -> Any:
    """A row for each rank. All of them must call it."""
    row = np.array(numbers, np.float32)
    return row[None] if jax.process_count() == 1 else np.asarray(multihost_utils.process_allgather(row))


class Store:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder, keep
        self._tidies = jax.process_index() == 0
        self._writer = orbax.AsyncCheckpointer(orbax.PyTreeCheckpointHandler())

    def steps(self) -> list[int]:
        """Orbax gives a checkpoint its plain number only once it is complete."""
        return sorted(int(path.name) for path in self.folder.glob("[0-9]*") if path.name.isdigit())

    def save(self, step: int, state: Any) -> None:
        """Returns once the state has been copied; it is written in the background."""
        self.wait()
        arrays, manifest = {}, {}
        for number, (name, leaf) in enumerate(leaves.named_leaves(state).items()):
            manifest[name] = leaves.describe(leaf)
            if math.prod(np.shape(leaf)):  # Orbax refuses an empty array
                arrays[str(number)], ranks = leaves.to_stored(leaf)
                manifest[name] |= {"key": str(number), "ranks": ranks}
        with self._explained():
            metadata = {"format": FORMAT, "leaves": manifest}
            self._writer.save(
                self.folder / str(step), args=orbax.args.PyTreeSave(arrays), custom_metadata=metadata
            )

    def check(self) -> None:
        with self._explained():
            self._writer.check_for_errors()

    def wait(self) -> None:
        with self._explained():
            self._writer.wait_until_finished()
        for step in self.steps()[: -self._keep] if self._tidies else ():
            # Renamed first, so that a kill leaves no half of a checkpoint under a step's name.
            shutil.rmtree((self.folder / str(step)).rename(self.folder / f"{step}.old"), ignore_errors=True)

    def close(self) -> None:
        self._writer.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            last = f"Step {steps[-1]} is intact" if (steps := self.steps()) else "There is no earlier one"
            raise JaxhpcError(
                f"A checkpoint could not be written in {self.folder}: {str(error).partition(' [')[0][:300]}. {last}. "
                "If the disk or your quota is full, free some space, and run it again."
            ) from None

    def restore(self, like: Any) -> tuple[Any, int] | None:
        """The newest checkpoint that every rank can read, laid out as `like` is. None if there is none."""
        wanted = leaves.named_leaves(like)
        damaged: dict[int, str] = {}
        for step in reversed(self._agreed_steps()):
            try:
                restored, problem = self._read(step, wanted), None
            except JaxhpcError:
                raise
            except Exception as error:  # damage takes many forms
                problem = f"{type(error).__name__}: {str(error).partition(' [')[0][:200]}"
            if not from_every_rank(problem is not None).any():
                self._set_aside(damaged)
                return jax.tree.unflatten(jax.tree.structure(like), restored), step
            damaged[step] = problem or "another rank could not read it"
        if damaged:
            step, problem = next(iter(damaged.items()))
            raise JaxhpcError(
                f"No checkpoint in {self.folder} can be read (step {step}: {problem}). "
                "To start afresh, move that folder away."
            )
        self._set_aside({})
        return None

    def _agreed_steps(self) -> list[int]:
        """Rank 0's list, since a network file system may show the others an older one."""
        steps = self.steps()
        if jax.process_count() == 1:
            return steps
        padded = np.array([-1] * 64 + steps, np.int64)[-64:]
        shared = np.asarray(multihost_utils.broadcast_one_to_all(padded.view(np.int32))).view(np.int64)
        return [int(step) for step in shared if step >= 0]

    def _set_aside(self, damaged: dict[int, str]) -> None:
        if self._tidies:
            for step, problem in damaged.items():
                aside = (self.folder / str(step)).rename(self.folder / f"{step}.damaged-{int(time.time())}")
                say(f"the checkpoint of step {step} is damaged ({problem}). It is now {aside}.")
            for leftover in [
                *self.folder.glob("[0-9]*.orbax-checkpoint-tmp*"),
                *self.folder.glob("[0-9]*.old"),
            ]:
                shutil.rmtree(leftover, ignore_errors=True)
        from_every_rank(0)  # no rank saves until that is done

    def _read(self, step: int, wanted: dict[str, Any]) -> list[Any]:
        path = self.folder / str(step)
        metadata = self._writer.metadata(path).custom_metadata
        if metadata["format"] > FORMAT:
            raise JaxhpcError(f"{path} was written by a newer jaxhpc. Upgrade to read it.")
        saved = metadata["leaves"]
        _refuse_another_shape(saved, wanted, path)
        options = {}
        for name, like in wanted.items():
            sharding = None if saved[name].get("ranks") else leaves.global_sharding(like)
            if "key" in saved[name]:
                options[saved[name]["key"]] = (
                    orbax.RestoreArgs(restore_type=np.ndarray)
                    if sharding is None
                    else orbax.ArrayRestoreArgs(sharding=sharding, global_shape=leaves.stored_shape(like))
                )
        # The handler alone waits for no other rank, so one that finds damage leaves none of them hanging.
        arrays = orbax.PyTreeCheckpointHandler().restore(
            epath.Path(path), args=orbax.args.PyTreeRestore(restore_args=options)
        )
        restored = []
        for name, like in wanted.items():
            data = arrays.get(saved[name].get("key"))
            data = data[jax.process_index()] if saved[name].get("ranks") else data
            restored.append(leaves.from_stored(data, like) if "key" in saved[name] else like)
        return restored


def _refuse_another_shape(saved: dict[str, Any], wanted: dict[str, Any], path: Path) -> None:
    differences = [f"it has {name}, and your state does not" for name in saved if name not in wanted]
    for name, leaf in wanted.items():
        there, here = saved.get(name), leaves.describe(leaf)
        if there is None:
            differences.append(f"it has no {name}")
        elif there["shape"] != here["shape"]:
            differences.append(
                f"{name} has shape {tuple(there['shape'])} there, and {tuple(here['shape'])} here"
            )
        elif there["dtype"] and here["dtype"] and there["dtype"] != here["dtype"]:
            differences.append(f"{name} is {there['dtype']} there, and {here['dtype']} here")
        elif there.get("ranks") not in (None, jax.process_count()):
            differences.append(f"{name} differs on each of {there['ranks']} ranks, so it needs as many")
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise BadInput(
            f"The checkpoint {path} is of another shape: {'; '.join(differences[:3])}{more}. "
            "Go back to the model that saved it, or use another folder."
        )
