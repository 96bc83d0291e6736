"""Asks Slurm about its nodes."""

import re

from jaxhpc.cards import find_card
from jaxhpc.schedulers.job import Job, Site
from jaxhpc.schedulers.pool import Gpu, Machine
from jaxhpc.schedulers.tools import run_tool


def machines(site: Site, with_gpus: bool) -> list[Machine]:
    partition = [f"--partition={site.partition}"] if site.partition else []
    listing = run_tool("sinfo", "--noheader", "--Node", "--exact", *partition, "--format=%N|%c|%m|%l|%G|%f")
    found: dict[str, Machine] = {}
    for line in listing.splitlines():
        name, cpus, memory, limit, resources, features = line.split("|", 5)
        gpus = tuple(
            _gpu(kind, features)
            for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(?:no_consume:)?(\d+)", resources)
            for _ in range(int(count))
        )
        machine = Machine(name, int(cpus.rstrip("+")), int(memory.rstrip("+")), gpus, parse_limit(limit))
        # A node is listed once for each of its partitions; the most generous one counts.
        earlier = found.get(name)
        if not earlier or (earlier.most_seconds and (machine.most_seconds or 2**31) > earlier.most_seconds):
            found[name] = machine
    return [machine for machine in found.values() if machine.gpus or not with_gpus]


def _gpu(kind: str, features: str) -> Gpu:
    """Slurm knows a card only by what the administrators called it, in its type or the node's features."""
    card = find_card(kind or features)
    detailed = find_card(f"{kind} {features}")  # the size of an a100 is often given as a feature
    if card and detailed and detailed.name.startswith(card.name):
        card = detailed
    if card is None:
        return Gpu(kind or None)
    slice_gb = re.search(r"\dg\.(\d+)gb", kind)  # a part of a card, under MIG
    return Gpu(kind or None, card.capability, 1024 * (int(slice_gb[1]) if slice_gb else card.memory_gb))


def parse_limit(limit: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)
    if not found:
        return None
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def refuse_impossible(job: Job) -> None:
    """sbatch refuses such a job itself."""
