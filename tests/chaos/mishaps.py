"""A model of two databases, and of what their owners do to them. It imports nothing of tieout."""

import contextlib
import itertools

import psycopg

ROWS = 60
TABLES = {"plain": "", "parts": "", "logged": 'capture = "wal"', "polled": 'capture = "poll"\ninterval = "1s"'}
SECTIONS = "".join(f"[tables.{name}]\n{settings}\n" for name, settings in TABLES.items())


class World:
    """Each method of `MENU` does one thing to a table, and leaves the model true."""

    MENU = (
        *("write_source", "truncate_source", "write_unseen", "rewrite_source", "add_column", "rename_label"),
        *("widen_column", "crash_source", "edit_replica", "edit_replica_unseen", "empty_replica", "remake_replica"),
        *("drop_replica", "rewrite_replica", "add_replica_trigger", "crash_target", "kill_consumer"),
        *("disable_capture", "stop_connector", "change_key", "drop_column"),
    )

    def __init__(self, p, rng):
        self.p, self.rng, self._numbers = p, rng, itertools.count(1000)
        self.columns = {name: {"id": "int", "n": "int", "mood": "mood", "note": "text"} for name in TABLES}
        self.keys = dict.fromkeys(TABLES, "id")
        self.label = "sad"
        self.chores = []  # what only a person can do: the words by which status must ask for it, and the SQL
        for db in (p.source, p.target):
            db("create type mood as enum ('sad', 'glad')")
        for name in TABLES:
            p.source(self._create(name))
            self._fill(name)
        p.target(self._create("parts"))

    def _create(self, name):
        columns = ", ".join(f"{column} {type}" for column, type in self.columns[name].items())
        table = f"create table {name} ({columns}, primary key ({self.keys[name]}))"
        if name != "parts":
            return table
        return f"""{table} partition by range (id); create table high partition of parts default;
                   create table low partition of parts for values from (minvalue) to ({ROWS // 2})"""

    def _fill(self, name):
        self.p.source(f"""insert into {name} (id, n, mood) select g, g, (enum_range(null::mood))[1 + g % 2]
                          from generate_series(1, {ROWS}) g on conflict do nothing""")

    def _write(self, name):
        id, new = self.rng.randint(1, ROWS), next(self._numbers)
        return self.rng.choice(
            [
                f"update {name} set n = {new} where id = {id}",
                f"update {name} set note = '{new}' where id % 7 = {id % 7}",
                f"update {name} set id = {new} where id = {id}",
                f"delete from {name} where id = {id}",
                f"insert into {name} (id, n) values ({new}, 0)",
            ]
        )

    def _meddle(self, statement):
        """The replica may be gone or lack a column just now, and a write can deadlock with the consumer's."""
        with contextlib.suppress(psycopg.ProgrammingError, psycopg.errors.DeadlockDetected):
            self.p.target(statement)
            return True

    def differences(self):
        """The tables that differ, by SQL alone."""

        def rows(db, name):
            try:
                return db(f"select to_jsonb(t) from {name} t order by id")
            except psycopg.errors.UndefinedTable:
                return None

        return [name for name in TABLES if rows(self.p.source, name) != rows(self.p.target, name)]

    def write_source(self, name):
        for _ in range(self.rng.randint(1, 8)):
            self.p.source(self._write(name))

    def truncate_source(self, name):
        self.p.source(f"truncate {'low' if name == 'parts' else name}")
        self._fill(name)

    def write_unseen(self, name):
        write = self._write(name)
        self.p.source(f"alter table {name} disable trigger user; {write}; alter table {name} enable trigger user")

    def rewrite_source(self, name):
        self.p.source(f"alter table {name} alter note type text using '{next(self._numbers)}'")

    def add_column(self, name):
        self.columns[name][column := f"c{next(self._numbers)}"] = "int"
        self.p.source(f"alter table {name} add {column} int default 7")

    def rename_label(self, _):
        old, self.label = self.label, f"mood{next(self._numbers)}"
        self.p.source(f"alter type mood rename value '{old}' to '{self.label}'")

    def widen_column(self, name):
        self.columns[name]["n"] = "bigint"
        self.p.source(widen := f"alter table {name} alter n type bigint")
        self.chores.append((f"Do the same to public.{name}.n", widen))

    def drop_column(self, name):
        if (column := list(self.columns[name])[-1]).startswith("c"):
            del self.columns[name][column]
            self.p.source(drop := f"alter table {name} drop {column}")
            self.chores.append((f"{column}( of {name} was dropped|: it was dropped)", drop))

    def change_key(self, name):
        """The replica's owner follows at once."""
        self.columns[name]["rev"], self.keys[name] = "int default 1", "id, rev" if self.keys[name] == "id" else "id"
        rekey = f"""alter table {name} add if not exists rev int default 1;
                    alter table {name} drop constraint {name}_pkey, add primary key ({self.keys[name]})"""
        self.p.source(rekey)
        self._meddle(rekey)
        self.write_source(name)

    def disable_capture(self, name):
        self.p.source(f"alter table {name} disable trigger user")
        self.write_source(name)

    def stop_connector(self, name):
        self.p.connect.stop()
        self.write_source(name)

    def crash_source(self, name):
        self._crash(self.p.source, name)
        self._fill(name)

    def crash_target(self, name):
        self._crash(self.p.target, name)

    def _crash(self, db, name):
        """It first makes the table unlogged, and waits for nobody to notice."""
        with contextlib.suppress(psycopg.Error):  # a published table cannot be
            db(f"alter table {'low' if name == 'parts' else name} set unlogged")
        db.disconnect()
        db.server.kill()
        db.server.start()

    def edit_replica(self, name):
        role = self.rng.choice(["origin", "replica"])
        self._meddle(f"set local session_replication_role = {role}; {self._write(name)}")

    def edit_replica_unseen(self, name):
        self._meddle(
            f"alter table {name} disable trigger all; {self._write(name)}; alter table {name} enable trigger all"
        )

    def empty_replica(self, name):
        self._meddle(self.rng.choice([f"truncate {name}", f"delete from {name}", "truncate high"]))

    def remake_replica(self, name):
        self._meddle(f"drop table {name}; {self._create(name)}")

    def drop_replica(self, name):
        self._meddle(f"drop table {name}")

    def rewrite_replica(self, name):
        self._meddle(f"alter table {name} alter note type text using case when id % 9 > 0 then note else 'lost' end")

    def add_replica_trigger(self, name):
        body, trigger = self.rng.choice(["return null", "new.n := -1; return new"]), f"f{next(self._numbers)}"
        if self._meddle(f"""
            create function {trigger}() returns trigger language plpgsql as $$ begin {body}; end $$;
            create trigger {trigger} before insert or update on {name} for each row execute function {trigger}();
            alter table {name} enable always trigger {trigger}"""):
            self.chores.append(("trigger (or rule|on the replica)", f"drop function {trigger} cascade"))
        self.write_source(name)

    def kill_consumer(self, name):
        self.p.processes[-1].kill()
        self.p.processes[-1].wait()
        self.write_source(name)
