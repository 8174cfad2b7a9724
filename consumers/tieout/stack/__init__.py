"""PostgreSQL, Kafka and Connect as local processes."""
