"""How a table's changes reach Kafka. Each kind of capture is one subclass of `base.Capture`."""
