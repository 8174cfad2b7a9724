"""init, setup, doctor and teardown, and what each says to bad input."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from importlib import resources

import httpx
import pytest

from tests.support.docs import blocks
from tests.support.pipeline import STREAM, eventually
from tieout.model.errors import ConfigError, TieoutError
from tieout.stack import postgres, system
from tieout.stack.local import free_port
from tieout.stack.postgres import Postgres
from tieout.stack.service import port_is_open


def leftovers(p):
    ours = """select nspname::text from pg_namespace where nspname like 'tieout%%' union all select pubname
              from pg_publication
              union all select slot_name from pg_replication_slots where database = current_database()
              union all select tgname from pg_trigger where not tgisinternal union all select extname
                from pg_extension where oid > 16383"""
    return [*p.source(ours), *p.target(ours), *p.cluster.topics(p.topics), *(p.connect.settings() or ())]


def psql(dsn, *arguments, input=None):
    subprocess.run(
        [system.postgres_bin() / "psql", "-v", "ON_ERROR_STOP=1", *arguments, dsn], input=input, check=True, text=True
    )


def test_from_init_to_teardown(p):
    p.source(
        """create table docs (id int primary key, day date, amount numeric);
           insert into docs values (1, '2031-01-01', 5);
           create schema "O'dd"; create table "O'dd"."a ""b"" c" (code text not null unique);
           create table knock (door int)"""
    )
    assert "with 2 tables" in p.cli("init")
    assert "# [tables.knock]\n# knock has no primary key" in (p.folder / "tieout.toml").read_text()
    assert "exists already" in p.cli("init", status=2)
    plan = p.cli("setup", "--dry-run")
    assert "would create the table docs in the target" in plan
    assert "would need about" in plan
    assert leftovers(p) == []

    p.cli("setup")
    assert "✓" not in p.cli("setup")
    assert p.cli("setup", "--dry-run").count("would") == 1  # the disk that it needs
    p.source("""insert into "O'dd"."a ""b"" c" values ('x')""")
    p.drain()
    p.assert_agrees("docs", '"O\'dd"."a ""b"" c"')
    findings = p.json("doctor")
    assert [finding["text"][:18] for finding in findings if finding["level"] != "ok"] == [
        "Kafka has 1 of the",
        "Nothing would tell",
        "There is no `owner",
    ]

    password = p.source.server._password
    p.connect.put(p.connect.settings() | {"poll.interval.ms": "500"})
    assert "poll.interval.ms is not what tieout.toml asks for" in p.cli("doctor", status=1)
    assert password not in p.cli("connector", "print")
    assert "STOPPED" in p.cli("connector", "pause")
    assert f"connector tieout-{p.name} is STOPPED" in p.cli("status", status=1)
    assert "RUNNING" in p.cli("connector", "resume")

    assert "--yes" in p.cli("teardown", status=2)
    p.cli("teardown", "--yes", "--outbox")
    assert leftovers(p) == []
    p.source("update docs set amount = 6")
    assert p.target("select amount from docs") == [(5,)]
    p.setup().drain()
    p.assert_agrees("docs")


def test_setup_revives_a_failed_task_and_shows_why_it_failed(p):
    p.configure().setup()
    p.source("alter table tieout.outbox drop constraint payload_is_at_most_900000_bytes")
    p.source(
        "insert into tieout.outbox (aggregatetype, aggregateid, type, payload) values ('a', 'k', 'T', repeat('x', "
        "1100000))"
    )
    eventually(lambda: p.connect.status().state, "FAILED")
    assert "RecordTooLargeException" in p.problems()
    with pytest.raises(TieoutError, match="RecordTooLargeException"):
        p.setup()
    p.connect.stop()
    p.advance_slot()
    p.connect.forget_offsets()
    assert p.setup().connect.status().state == "RUNNING"


def test_bad_input_gets_one_message_and_installs_nothing(p):
    p.source(
        """create table docs (id int primary key, n int); create table knock (door int, who text);
           create table rung (pos int primary key deferrable); create table narrow (id int primary key)"""
    )
    p.target("create table narrow (id int, needed int not null)")
    nobody = free_port()
    p.source(f"create role {p.name} login password 'hunter2x'")
    weak = {"TIEOUT_SOURCE_DSN": f"postgresql://{p.name}:hunter2x@127.0.0.1:{p.stack.source.port}/{p.name}"}
    cases = [
        ("[tables.dosc]", {}, "no table 'dosc'. Did you mean 'docs'?"),
        ("[tables.knock]", {}, "knock has no primary key"),
        ("[tables.rung]", {}, "DEFERRABLE"),
        ("[tables.narrow]", {}, "no unique index on the key"),
        ('[tables.docs]\nexclude = ["m"]', {}, "names 'm', which is not one of its columns"),
        ('[tables.docs]\nwhere = "m > 1"', {}, 'column "m" does not exist'),
        ('[tables."d*"]\nexclude = ["n"]\n[tables."do*"]', {}, "Both 'd*' and 'do*' match docs"),
        ('[tables."nope.*"]', {}, "No table in the source matches"),
        ('[connect.config]\n"errors.tolerance" = "all"', {}, "could lose or reorder changes"),
        ('[connect.config]\n"max.batch.size" = "many"', {}, "Connect refuses the connector. max.batch.size"),
        ("[tables.docs]", weak, "GRANT SELECT ON"),
        ("", weak, "REPLICATION"),
        (
            "",
            {"TIEOUT_SOURCE_DSN": weak["TIEOUT_SOURCE_DSN"].replace("hunter2x", "hunter3x")},
            "password authentication failed",
        ),
        ("", {"TIEOUT_SOURCE_DSN": "postgresql://me:hunter@2x@localhost/db"}, "write @ as %40"),
        ("", {"TIEOUT_TARGET_DSN": f"postgresql://me:hunter2x@127.0.0.1:{nobody}/db"}, "Cannot connect to the target"),
        ("", {"TIEOUT_CONNECT_URL": f"http://me:hunter2x@127.0.0.1:{nobody}"}, "Connect does not answer"),
        ("[tables.docs]", {"TIEOUT_TARGET_DSN": p.source.dsn}, "copied onto itself"),
    ]
    good = dict(p.env)
    for sections, env, expected in cases:
        p.env = good | env
        with pytest.raises(TieoutError) as refusal:
            p.configure(sections).setup()
        assert expected in str(refusal.value)
        assert "hunter" not in str(refusal.value)
    p.env = good
    assert "Kafka does not answer" in p.cli("setup", status=1, env={"TIEOUT_KAFKA": f"127.0.0.1:{nobody}"})
    assert "Run: tieout setup" in p.drain(status=2)
    assert "No such configuration property" in p.configure(stream=STREAM.replace("session.", "sesion.")).cli(
        "setup", status=2
    )
    assert leftovers(p) == []


def test_a_source_without_logical_decoding_is_told_what_to_change(p, tmp_path, monkeypatch):
    monkeypatch.setitem(postgres._SETTINGS, "wal_level", "replica")
    server = Postgres("plain", tmp_path, free_port(), "secret")
    with contextlib.ExitStack() as stack:
        stack.callback(server.delete)
        stack.callback(server.kill)
        server.start()
        said = p.configure().cli("setup", status=2, env={"TIEOUT_SOURCE_DSN": server.dsn()})
    assert "ALTER SYSTEM SET wal_level = logical" in said


def test_a_pooler_is_refused_at_the_start(p):
    port, server = free_port(), p.stack.target
    settings = f"""[databases]\n* = host=127.0.0.1 port={server.port} user=postgres password={server._password}
