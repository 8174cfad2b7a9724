"""What a pipeline holds on the source's disk is shown with no consumer running, and so is an abandoned one."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import set_for_server

FIVE_MEGABYTES = """insert into t select g, string_agg(md5(g || ':' || n), '')
                    from generate_series(1, 5000) g, generate_series(1, 32) n group by g"""


def gauges(p):
    families = text_string_to_metric_families(p.cli("status", "--metrics"))
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("pipeline") for sample in samples} == {p.name}
    return {(sample.name.removeprefix("tieout_"), *sample.labels.values()): sample.value for sample in samples}


def test_a_slot_that_nobody_reads(own_database, pipelines):
    p = pipelines(source=own_database())
    p.source("create table t (id int primary key, body text); create table other (id int primary key, body text)")
    p.configure("[tables.t]").setup(skip=["connector"])
    p.source("checkpoint")
    p.source(FIVE_MEGABYTES)
    found = gauges(p)
    held = p.source.one("select pg_current_wal_lsn() - restart_lsn from pg_replication_slots")
    assert 10e6 < found["slot_wal_bytes",] <= held
    assert 10e6 < found["source_wal_bytes_per_second",] * 60 <= held
    assert found["slot_wal_limit_bytes",] == 20 * 2**30
    assert found["log_bytes", "changelog"] > 5e6 > found["log_bytes", "outbox"]
    assert found["log_bytes_per_second", "changelog"] * 60 > 5e6
    assert found["log_bytes_per_second", "outbox"] == found["abandoned", p.name] == 0
    said = p.cli("status", status=1)
    assert "MB of WAL, gaining about" in said
    assert "up to 21.5 GB" in said

    neighbour = pipelines(source=p.source).configure(relay=True).setup()
    neighbour.drain()
    assert "Nothing bounds" not in p.cli("doctor", status=1)
    set_for_server(p.source, "max_slot_wal_keep_size", "-1")
    set_for_server(p.source, "max_wal_size", "32MB")
    assert [f["level"] for f in p.json("doctor", status=1) if "Nothing bounds the slot" in f["text"]] == ["problem"]
    for _ in range(3):
        p.source("insert into other select count(*) from other; select pg_switch_wal()")
    assert f"Another pipeline, {p.name}, is filling the source's disk. It has a slot that" in neighbour.problems()


def test_a_pipeline_that_nobody_runs_is_named_by_its_neighbour(p, pipelines):
    p.source("create table t (id int primary key)")
    p.configure("[tables.t]", relay=True).setup()
    neighbour = pipelines(source=p.source).configure(relay=True).setup()
    p.source("insert into t values (1)")
    p.emit(("a", "k", "T", 1))
    neighbour.drain()
    assert f"pipeline {p.name}" in neighbour.cli("status")

    for table in ("tieout.outbox", f"{p.capture}.changelog"):
        p.source(f"update {table} set created_at = now() - interval '3 days'")
        assert f"Another pipeline, {p.name}, is filling the source's disk" in neighbour.problems()
        assert "This pipeline is filling the source's disk. It has left messages waiting for 3 d" in p.problems()
        assert "This pipeline" not in neighbour.problems()
        p.source("update tieout.outbox set created_at = now()")
    assert gauges(neighbour)["abandoned", p.name] == 1
    p.drain()
    assert "filling" not in neighbour.problems()
