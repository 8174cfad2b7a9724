"""Making, changing and removing a pipeline."""
