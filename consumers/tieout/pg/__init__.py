"""PostgreSQL plumbing: connections, the catalog and migrations."""
