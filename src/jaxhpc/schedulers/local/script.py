"""Writes a job as a plain shell script."""

from jaxhpc.schedulers import shell
from jaxhpc.schedulers.job import Job


def render(job: Job) -> str:
    lines = ["#!/bin/bash", *shell.comment_lines(job), ""]
    if job.folder:
        lines.append(f"cd {shell.quote(str(job.folder))} || exit")
    return "\n".join(
        [*lines, *shell.setup_lines(job.site.setup), f"exec {shell.join(shell.command(job))}", ""]
    )
