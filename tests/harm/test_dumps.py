"""Whoever could run pg_dump before another role's set-up still can, and nobody else gains a row."""

import subprocess

import psycopg
import pytest

from tests.support.pipeline import KAFKA
from tests.support.servers import psql
from tieout.stack import system


def roles(p, db, *names):
    """The first owns the database."""
    made = [f"{p.name}_{name}" for name in names]
    db("".join(f"create role {role} login password 'role-secret';" for role in made))
    db(f"alter database {db.name} owner to {made[0]}")
    return made


def dsn(db, role):
    return f"postgresql://{role}:role-secret@127.0.0.1:{db.server.port}/{db.name}"


def dump_error(db, role):
    return subprocess.run([system.postgres_bin() / "pg_dump", dsn(db, role)], capture_output=True, text=True).stderr


def readable(db, role):
    return {
        name
        for (name,) in db(
            """select relname from pg_class where relkind in ('r', 'v') and has_table_privilege(%s, oid, 'select')
               and relnamespace::regnamespace::text !~ '^(pg_catalog|information_schema)$'""",
            role,
        )
    }


@pytest.mark.parametrize("by", ["setup", "a DBA"])
def test_the_source(p, by):
    owner, backups, backup, partial = roles(p, p.source, "owner", "backups", "backup", "partial")
    p.source(
        f"""set role {owner}; create table t (id serial primary key); create table secret (id int primary key);
            create table outbox (id uuid, aggregatetype text, aggregateid text, type text, payload text);
            grant select on all tables in schema public to {backups}; grant select on t_id_seq to {backups}, {partial};
            grant select on t, outbox to {partial}; reset role; grant {backups} to {backup}"""
    )
    assert dump_error(p.source, owner) == dump_error(p.source, backup) == ""
    p.configure("[tables.t]\n[tables.secret]", relay=True)
    file = p.folder / "tieout.toml"
    file.write_text(file.read_text().replace("[source]", '[source]\noutbox = "outbox"'))
    if by == "a DBA":
        assert psql(p.source.dsn, p.cli("sql", "install")).returncode == 0
    p.setup(skip=["source"] * (by == "a DBA"))

    assert dump_error(p.source, owner) == dump_error(p.source, backup) == ""
    assert readable(p.source, partial) == {"t", "outbox"}
    # To read our tables is not to write messages.
    callable_as_owner = """select proname from pg_proc where prosecdef and has_function_privilege(%s, oid, 'execute')
                           and has_schema_privilege(%s, pronamespace, 'usage')"""
    assert p.source(callable_as_owner, backup, backup) == []
    p.source(f"revoke {backups} from {backup}")
    assert readable(p.source, backup) == set()


def test_a_role_that_may_not_see_every_row_gains_nothing_or_loses_it_again(p):
    owner, tenant, shop = roles(p, p.source, "owner", "tenant", "shop")
    p.source(f"set role {owner}; create table t (id int primary key); grant select on t to {shop}; reset role")
    p.configure('[tables."*"]', relay=True).setup()
    assert "changelog" in readable(p.source, shop)
    p.source(f"grant insert, select (id) on tieout.outbox to {shop}; grant usage on tieout.outbox_seq to {shop}")

    p.source(
        f"""set role {owner}; create table wages (id int primary key); alter table wages enable row level security;
            grant select on t, wages to {tenant}, {shop}; reset role"""
    )
    p.setup()
    assert readable(p.source, tenant) == readable(p.source, shop) == {"t", "wages"}
    assert dump_error(p.source, owner) == ""
    with psycopg.connect(dsn(p.source, shop)) as conn:
        conn.execute("select tieout.emit('a', 'k', 'T', '1')")


def test_the_target_with_replicas_and_ledgers_that_are_made_later(p):
    owner, us, stranger = roles(p, p.target, "owner", "us", "stranger")
    p.target(f"grant create on database {p.name} to {us}; grant create on schema public to {us}")
    p.env["TIEOUT_TARGET_DSN"] = dsn(p.target, us)
    p.source("create table t (id int primary key); create schema sales; create table sales.later (id int primary key)")
    for sections in ("[tables.t]", '[tables.t]\n[tables."sales.later"]'):
        p.configure(sections, relay=True).setup()
        assert dump_error(p.target, owner) == ""
        assert readable(p.target, stranger) == set()


def test_a_target_that_needs_no_setup(p, pipelines):
    (owner,) = roles(p, p.target, "owner")
    publisher = pipelines(source=p.source).configure(target=False, relay=True).setup()
    publisher.start()
    subscriber = pipelines(target=p.target).configure(
        top=f'subscribe = ["{publisher.name}"]', stream=KAFKA, source=False
    )
    subscriber.drain()
    assert dump_error(p.target, owner) == ""

    p.source("create table t (id int primary key)")
    p.target(f"create table t (id int primary key); alter table t owner to {owner}")
    p.configure(stream="").cli("reconcile")
    assert dump_error(p.target, owner) == ""
