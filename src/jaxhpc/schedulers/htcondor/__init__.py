"""HTCondor, through its command-line tools and its job event log."""

from jaxhpc.schedulers.htcondor.submit_file import render

__all__ = ["SUBMIT", "SUFFIX", "render"]

SUFFIX = ".sub"
SUBMIT = "condor_submit"
