"""Capture by triggers, which write a changelog. Debezium or the relay sends it, along with the outbox."""
