"""Sinks, for a side that is an API."""
