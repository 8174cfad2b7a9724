"""Judges a run by what a reader saw, and by what it left in the two databases. It imports nothing of tieout."""

from collections import Counter, defaultdict

BOOKS = "select count(*), sum(balance)::bigint from accounts"


def unbalanced(reader, accounts):
    """Guarantee 9: no transaction changes the bank's total, so a read with another total shows part of one."""
    wrong = [answer for (answer,) in reader.seen if answer != (accounts, 1000 * accounts)]
    return [f"unbalanced: a read of the replica found {total} in {count} accounts" for count, total in wrong]


def parked_wrongly(target, schema):
    """Guarantee 7, before any replay: only poison is ever parked."""
    dead = target(f"select raw_value from {schema}.held where state = 'dead'")
    return [f"parked though not poison: {value[:200]!r}" for (value,) in dead if b"poison" not in value]


def violations(source, target, schema, damaged):
    return [*_events(source, target), *_rows(source, target, schema, damaged), *_history(target)]


def _events(source, target):
    """Guarantees 1 to 3 for events: each committed one, no other, once, in its key's order."""
    committed = Counter(source("select account, n, delta from journal"))
    handled = target("select account, n, delta, flag from handled order by at")
    counted = Counter(row[:3] for row in handled)
    yield from (f"lost: event {event}" for event in committed - counted)
    yield from (f"{'doubled' if event in committed else 'invented'}: event {event}" for event in counted - committed)
    yield from (f"arrived though rolled back: event {row}" for row in handled if row[3] == "rolled back")
    last = defaultdict(int)
    for account, n, *_ in handled:
        if n < last[account]:
            yield f"reordered: event {n} of account {account} after {last[account]}"
        last[account] = n
    if source("select sum(balance) = 1000 * count(*) from accounts") != [(True,)] or sum(row[2] for row in handled):
        yield "money was not conserved"


def _rows(source, target, schema, damaged):
    """Guarantee 1 for rows. A repair of a row that nobody damaged would be hiding a loss."""
    for table in ("accounts", "items"):
        yield from (f"differs: {table} {row}" for row in set(source(f"table {table}")) ^ set(target(f"table {table}")))
    for table, key in target(f"select table_name, key[1]::int from {schema}.repairs"):
        if table != "accounts" or key not in damaged:
            yield f"repaired though not damaged: {table} {key}"


def _history(target):
    """Guarantee 3 for rows: `n` rises with every write to a row, so it never falls, and a deleted one never returns."""
    last = {}
    for name, id, n, operation in target("select name, id, n, operation from history order by at"):
        before, deleted = last.get((name, id), (-1, False))
        if n < before or (deleted and n == before):
            yield f"went back: {name} {id} from {before} to {n}"
        last[name, id] = n, operation == "DELETE"
