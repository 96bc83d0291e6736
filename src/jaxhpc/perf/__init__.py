"""Measuring JAX programs. Nothing here knows of jobs."""
