"""Plans tasks again as they were last submitted, but for what the user changes. `retry` and `rerun` share this."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from jaxhpc.errors import BadInput, JaxhpcError
from jaxhpc.model.site import Site
from jaxhpc.model.work import Command, Function, Program, arguments_of, with_arguments
from jaxhpc.runs.attempts import TaskStatus
from jaxhpc.runs.folder import Run
from jaxhpc.runs.records import Submission, SubmitOptions, SweepTable
from jaxhpc.submission import hydra_migration
from jaxhpc.submission.freezing import check_startable, warn_of_likely_mistakes
from jaxhpc.submission.plan import Part, Warn, make_parts
from jaxhpc.submission.sites import find_site, with_overrides
from jaxhpc.targets.target import command_target, frozen_target


def parts_like_last_time(
    run: Run, tasks: Mapping[int, TaskStatus], sweep: SweepTable, given: SubmitOptions, warn: Warn
) -> list[Part]:
    """Plans tasks as they were last submitted. `tasks` are the run's, by the numbers that they will have in `sweep`."""
    description, parts = run.description, []
    for last, numbers in _by_submission(run, tasks):
        # A function's site holds the parameters that its executor was given, and no profile has those.
        keeps_site = isinstance(description.work, Function) and not given.site
        site = run.site(last) if keeps_site else find_site(given.site or last.options.site)
        # A partition, an account or a directive belongs to its site, and an image to the work.
        kept = {
            k: v
            for k, v in last.options.overrides.items()
            if k == "image" or site.source == last.options.site
        }
        site = with_overrides(site, overrides := kept | given.overrides)
        options = replace(_changed(run.options(last), given, site, description.name), overrides=overrides)
        if site.source != last.options.site:
            options = replace(options, directives=given.directives, mail=given.mail)
        _check(run, options, given, sweep, site, warn)
        folder, share = Path(description.folder), len(numbers) / len(tasks)
        parts += make_parts(description.work, sweep, numbers, options, site, folder, warn, share)
    return parts


def _by_submission(run: Run, tasks: Mapping[int, TaskStatus]) -> list[tuple[Submission, list[int]]]:
    """Groups tasks by their options.

    Each task keeps the options of its own last attempt. Those with equal options go together.
    """
    if not (submissions := run.submissions()):
        raise JaxhpcError(f"{run.folder} does not say what was requested. Submit it afresh.")
    groups: list[tuple[Submission, list[int]]] = []
    options = {submission.number: run.options(submission) for submission in submissions}

    def are_alike(one: Submission, other: Submission) -> bool:
        return options[one.number] == options[other.number]

    for number, task in tasks.items():
        last = task.attempt.submission if task.attempt else submissions[-1]
        group = next((own for other, own in groups if other is last or are_alike(other, last)), None)
        if group is None:
            groups.append((last, group := []))
        group.append(number)
    return groups


def _changed(old: SubmitOptions, given: SubmitOptions, site: Site, name: str) -> SubmitOptions:
    is_other_experiment = given.settings or given.code or given.arguments is not None
    options = given.over(old)
    return replace(
        options,
        site=site.source,
        name=options.name or name,
        resume=given.resume or (old.resume and not is_other_experiment),
    )


def _check(
    run: Run, options: SubmitOptions, given: SubmitOptions, sweep: SweepTable, site: Site, warn: Warn
) -> None:
    work, code = with_arguments(run.description.work, options.arguments), options.code
    if given.isolate and not (code and code.project) and not isinstance(work, Program):
        raise BadInput(
            f"{run.name} has no frozen configs, so --isolate has no copy to start in. Leave it out."
        )
    if isinstance(work, Function):
        hydra_migration.migrate(run, code)
        return
    if isinstance(work, Command) and given.arguments is not None:
        if not work.words:
            raise BadInput(f"The whole command of {run.name} followed --, so give a whole command after it.")
        check_startable(command_target(work.words), site, warn)
    target = frozen_target(
        run.description.name, work, run.folder / code.target if code and code.target else None
    )
    frozen = (run.folder / path for path in ((code.folder, code.target) if code else ()) if path)
    if missing := next((path for path in frozen if not path.exists()), None):
        raise JaxhpcError(
            f"The frozen code, {missing}, is missing. To take today's, add --fresh-code to a retry."
        )
    sweep = sweep.passed_to(work)
    target.check(options.settings, arguments_of(work), sweep.values())
    if (given.settings or given.code) and not sweep.words:
        warn_of_likely_mistakes(target, [*sweep.names, *options.settings], warn)
    if given.code and site.uses_our_python:  # another Python may have other syntax
        for warning in target.check_syntax():
            warn(warning)
