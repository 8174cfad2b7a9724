"""Reads the rows of a SQL database, to load, poll or compare them."""
