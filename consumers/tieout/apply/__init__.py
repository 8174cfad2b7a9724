"""One batch in one transaction: the only write path."""
