"""The statement that `emit` runs on the application's own connection. It imports no database driver."""

import functools

_INSERT = """insert into tieout.{} (id, aggregatetype, aggregateid, type, payload, traceparent{})
values (cast({} as uuid), {}, {}, {}, {},
        coalesce({}, nullif(left(current_setting('tieout.traceparent', true), 255), '')){})
on conflict (id) do nothing"""
COLUMNS = ("id", "aggregate", "key", "type", "payload", "traceparent", "route")


@functools.cache
def insert_statement(binary: bool, command: bool, *, named: bool) -> str:
    *marks, route = [f":{name}" if named else "%s" for name in COLUMNS]
    columns, values = (", kind, route", f", 'command', {route}") if command else ("", "")
    return _INSERT.format("binary_outbox" if binary else "outbox", columns, *marks, values)
