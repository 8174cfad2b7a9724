"""Kafka clients, topics and Connect's REST interface."""
