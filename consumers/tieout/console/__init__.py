"""The web console: pages over the services in `admin`."""
