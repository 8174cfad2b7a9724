"""Capture by polling a table, a folder of exports, an OData service or a `Source` of the user's."""
