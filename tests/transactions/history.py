"""Runs a seed's transactions on the source, and keeps each state that it had."""

import contextlib
import random

import psycopg

from tests.support.pipeline import Sql
from tests.transactions.schemas import Schema
from tests.transactions.scripts import Scripts
from tests.transactions.tables import SECRET

# The order in which a statement meets rows can decide whether it fails, so statistics must not choose its plan.
PLANS = "-c enable_indexscan=off -c enable_bitmapscan=off -c enable_hashjoin=off -c enable_mergejoin=off"
SESSION = {"autocommit": True, "prepare_threshold": None, "options": PLANS}


def execute(conn, sql):
    statement, is_copy, rows = sql.partition(" from stdin;\n")
    if not is_copy:
        conn.execute(sql)
        return
    with conn.cursor().copy(f"{statement} from stdin") as copy:
        copy.write(rows.removesuffix("\\."))


class History:
    def __init__(self, p, seed):
        self.p, self.seed, rng = p, seed, random.Random(seed)
        self.schema = Schema(rng)
        self._scripts = Scripts(rng, self.schema, watched=p.has_kafka)
        self.digests = [
            f"select count(*), sum(hashtextextended(row({columns})::text, 0)) from {table}"
            for table, columns in self.schema.columns.items()
        ]
        self.log, self.states, self.committed, self._lasting = [], [], 0, []
        self._twin, self._sessions = None, {}

    def __enter__(self):
        self.p.source(self.schema.script)
        self._sessions = {name: self.p.source.connect(**SESSION) for name in ("writer", "owner", "bystander")}
        self.states.append(self.state(self.p.source))
        return self

    def __exit__(self, failure, *_):
        for conn in self._sessions.values():
            conn.close()
        if self._twin:
            self._twin.drop()
        if failure:
            print(f"-- Seed {self.seed}", self.schema.sections, f"{self.schema.script};", *self.log, sep="\n")

    def state(self, db):
        return tuple(db(digest)[0] for digest in self.digests)

    def transact(self):
        """Run the next transaction. It may fail, but only as it does without tieout."""
        done, error = [], None
        for session, sql in self._scripts.draw():
            if error and session == "writer":
                continue
            self.log.append(f"/* {session} */ {sql}" + ";" * (not sql.endswith("\\.")))
            done += [sql] * (session == "writer")
            try:
                execute(self._sessions[session], sql)
            except psycopg.Error as raised:
                if session != "writer":
                    raise
                error = raised
                self._sessions[session].rollback()
                self.log.append(f"/* writer */ rollback;  -- {error.diag.message_primary!r}")
                continue
            if session == "owner":
                self._lasting.append(sql)
            if sql == "commit":
                self._note_commit(session)
        if error:
            assert self._failure_of_twin(done) == error.sqlstate, f"capture failed a write: {error}"

    def _note_commit(self, session):
        """The bystander writes only the last table, and the writer may hold locks on the others."""
        self.log.append(f"-- state {len(self.states)}")
        if session == "writer":
            self.committed += 1
            self.states.append(self.state(self.p.source))
        else:
            self.states.append((*self.states[-1][:-1], *self.p.source(self.digests[-1])))

    def _failure_of_twin(self, statements):
        """The twin is given the source's rows first, in the same order, since the order can decide what fails."""
        if not self._twin:
            self._twin = Sql(self.p.source.server, f"{self.p.name}_twin")
            self._twin(self.schema.script)
        while self._lasting:
            self._twin(self._lasting.pop(0))
        with contextlib.closing(self._twin.connect(**SESSION)) as twin:
            self._copy_rows(twin)
            try:
                for sql in statements:
                    execute(twin, "set constraints all immediate" if sql == "commit" else sql)
            except psycopg.Error as error:
                return error.sqlstate
        return None

    def _copy_rows(self, twin):
        tables = {t.name: t.columns for t in self.schema.tables}
        tables |= {f"{t.name}_sibling": t.columns for t in self.schema.tables if t.layout == "partition"}
        twin.execute(f"set session_replication_role = replica; truncate {', '.join(tables)}")
        for table, columns in tables.items():
            with (
                self._sessions["owner"].cursor().copy(f"copy (select {columns} from {table}) to stdout") as rows,
                twin.cursor().copy(f"copy {table} ({columns}) from stdin") as copy,
            ):
                copy.write(b"".join(rows))
        twin.execute("reset session_replication_role")

    def differences(self):
        """The first few rows that only one side has."""
        found = []
        for table, columns in self.schema.columns.items():
            query = f"select row({columns})::text from {table}"
            source, target = set(self.p.source(query)), set(self.p.target(query))
            found += [f"{table}: only the source has {row[:200]!r}" for (row,) in sorted(source - target)[:5]]
            found += [f"{table}: only the replica has {row[:200]!r}" for (row,) in sorted(target - source)[:5]]
        return found

    def out_of_order(self, seen):
        """What is wrong with the states that a reader of the replica has seen, one after another."""
        place = 0
        for state in seen:
            if state in self.states[place:]:
                place = self.states.index(state, place)
            elif state in self.states:
                yield f"went back from state {place} to state {self.states.index(state)}"
            else:
                tables = zip(self.schema.columns, state, zip(*self.states[place:], strict=True), strict=True)
                each = {name: place + had.index(digest) if digest in had else None for name, digest, had in tables}
                yield f"after state {place}, a state that the source never had; each table's is {each}"


def leaks(p):
    """The tables of the source's capture schema that hold an excluded value."""
    tables = p.source("select format('%%I.%%I', schemaname, tablename) from pg_tables where schemaname = %s", p.capture)
    assert tables
    pattern = f"{SECRET}|{SECRET.encode().hex()}"
    return [table for (table,) in tables if p.source(f"select from {table} t where t::text ~ %s limit 1", pattern)]
