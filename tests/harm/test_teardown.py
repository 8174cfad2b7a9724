"""The outbox belongs to the application, and what has not been delivered stops a teardown."""

import psycopg
import pytest

from tests.support.dumps import copy
from tests.support.pipeline import KAFKA, eventually
from tieout.ops.setup import install as setup
from tieout.store import ddl

HANDLER = 'app.on("a")(lambda event, tx: tx.execute("insert into done values (%s)", [1 // event.payload]))'


def test_undelivered_events_and_dead_letters_stop_it_and_the_outbox_stays(p):
    p.target("create table done (n int)")
    p.configure(top='owner = "us"', handlers=HANDLER).setup()
    p.emit(("a", 1, "T", 1), ("a", 2, "T", 0), ("a", 2, "T", 1))
    p.drain(status=1)
    p.emit(*(("a", 3, "T", 1) for _ in range(500)))
    said = p.cli("teardown", "--yes", status=1)
    assert "1 dead letter, 1 held message, 500 undelivered events" in said
    assert p.connect.status().state == "RUNNING"

    p.cli("teardown", "--yes", "--accept-loss")
    p.emit(("a", 3, "T", 1))
    assert p.source.one("select count(*) from tieout.outbox") == 504
    assert "501 undelivered events" in p.cli("teardown", "--yes", "--outbox", status=1)

    p.setup()
    assert "501 messages that the source sent have not arrived" in p.drain(status=1)
    p.cli("heal")
    assert p.target.one("select count(*) from done") == 502  # what the first pipeline handled does not come again
    p.cli("teardown", "--yes", "--outbox")
    with pytest.raises(psycopg.errors.InvalidSchemaName):
        p.emit(("a", 3, "T", 1))


def test_a_publisher_waits_for_kafka_and_for_its_subscribers(p, pipelines):
    p.configure(target=False, relay=True).setup()
    team = pipelines(source=p.source).configure(top=f'subscribe = ["{p.name}"]', stream=KAFKA, source=False)
    p.emit(("a", 1, "T", 1))
    assert "is 1 undelivered event" in p.cli("teardown", "--yes", status=1)
    p.start()
    team.drain()
    p.emit(("a", 1, "T", 2), ("a", 2, "T", 3))
    eventually(lambda: f"are 2 events that {team.name} has not read." in p.cli("teardown", status=None))
    team.drain()
    p.processes[0].kill()
    p.cli("teardown", "--yes", "--outbox")


def test_another_pipelines_outbox_is_not_removed(p, pipelines):
    other = pipelines(source=p.source).configure(relay=True).setup()
    assert f"{other.name} streams the outbox too" in p.configure(relay=True).setup().cli(
        "teardown", "--yes", "--outbox", status=2
    )


@pytest.mark.parametrize("outbox", ["installed by hand", "used meanwhile", "unused"])
def test_an_interrupted_first_setup_takes_back_only_an_outbox_of_its_own_that_is_unused(p, monkeypatch, outbox):
    def interrupt(*_):
        if outbox == "used meanwhile":
            p.emit(("a", 1, "T", 1))
        raise KeyboardInterrupt

    p.configure(relay=True)
    if outbox == "installed by hand":
        p.source(ddl.script(p.config, "outbox.sql"))
    monkeypatch.setattr(setup, "_confirm_capture", interrupt)
    with pytest.raises(KeyboardInterrupt):
        p.setup()
    left = p.source("select nspname from pg_namespace where nspname like 'tieout%'")
    assert left == ([] if outbox == "unused" else [("tieout",)])
    if left:
        p.emit(("a", 1, "T", 1))


def test_it_refuses_other_databases_where_there_would_seem_to_be_nothing_to_lose(p, pipelines):
    p.configure(relay=True).setup()
    other = pipelines()
    copy(p.source, other.source)
    p.emit(("a", 1, "T", 1))
    right = dict(p.env)
    source, target = ({name: other.env[name]} for name in ("TIEOUT_SOURCE_DSN", "TIEOUT_TARGET_DSN"))
    for wrong, cause in (
        (source, "the source is not the database"),
        (target, "the target is not the database"),
        (target | {"TIEOUT_SOURCE_DSN": other.env["TIEOUT_TARGET_DSN"]}, "were made for other databases"),
    ):
        p.env = right | wrong
        assert cause in p.cli("teardown", "--yes", status=2)
    staging, p.env = p.env, right
    consumer = p.start()
    p.sync()
    p.env = staging
    assert "is streaming another source" in p.cli("teardown", "--yes", "--accept-loss", status=2)
    consumer.terminate()
    consumer.wait()
    p.env = right | source
    p.cli("teardown", "--yes", "--accept-loss", "--skip", "source")
