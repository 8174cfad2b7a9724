"""What an operator can look at. Nothing here changes a pipeline."""
