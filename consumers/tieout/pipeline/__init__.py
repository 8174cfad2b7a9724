"""What every part of a pipeline is given: its direction, its topics, its fences and its jobs."""
