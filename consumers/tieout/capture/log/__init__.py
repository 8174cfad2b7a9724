"""Capture from PostgreSQL's log, by a connector of our own."""
