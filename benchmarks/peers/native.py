"""PostgreSQL's own logical replication."""

import contextlib

from tests.support.pipeline import eventually


@contextlib.contextmanager
def subscribed(p, tables):
    """Copy these tables into the target's, and stream them in binary while the block runs."""
    p.source(f"create publication native for table {', '.join(tables)}")
    p.target(f"create subscription {p.name} connection '{p.source.dsn}' publication native with (binary)")
    try:
        copied = "select bool_and(srsubstate in ('s', 'r')) from pg_subscription_rel"
        eventually(lambda: p.target.one(copied), seconds=300)
        yield
    finally:
        p.target(f"drop subscription {p.name}")
