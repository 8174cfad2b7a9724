"""Kafka Connect configurations. This file lets the package load them as resources."""
