"""Kafka records to messages."""
