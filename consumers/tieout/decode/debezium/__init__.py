"""Ordinary Debezium envelopes, from any of its connectors, in JSON or Avro."""
