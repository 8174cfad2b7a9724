"""The web console: pages over the services in `ops`."""
