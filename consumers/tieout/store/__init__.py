"""Our tables in the target, and the projection into the user's."""
