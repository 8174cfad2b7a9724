"""Readers of the source."""
