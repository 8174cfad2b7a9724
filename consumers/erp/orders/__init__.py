"""An order process across two services, each with a database of its own."""
