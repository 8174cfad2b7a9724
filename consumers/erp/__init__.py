"""The worked example: a small ERP, its handlers and its traffic."""
