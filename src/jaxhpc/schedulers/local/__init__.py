"""This machine, for when there is no cluster."""

from jaxhpc.schedulers.local.script import render

__all__ = ["SUBMIT", "SUFFIX", "render"]

SUFFIX = ".sh"
SUBMIT = "bash"
