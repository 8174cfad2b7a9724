"""A source's schema drawn from a seed: tables, and the triggers and functions that write them behind a statement."""

from tests.transactions import values
from tests.transactions.tables import Table
from tests.transactions.writes import FEW, MANY, Writes


class Schema:
    def __init__(self, rng):
        self.rng, self._writes = rng, Writes(rng)
        self.tables = [Table(rng, f"t{n}", is_root=n == 0) for n in range(3)]
        self.columns = {t.name: t.columns for t in self.tables} | {"aside": "id, n"}
        self.sections = "".join(t.section for t in self.tables) + "[tables.aside]\n"
        self.sql = ["create schema shadow", "create table aside (id int primary key, n int)"]
        self.sql += [statement for t in self.tables for statement in t.create()]
        for t in self.tables:
            self.sql += [self._writes.upsert(t, f"generate_series(0, {FEW}, 2) g"), self._function(t)]
            if t.layout in ("child", "partition") and rng.random() < 0.5:
                self.sql.append(t.join_or_leave())
        self.sql += [self._trigger(rng.choice(self.tables), n) for n in range(rng.choice([0, 2, 4, 6]))]

    @property
    def script(self):
        return ";\n".join([*values.SQL, *self.sql])

    def _same_row(self, t, key):
        """A write to the very row that the outer statement is writing."""
        where = f"where ({t.key_of('t')}) = ({key})"
        update, delete = f"update {t.sql} t set n = t.n + 2 {where}", f"delete from {t.sql} t {where}"
        revive = f"insert into {t.sql} ({t.key}, n, note) values ({key}, 2, 'revived') on conflict do nothing"
        return self.rng.choice([update, update, delete, revive, f"{delete}; {revive}", f"{update}; {revive}"])

    def _elsewhere(self, t):
        write = self._writes.simple(self.rng.choice([t, *self.tables]))
        undone = f"begin {write}; raise exception 'undo'; exception when raise_exception then null; end"
        return self.rng.choice([write, write, write, undone])

    def _function(self, t):
        size = t.key.count(",") + 1
        key, n = ", ".join(f"${place + 1}" for place in range(size)), f"${size + 1}"
        types = ", ".join(f"{t.name}.{column}%type" for column in [*t.key.split(", "), "n"])
        return f"""create function meddle_{t.name}({types}) returns int language plpgsql as $$ begin
            if {n} % 2 = 0 then {self._same_row(t, key)}; end if;
            if {n} % 5 = 0 then {self._elsewhere(t)}; end if;
            return 0; end $$"""

    def _trigger(self, t, number):
        """Triggers fire in the order of their names, so these come both before and after tieout's."""
        rng, name = self.rng, f"{self.rng.choice('az')}_{number}"
        timing = rng.choice(["before", "after", "after", "deferred"])
        level = "row" if timing == "deferred" else rng.choice(["row", "row", "statement"])
        events = rng.sample(["insert", "update", "delete"], rng.randint(1, 3))
        condition, body = f"pg_trigger_depth() <= {rng.choice([1, 1, 2])}", self._elsewhere(t)
        if level == "row":
            condition += f" and r.n < {MANY} and r.n % 4 = {rng.randrange(4)}"
            if timing == "before":  # PostgreSQL refuses most other writes to rows that the statement has yet to reach
                replace = f"if tg_op = 'INSERT' then delete from {t.sql} where ({t.key}) = ({t.key_of('r')}); end if"
                other = self._writes.simple(rng.choice([one for one in self.tables if one is not t]))
                body = rng.choice([replace, replace, other, "r.note := 'rewritten'", "return null"])
            elif rng.random() < 0.7:
                body = self._same_row(t, t.key_of("r"))
        kind, when, deferred = (
            ("constraint ", "after", " initially deferred") if timing == "deferred" else ("", timing, "")
        )
        return f"""create function {name}() returns trigger language plpgsql as $$ declare r record; begin
            if tg_op = 'DELETE' then r := old; else r := new; end if;
            if {condition} then {body}; end if;
            return r; end $$;
            create {kind}trigger {name} {when} {" or ".join(events)} on {t.name}{deferred}
            for each {level} execute function {name}()"""
