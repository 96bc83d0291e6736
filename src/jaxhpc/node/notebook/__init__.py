"""Executing a notebook, and its report."""
