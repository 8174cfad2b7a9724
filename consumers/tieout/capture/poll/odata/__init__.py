"""An OData service as a `Source`."""
