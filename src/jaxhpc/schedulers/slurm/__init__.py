"""Slurm, through its command-line tools."""

from jaxhpc.schedulers.slurm.batch_script import render

__all__ = ["SUBMIT", "SUFFIX", "render"]

SUFFIX = ".sbatch"
SUBMIT = "sbatch"
