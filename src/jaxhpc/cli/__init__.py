"""The command line. It parses and prints; each command imports what it needs, to start quickly."""

import atexit
import gc
import io
import os
import sys

import typer

from jaxhpc import __version__
from jaxhpc._util.environment import PRELOAD
from jaxhpc._util.messages import say
from jaxhpc.cli import cleaning, course, doctor, forwarding, preflight, runs, submitting, watching
from jaxhpc.cli.forwarding import Forwarded, ForwardedWithArguments
from jaxhpc.cli.options import ArgumentsAfterDashes, Verbose, with_submit_options, with_verbose
from jaxhpc.errors import JaxhpcError, explained
from jaxhpc.submission.options import BY_NAME, OPTIONS, REQUEST
from jaxhpc.workdir.links import show_links

app = typer.Typer(
    help="Learn JAX from notebooks, and run it on HTCondor and Slurm GPU nodes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_LEARN, _SUBMIT, _FOLLOW, _CHANGE = "Learn and check", "Submit", "Follow a run", "Change a run"
_REQUEST = [option.name for option in OPTIONS if option.group == REQUEST]
for group, kind, command in (
    (_LEARN, None, course.init),
    (_LEARN, ArgumentsAfterDashes, with_submit_options(course.run, course.OPTIONS_OF_RUN)),
    (_LEARN, Forwarded, with_submit_options(doctor.doctor, ["site"])),
    (_LEARN, ArgumentsAfterDashes, with_submit_options(preflight.preflight, ["env"])),
    (_SUBMIT, ForwardedWithArguments, with_submit_options(submitting.submit, BY_NAME)),
    (_SUBMIT, Forwarded, with_submit_options(submitting.lab, (name for name in _REQUEST if name != "nodes"))),
    (
        _SUBMIT,
        ArgumentsAfterDashes,
        with_submit_options(course.jobfile, [*_REQUEST, "max_running", "env", "isolate", "requeue"]),
    ),
    (_SUBMIT, ForwardedWithArguments, with_submit_options(submitting.shell, [*_REQUEST, "env"])),
    (_FOLLOW, Forwarded, runs.status),
    (_FOLLOW, Forwarded, watching.watch),
    (_FOLLOW, Forwarded, runs.logs),
    (_FOLLOW, Forwarded, runs.wait),
    (_FOLLOW, Forwarded, watching.report),
    (_FOLLOW, None, forwarding.pull),
    (_CHANGE, Forwarded, runs.cancel),
    (
        _CHANGE,
        ForwardedWithArguments,
        with_submit_options(submitting.retry, (name for name in BY_NAME if name != "after")),
    ),
    (_CHANGE, ForwardedWithArguments, with_submit_options(submitting.rerun, BY_NAME)),
    (_CHANGE, Forwarded, runs.evict),
    (_CHANGE, Forwarded, cleaning.clean),
):
    app.command(cls=kind, rich_help_panel=group)(with_verbose(command))
app.command(hidden=True)(forwarding.receive)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxhpc {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
    verbose: Verbose = False,
) -> None:
    pass


def main(arguments: list[str] | None = None, hands_over: bool | None = None) -> None:
    """Runs the command line.

    The arguments are for a command from a laptop. If it `hands_over`, the laptop does the waiting and the saving.
    """
    atexit.register(gc.freeze)  # Python's last collection would be an eighth of a short command's time
    if os.environ.get(PRELOAD):  # in a task, a path must still lead to the project itself
        show_links()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's locale may be plain ASCII
    try:
        try:
            app(arguments, prog_name="jaxhpc", obj=hands_over)
        finally:
            sys.stdout.flush()  # so that a full disk is reported here, and not as Python exits
    except JaxhpcError as error:
        if str(error):  # or else the login node has said it
            say(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # as after `| head`
            say(explained(error))
        os._exit(1)  # Python would try again to write what is left
