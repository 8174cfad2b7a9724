"""Wires a pipeline and runs its jobs."""
