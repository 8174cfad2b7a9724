"""The Debezium connectors that a pipeline owns."""
