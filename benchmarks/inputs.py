"""The tiny, large and awkward inputs of `wide`."""

from dataclasses import dataclass

from benchmarks import workload


@dataclass
class Input:
    """`columns` come before `amount`, and `values` gives them for the row `g`. Sizes are before --scale."""

    rows: int
    events: int = 100
    columns: str = "id bigint primary key"
    values: str = "g"
    key: tuple[str, ...] = ("1",)  # of the first row
    tables: int = 1
    hot_updates: int = 0
    event_keys: int = 1_000_000
    payload_bytes: int = 10
    ledger: bool = False  # its rows are put straight into replica and ledger, in place of a first load
    inbox: int = 0

    @property
    def names(self):
        return [f"docs{number}" for number in range(self.tables)]

    def create(self, db, table):
        db(f"create table {table} ({self.columns}, amount int)")

    def insert(self, db, table, rows):
        db(f"insert into {table} select {self.values}, 0 from generate_series(1, {rows}) as g; analyze {table}")

    def fill_ledger(self, p, rows):
        self.insert(p.target, "docs0", rows)
        p.target(
            f"""insert into {p.state}.ledger_1
                select g, born, null, '{{"id": "' || g || '", "amount": "0"}}'
                from {p.state}.tables, generate_series(1, {rows}) as g;
                update {p.state}.tables set loaded = true, loaded_rows = {rows}; analyze {p.state}.ledger_1"""
        )

    def fill_inbox(self, p, rows):
        """Ids are spread over their whole range, as random ones are, and written in order, which is far quicker."""
        p.target(
            f"""insert into {p.state}.inbox
                select (lpad(to_hex(g * {(1 << 32) // (rows + 1)}), 8, '0') || left(md5(g::text), 24))::uuid,
                       now() - interval '1 day'
                from generate_series(1::bigint, {rows}) as g; analyze {p.state}.inbox"""
        )

    def check(self, p):
        for table in self.names:
            workload.check(p, table)


INPUTS = {
    "tiny": Input(rows=10, events=10),
    "200-columns": Input(
        rows=20_000,
        columns="id bigint primary key, " + ", ".join(f"n{n} numeric(14, 2), t{n} text" for n in range(99)),
        values="g, " + ", ".join(f"g * 1.37 + {n}, 'Text ' || g + {n}" for n in range(99)),
    ),
    "100kB-values": Input(
        rows=1000,
        events=1000,
        columns="id bigint primary key, body text",
        values="g, (select string_agg(md5(g || '.' || part), '') from generate_series(1, 3125) as part)",
        payload_bytes=100_000,
    ),
    "composite-text-keys": Input(
        rows=200_000,
        columns="org text, doc_no text, line text, primary key (org, doc_no, line)",
        values="'Société ' || g % 7, 'DOC-' || md5(g::text), 'line ' || g % 3",
        key=("Société 1", "DOC-c4ca4238a0b923820dcc509a6f75849b", "line 1"),
    ),
    "hot-key": Input(rows=1, hot_updates=50_000, events=20_000, event_keys=1),
    "70-tables": Input(rows=2000, tables=70),
    "10M-ledger": Input(rows=10_000_000, ledger=True),
    "10M-inbox": Input(rows=10, events=20_000, inbox=10_000_000),
}
