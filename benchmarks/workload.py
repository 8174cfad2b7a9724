"""A 12-column table, and a history of it: half inserts, 40% updates and 10% deletes."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

COLUMNS = """id bigint primary key, doc_no text, doc_type varchar(20), status text, doc_date date, account_id int,
             counterparty_id int, amount numeric(14, 2), vat numeric(14, 2), currency char(3), memo text,
             updated_at timestamptz"""
NAMES = [column.split()[0] for column in COLUMNS.replace("14, 2", "").split(",")]
ROW = """g, 'DOC-' || g, 'invoice', 'posted', date '2030-01-01' + g % 365, g % 50, g % 5000,
         g * 1.37 % 100000, g * 0.21 % 1000, 'EUR', 'Memo for document ' || g,
         timestamptz '2030-01-01 00:00Z' + g * interval '1.000001 s'"""
EDIT = "set status = 'paid', amount = amount + 1"
BULK, LARGE = (100, 200, 300, 400, 500), (10_000,)  # the rows of each statement, in turn
BY_KEY = 'consistency = "key"'  # which several consumers need, to share the changes


def insert(table, first, last):
    return f"insert into {table} select {ROW} from generate_series({first}, {last}) as g"


def history(changes, table="docs", sizes=LARGE):
    """Statements that insert all rows, then update and delete them in a scattered order, so no batch cancels itself."""
    rows = changes // 2
    for first, last in _spans(rows, sizes):
        yield insert(table, first + 1, last + 1)
    for share, statement in ((0.8, f"update {table} {EDIT}"), (0.2, f"delete from {table}")):
        for first, last in _spans(round(rows * share), sizes):
            yield (
                f"{statement} where id = any (array(select 1 + g * 7919 % {rows} "
                f"from generate_series({first}::bigint, {last}) as g))"
            )


def _spans(count, sizes):
    first, sizes = 0, cycle(sizes)
    while first < count:
        end = min(count, first + next(sizes))
        yield first, end - 1
        first = end


def digest(db, table="docs"):
    return db(f"select count(*), sum(hashtextextended(t::text, 0)) from {table} t")


def check(p, replica="docs", table=None):
    with ThreadPoolExecutor() as pool:
        copy, original = pool.map(digest, (p.target, p.source), (replica, table or replica))
    assert copy == original, f"{replica} is {copy}, and the source has {original}"


def capture(p, tables=("docs",), sections="[tables.docs]", top=""):
    """Make empty tables, and a pipeline that has loaded them."""
    for table in tables:
        p.source(f"create table {table} ({COLUMNS})")
    p.configure(sections, top=f'owner = "bench"\n{top}').setup().drain()


def write(p, changes, tables=("docs",), sizes=LARGE):
    for statements in zip(*(history(changes // len(tables), table, sizes) for table in tables), strict=True):
        for statement in statements:
            p.source(statement)


def fill(db, rows, kind=""):
    db(f"create {kind} table docs ({COLUMNS.replace('primary key', '')}); {insert('docs', 1, rows)}")
    db("alter table docs add primary key (id)")
    db("vacuum analyze docs")
