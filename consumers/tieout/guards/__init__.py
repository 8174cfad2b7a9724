"""Checks that keep a pipeline from harming a database: the right ones, their history, and who writes each table."""