[pgbouncer]\nlisten_addr=127.0.0.1\nlisten_port={port}\nunix_socket_dir=\nauth_type=any\npool_mode=transaction\n"""
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as file:
        print(settings, file=file, flush=True)
        os.fchmod(file.fileno(), 0o644)
        with subprocess.Popen(
            [shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", "-q", file.name], **server.spawn_options()
        ) as pooler:
            try:
                eventually(lambda: port_is_open(port))
                said = p.configure().drain(
                    status=2, env={"TIEOUT_TARGET_DSN": f"postgresql://postgres@127.0.0.1:{port}/{p.name}"}
                )
            finally:
                pooler.kill()
    assert "leads to a connection pooler" in said


def test_a_dba_applies_the_sql_and_nobody_else_is_a_superuser(p):
    page = blocks("docs/how-to/locked-down.md")
    us, shop = f"{p.name}_tieout", f"{p.name}_shop"
    script, settings = (
        re.sub(r"\b(tieout|debezium|shop)\b", rf"{p.name}_\1", page[kind]) for kind in ("sql source", "toml")
    )
    p.source(script + "insert into documents values (1)")
    p.target(
        f"create role {us} login password 'first-secret'; grant create on database {p.name} to {us}; "
        f"grant create on schema public to {us}"
    )
    for side in ("source", "target"):
        p.env[f"TIEOUT_{side.upper()}_DSN"] = (
            f"postgresql://{us}:first-secret@127.0.0.1:{getattr(p.stack, side).port}/{p.name}"
        )
    p.configure(settings, source=False)
    assert "tieout sql install" in p.cli("setup", "--skip", "source", status=2)

    for command in ("install", "upgrade"):
        psql(p.source.dsn, input=p.cli("sql", command))
    p.cli("setup", "--skip", "source")
    p.source(f"insert into documents values (2); set role {shop}; select tieout.emit('a', 'k', 'T', '1'); reset role")
    p.drain()
    p.assert_agrees("documents")
    assert p.status().unhandled == {"a T": 1}
    assert "agreed" in p.cli("reconcile")
    p.source("alter table documents add passport text")
    assert "do not have the key" in p.configure(settings + 'exclude = ["passport"]', source=False).cli(
        "setup", "--skip", "source", status=2
    )

    p.cli("teardown", "--yes", "--skip", "source")
    eventually(
        lambda: p.source("select active from pg_replication_slots where database = current_database()"), [(False,)]
    )
    psql(p.source.dsn, input=p.cli("sql", "uninstall", "--outbox"))
    assert leftovers(p) == []


def test_an_owner_who_is_no_superuser_can_set_up_and_foreign_keys_name_their_grant(p):
    for side in ("source", "target"):
        db = getattr(p, side)
        db(f"create role {p.name} login replication password 'owner-secret'; alter database {p.name} owner to {p.name}")
        db(f"set role {p.name}; create table t (id int primary key, parent int references t); reset role")
        p.env[f"TIEOUT_{side.upper()}_DSN"] = f"postgresql://{p.name}:owner-secret@127.0.0.1:{db.server.port}/{p.name}"
    with pytest.raises(ConfigError, match="GRANT SET ON PARAMETER session_replication_role") as refusal:
        p.configure("[tables.t]").setup()
    p.target(str(refusal.value).rpartition(": ")[2])
    p.setup().source("insert into t values (2, 1), (1, null)")
    p.drain()
    p.assert_agrees("t")


def test_the_sql_and_the_connector_work_with_psql_and_curl_alone(p):
    files = resources.files("tieout_outbox_sql")
    psql(p.source.dsn, "-1", "-v", f"name={p.name}", "-f", files / "outbox.sql", "-f", files / "changelog.sql")
    psql(p.source.dsn, "-v", f"name={p.name}", "-f", files / "slot.sql")
    for topic in p.topics:
        p.cluster.create(topic, 2)
    text = (
        (resources.files("tieout_connectors") / "source.json")
        .read_text()
        .replace("_erp", f"_{p.name}")
        .replace('"erp.', f'"{p.name}.')
    )
    login = {
        "HOST": "127.0.0.1",
        "PORT": p.stack.source.port,
        "DATABASE": p.name,
        "USER": "postgres",
        "PASSWORD": p.source.server._password,
    }
    for name, value in login.items():
        text = text.replace(f"${{env:TIEOUT_SOURCE_{name}}}", str(value))
    httpx.put(
        f"{p.env['TIEOUT_CONNECT_URL']}/connectors/{p.connect.name}/config", json=json.loads(text), timeout=60
    ).raise_for_status()
    p.emit(("a", "k", "T", 1))
    p.configure().setup(skip=["source", "topics", "connector"]).drain()
    assert p.status().unhandled == {"a T": 1}


def test_a_newer_format_is_refused(p, direct):
    direct.setup()
    p.target(f"update {p.state}.pipeline set format = 99")
    with pytest.raises(ConfigError, match="format 99"):
        p.setup()
