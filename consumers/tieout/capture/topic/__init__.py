"""Capture by someone else's Debezium connector."""
