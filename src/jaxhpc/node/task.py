"""The first process of every job that jaxhpc submits. It reads its order, runs the work, and records how it ended."""

import gc

if (
    __name__ == "__main__"
):  # the imports make no garbage, and looking for some would be a twentieth of a short task's cost
    gc.disable()

import os
import sys
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from jaxhpc._util.environment import AFTER, CODE, JOB, RESUME
from jaxhpc._util.messages import say
from jaxhpc._util.processes import handled
from jaxhpc._util.versions import for_environment
from jaxhpc.errors import JaxhpcError, explained
from jaxhpc.model.verdict import Cause, Verdict
from jaxhpc.model.work import Code, Function, Program, arguments_of
from jaxhpc.node.pack import run_pack
from jaxhpc.node.packages import check_packages, in_environment, variables_for
from jaxhpc.node.recorder import Recorder
from jaxhpc.node.supervisor import Environment, Supervisor, exit_status
from jaxhpc.node.target_run import CheckNode, TargetRun, check_node, run_target
from jaxhpc.node.working_folder import WorkingFolder
from jaxhpc.runs.advice import describe, subject_of
from jaxhpc.runs.folder import Run
from jaxhpc.runs.records import Order, read_record
from jaxhpc.runtime import signals
from jaxhpc.schedulers.current import job_context
from jaxhpc.schedulers.environment import UNKNOWN_TASK, restore_job_variables
from jaxhpc.targets.target import frozen_target


def run_order(run: Run, order: Order, order_file: Path, was_sent: bool = False) -> int:
    """Returns the status to exit with. The work is stopped if `order_file` is deleted.

    With `was_sent`, the node cannot see our files, and `run` is the folder that the scheduler has filled.
    """
    # The guard compares real paths, and runs/ is often a link to another disk.
    run = Run(run.folder.resolve())
    context = job_context()
    knows_task = context.job and (context.index is not None or not order.array)
    if not knows_task or (order.request.spans_nodes and context.ranks == 1):
        say(UNKNOWN_TASK)
        return 1
    first = (context.index or 0) * order.pack if order.array else 0
    run_attempt = partial(_run_attempt, run, order, order_file, cache(check_node), was_sent)
    if order.pack == 1:
        return run_attempt(first)[0]
    return run_pack(
        run, order, range(first, min(first + order.pack, len(order.tasks))), run_attempt, was_sent
    )


def _run_attempt(
    run: Run,
    order: Order,
    order_file: Path,
    check: CheckNode,
    was_sent: bool,
    position: int,
) -> tuple[int, bool]:
    """Returns the status to exit with, and whether the job may go on to another task."""
    task = order.tasks[position]
    if was_sent and isinstance(order.work, Function):  # only the attempt's folder goes back
        order = replace(
            order, work=replace(order.work, folder=str(run.submitit_folder(task, order.submission)))
        )
    work = order.work
    with Recorder(run, task, order.submission, job_context(), order_file, streams=was_sent) as recorder:
        peers = run.attempt_folder(task, order.submission) / "peers"
        warning = work.warning_seconds if isinstance(work, Function) else signals.WARNING_SECONDS
        folder = WorkingFolder(run, order, position, job_context(), was_sent)
        supervisor = Supervisor(peers, order.request.seconds, warning, True, recorder, order, folder.poll)
        if verdict := recorder.begin():
            return exit_status(verdict), True
        try:
            verdict = None if was_sent else _held_back(run, order)  # the login node has then checked
            if not verdict:
                warnings = check_packages(run, order, task)
                _warn(recorder, [*warnings, *folder.enter(is_a_restart=bool(recorder.earlier_starts))])
                stored = order.code and order.code.environment
                with for_environment(stored.prefixes if stored else ()), folder.guarded() as environment:
                    verdict = _run_work(run, order, position, supervisor, folder, environment, check)
                # A shell may have gone on to its next line.
                verdict = folder.stopped(has_completed=verdict.state == "completed") or verdict
        except (JaxhpcError, OSError) as error:
            verdict = Verdict("failed", Cause.COULD_NOT_START, explained(error), exit_code=1)
        if isinstance(work, Program):
            run.forget_lab()
        # A signal must not come between the work's end and the record of it.
        with handled(signals.EVICTION, partial(setattr, supervisor, "signal")):
            try:
                _warn(recorder, folder.leave(has_completed=verdict.state == "completed"))
                if supervisor.left_at_the_limit and verdict.cause is Cause.REQUEUED:
                    from jaxhpc.node.requeueing import reason_not_to_requeue

                    reason = reason_not_to_requeue(run.task_folders(task), order, recorder.earlier_starts)
                    verdict = supervisor.timed_out(reason) if reason else verdict
            except (JaxhpcError, OSError) as error:
                failure = f"The task's new files could not all be put in its folder: {explained(error)}"
                _warn(recorder, [failure])

        def record(verdict: Verdict) -> None:
            if verdict.state == "failed":
                say(describe(verdict, subject_of(work)))
            if isinstance(work, Function):
                from jaxhpc.node.function_job import publish_failure

                publish_failure(work, order, position, verdict)
            recorder.end(verdict)

        status = supervisor.finish(verdict, record)
        must_end = supervisor.signal or verdict.state == "pending" or verdict.cause is Cause.RUN_DELETED
        return status, not must_end


