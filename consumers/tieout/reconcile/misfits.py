"""Takes the values that PostgreSQL refuses out of rows that are to be staged, and says why in their place."""

from collections.abc import Iterator, Mapping, Sequence

import psycopg

from tieout.capture.row_text import Literals
from tieout.model import flaws
from tieout.model.messages import key_text
from tieout.model.retry import is_outage
from tieout.pg.arrays import array
from tieout.pg.db import Database

_REFUSAL = """create or replace function pg_temp.refusal(value text, casts text) returns text language plpgsql as $$
              begin execute 'select $1::' || casts using value; return null;
              exception when others then return left(sqlerrm, 200); end $$"""


def goes_through(db: Database, statement: str, *parameters: str) -> bool:
    try:
        with db.transaction():
            db.run(statement, *parameters)
    except psycopg.Error as error:
        if is_outage(error):
            raise
        return False
    return True


def blanked(db: Database, rows: Sequence[Literals], casts: Mapping[str, str], key: Sequence[str]) -> list[Literals]:
    """The rows with NULL for each such value, and with one more column: the row's flaw, or NULL."""
    cells: list[list[str | None]] = [[*row, None] for row in rows]
    in_key = [list(casts).index(name) for name in key]
    for column, (name, cast) in enumerate(casts.items()):
        for place, cause in _refused(db, [row[column] for row in rows], cast):
            named = key_text([flaws.spelled(rows[place][part] or "") for part in in_key])
            cells[place][column], cells[place][-1] = None, f"key {named[:200]}, whose column {name} {cause}"
    return list(map(tuple, cells))


def _refused(db: Database, values: list[str | None], cast: str) -> Iterator[tuple[int, str]]:
    for place, value in enumerate(values):
        if value and "\0" in value:
            values[place] = None
            yield place, flaws.cause(value)
    listed = array(values)
    if not goes_through(db, f"select count(value::{cast}) from unnest($1::text[]) as value", listed):
        db.run(_REFUSAL)
        each = """select place - 1, why from unnest($1::text[]) with ordinality as given (value, place),
                  pg_temp.refusal(value, $2) as why where why is not null"""
        yield from ((place, f"is refused ({why})") for place, why in db.rows(each, listed, cast))
