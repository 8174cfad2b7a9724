"""Putting a copy right again."""