def _held_back(run: Run, order: Order) -> Verdict | None:
    if not order.awaited:
        return None
    from jaxhpc.node.earlier_runs import check_earlier_runs  # it brings in what the login node uses

    return check_earlier_runs(run, order)


def _warn(recorder: Recorder, warnings: list[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")
    if warnings:
        recorder.add_warnings(warnings)


def _run_work(
    run: Run,
    order: Order,
    position: int,
    supervisor: Supervisor,
    folder: WorkingFolder,
    environment: Environment,
    check: CheckNode,
) -> Verdict:
    work, code = order.work, order.code or Code(None, ())
    own = {
        AFTER: os.pathsep.join(map(folder.as_seen_here, order.after)) or None,
        JOB: job_context().task,
        CODE: code.digest or None,
        RESUME: "1" if order.resume else None,
    }
    environment = environment.with_changes(own)
    root = run.task_folders(order.tasks[position]).root
    if code.environment:
        environment = environment.with_changes(variables_for(code.environment, root))
    import_paths = list(map(folder.path_of, code.import_paths))
    if isinstance(work, Function):
        from jaxhpc.node.function_job import run_function  # submitit is slow to import

        return run_function(work, run, order, position, supervisor, environment, import_paths, check)
    if import_paths:
        paths = [*map(str, import_paths), os.environ.get("PYTHONPATH")]
        environment = environment.with_changes({"PYTHONPATH": os.pathsep.join(filter(None, paths))})
    own_words = order.swept.words[position] if order.swept.words else None
    settings = [f"{name}={value}" for name, value in order.settings.items()]
    target_run = TargetRun(
        target=frozen_target(order.name, work, folder.path_of(code.target) if code.target else None),
        gpus=order.request.gpus,
        output=run.output(order.tasks[position]),
        parameters={} if own_words else order.swept.row(position) | order.settings,
        arguments=[*own_words, *settings] if own_words else arguments_of(work),
        environment=environment,
        is_frozen=not (order.isolate or folder.was_sent),
        with_own_copy=folder.with_own_copy,
        before_command=folder.before_command,
        in_environment=partial(
            in_environment, stored=code.environment, root=root, is_frozen=not order.isolate
        ),
    )
    return run_target(target_run, supervisor, check)


def take_variables(run: Run, submission: int) -> None:
    """Sets the variables that the job file leaves out. What the node or the profile has set comes before inherited ones."""
    variables = run.variables(submission)
    for name, value in (variables.inherited | variables.given).items():
        if name not in os.environ or (name in variables.given and not variables.are_exported):
            os.environ[name] = value


def main(folder: str, number: str) -> int:
    restore_job_variables()
    run = Run(Path(folder))
    try:
        take_variables(run, int(number))
        order_file = run.order_file(int(number))
        return run_order(run, read_record(order_file, Order), order_file)
    except (JaxhpcError, OSError) as error:
        say(f"the run folder cannot be used: {explained(error)}")
        return 1


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    signals.exit_now(main(*sys.argv[1:]))  # Python's own tidying up would be a tenth of a short task's cost
