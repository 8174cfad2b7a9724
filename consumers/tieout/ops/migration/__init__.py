"""Moving an application to the target."""
