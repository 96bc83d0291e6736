"""Fits a job to the cluster as it is now: asks only for cards that will do, and warns if no machine will."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxhpc.cards import REPORTED_SHARE, has_name
from jaxhpc.doctor import wheels
from jaxhpc.environment import simulation_wanted
from jaxhpc.errors import BadInput
from jaxhpc.schedulers import scheduler_named
from jaxhpc.schedulers.job import CardRules, Job
from jaxhpc.schedulers.pool import Gpu, Machine
from jaxhpc.schedulers.tools import SchedulerError
from jaxhpc.wording import counted, duration


def fit(job: Job, any_card: bool = False) -> tuple[Job, list[str]]:
    """Returns the job and its warnings. With `any_card`, the installed wheel does not narrow the choice."""
    request, warnings = job.request, []
    if not request.gpus and (request.gpu_type or request.gpu_memory_mb):
        raise BadInput("A kind of GPU was chosen, but none was asked for. Add --gpus 1.")
    own_python = not (job.site.python or job.site.prefix)
    if request.gpus and own_python and not (any_card or simulation_wanted()):
        if wheel := wheels.installed_wheel():
            job = replace(job, cards=_rules_for(wheel, job.site.cuda13_capability))
        else:
            warnings.append(
                "This environment's JAX has no CUDA plugin, so the job will fail for want of a GPU. "
                'Install one first: pip install "jax[cuda13]". To choose between 12 and 13: jaxhpc doctor'
            )
    try:
        machines = scheduler_named(job.site.scheduler).machines(job.site, with_gpus=bool(request.gpus))
    except SchedulerError:
        return job, warnings  # the submission itself will say what is wrong
    cards = [gpu for machine in machines for gpu in machine.gpus]
    if job.site.scheduler == "slurm" and request.gpus:
        job = _choose_slurm_nodes(job, machines, cards)
    if cards and all(gpu.flat for gpu in cards):
        job = replace(job, site=replace(job.site, gpu_attributes="flat"))
    if job.site.scheduler == "local":  # it keeps no limit on cores or memory, so only GPUs can be lacking
        if (have := len(machines[0].gpus)) < (
            want := (request.gpus or 0) * (request.nodes or 1)
        ) and not simulation_wanted():
            warnings.append(
                f"This machine has {counted(have, 'GPU')} and the job needs {want}, so it will fail. "
                "To practise on the CPU, set JAXHPC_SIMULATE_GPUS=1."
            )
    elif lack := _what_is_lacking(job, machines):
        warnings.append(
            f"No machine now in the pool has {lack}, so the job may be refused, or wait for ever. "
            "Cancel it, and retry with less."
        )
    return job, warnings


def _rules_for(wheel: wheels.Wheel, cuda13_capability: float) -> CardRules:
    if wheel is wheels.CUDA12:
        return CardRules(wheel.capability, wheel.cuda)
    compat = wheels.installed_compat()
    bridged = tuple(wheels.cuda_of(branch) for branch in compat.branches) if compat else ()
    return CardRules(cuda13_capability, wheel.cuda, bridged, wheels.NOT_DATA_CENTRE)


def _suits_wheel(gpu: Gpu, rules: CardRules) -> bool:
    """What the cluster does not say of a card is not held against it."""
    if gpu.capability and gpu.capability < (rules.capability or 0):
        return False
    if not gpu.cuda or gpu.cuda >= (rules.cuda or 0):
        return True
    return gpu.cuda in rules.bridged and wheels.is_data_centre(gpu.name or "")


def _suits_request(gpu: Gpu, job: Job) -> bool:
    kind, memory_mb = job.request.gpu_type, job.request.gpu_memory_mb
    named = not kind or gpu.name == kind or has_name(gpu.name or "", kind)
    return named and (not memory_mb or (gpu.memory_mb or 0) >= memory_mb * REPORTED_SHARE)


def _choose_slurm_nodes(job: Job, machines: Sequence[Machine], cards: Sequence[Gpu]) -> Job:
    """Slurm can ask for one type of card by its exact name, and for nothing else. So other nodes are excluded."""
    request = job.request
    good = [gpu for gpu in cards if _suits_wheel(gpu, job.cards) and _suits_request(gpu, job)]
    if not good:
        if cards and (request.gpu_type or request.gpu_memory_mb):
            offered = {
                f"{g.name or 'unnamed'} ({f'{g.memory_mb // 1024} GB' if g.memory_mb else 'size unknown'})"
                for g in cards
            }
            raise BadInput(
                f"No GPU that Slurm lists fits this request and the installed JAX. It lists: {', '.join(sorted(offered))}. "
                "Choose one with --gpu-type, or select nodes by 'gpu_requirements' in a site profile."
            )
        return job
    names = {gpu.name for gpu in good}
    choosy = len(good) < len(cards) or request.gpu_type
    kind = names.pop() if choosy and len(names) == 1 else None
    excluded = [
        m.name for m in machines if any(gpu not in good and (not kind or gpu.name == kind) for gpu in m.gpus)
    ]
    return replace(job, request=replace(request, gpu_type=kind), excluded_nodes=excluded)


def _what_is_lacking(job: Job, machines: Sequence[Machine]) -> str | None:
    request, gpus = job.request, job.request.gpus or 0

    def enough(suits: Callable[[Gpu], bool]) -> Callable[[Machine], bool]:
        return lambda machine: sum(map(suits, machine.gpus)) >= gpus

    needs: list[tuple[str, Callable[[Machine], bool]]] = [
        (f"{counted(gpus, 'GPU')}" if gpus else "what the site's profile requires", enough(lambda _: True)),
        (f"{counted(gpus, 'GPU')} of that type and size", enough(lambda gpu: _suits_request(gpu, job))),
        (
            f"{counted(gpus, 'GPU')} that the installed JAX can use (see jaxhpc doctor)",
            enough(lambda gpu: _suits_request(gpu, job) and _suits_wheel(gpu, job.cards)),
        ),
        (counted(request.cpus or 1, "core"), lambda machine: machine.cpus >= (request.cpus or 1)),
        (f"{request.memory} of memory", lambda machine: machine.memory_mb >= (request.memory_mb or 0)),
        (
            f"a time limit as long as {duration(request.seconds or 0)}",
            lambda machine: not machine.most_seconds or machine.most_seconds >= (request.seconds or 0),
        ),
    ]
    for need, met in needs:
        if not (machines := list(filter(met, machines))):
            return need
    return None
