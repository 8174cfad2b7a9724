"""The work that a running pipeline does."""
