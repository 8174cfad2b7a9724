"""Transactions drawn from a seed, each as a list of (session, SQL).

The "writer" does the work. The "owner" changes tables after the writer has its snapshot, and the "bystander" has a
transaction of its own that overlaps the writer's.
"""

from tests.transactions.writes import Writes

ISOLATION = ["read committed"] * 3 + ["repeatable read"] * 2 + ["serializable"]
SETTINGS = [
    *("datestyle = 'SQL, DMY'", "datestyle = German", "datestyle = 'Postgres, MDY'", "intervalstyle = sql_standard"),
    *("timezone = 'Asia/Kathmandu'", "timezone = 'Europe/Amsterdam'", "extra_float_digits = -5"),
    *("search_path = ''", "search_path = shadow, public", "bytea_output = escape", "array_nulls = off"),
    *("session_replication_role = replica", "quote_all_identifiers = on"),
]


class Scripts:
    def __init__(self, rng, schema, *, watched):
        """A running consumer halts a table whose excluded column is renamed, so `watched` leaves that out."""
        self._watched = watched
        self.rng, self.tables, self._writes = rng, schema.tables, Writes(rng)

    def draw(self):
        rng = self.rng
        begin = f"begin isolation level {rng.choice(ISOLATION)}"
        settings = [f"set local {one}" for one in rng.sample(SETTINGS, rng.choice([0, 0, 1, 3]))]
        start = [("writer", "; ".join([begin, *settings, "select 1"]))]
        if rng.random() < 0.25:
            start.append(("owner", self._ddl(rng.choice(self.tables))))
        work = [("writer", sql) for _ in range(rng.choice([1, 2, 3, 6])) for sql in self._work(rng.choice(self.tables))]
        work.append(("writer", "rollback" if rng.random() < 0.05 else "commit"))
        if rng.random() < 0.3:
            write = f"insert into aside values ({rng.randrange(3)}, 0) on conflict (id) do update set n = aside.n + 1"
            first = rng.randrange(len(work))
            work.insert(first, ("bystander", f"{begin}; {write}"))
            work.insert(rng.randint(first + 1, len(work)), ("bystander", "commit"))
        return start + work

    def _work(self, t):
        write, chance = self._writes.any(t), self.rng.random()
        if chance < 0.1:
            return ["savepoint s", write, self.rng.choice(["rollback to s", "rollback to s", "release s"])]
        if chance < 0.15:
            return [write, self.rng.choice(["set constraints all immediate", "reset all"])]
        if chance < 0.2 and t.layout != "partition":
            return ["set constraints all immediate", self._reshape(t), write]
        if chance < 0.22:
            away, back = f"alter table {t.sql} rename to away", f"alter table public.away rename to {t.name}"
            return ["set constraints all immediate", away, "update public.away set n = n + 1 where n % 4 = 0", back]
        return [write]

    def _reshape(self, t):
        """The replica has none of these columns, so it need not follow."""
        column = f"extra_{self.rng.randrange(2)}"
        add = f"add if not exists {column} {self.rng.choice(['int', 'json', 'text default $$a,(b$$'])}"
        return f"alter table {t.sql} {self.rng.choice([add, add, f'drop if exists {column}'])}"

    def _ddl(self, t):
        if t.layout in ("child", "partition") and self.rng.random() < 0.6:
            return t.join_or_leave()
        if t.layout != "partition" and t.secret and not self._watched and self.rng.random() < 0.4:
            old, t.secret = t.secret, "hidden" if t.secret == "secret" else "secret"
            return f"alter table {t.sql} rename {old} to {t.secret}"
        menu = [
            f"create index on {t.sql} (n)",
            f"vacuum full {t.sql}",
            f"alter table {t.sql} alter up set default null",
        ]
        return self.rng.choice(menu + [self._reshape(t)] * 4 * (t.layout != "partition"))
