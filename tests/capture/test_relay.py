"""The main job's tests run over the relay too. These are about what only the relay has."""

from confluent_kafka import Consumer, TopicPartition

from tests.support.pipeline import eventually


def records(p, topic, count):
    consumer = Consumer({"bootstrap.servers": p.env["TIEOUT_KAFKA"], "group.id": "reader"})
    name = f"{p.name}.{topic}"
    consumer.assign([TopicPartition(name, number, 0) for number in range(p.config.partitions_of(name))])
    found = []

    def enough():
        for record in consumer.consume(100, 0.1):
            headers = dict(record.headers())
            if headers.get("kind") != b"marker" and "commit" not in headers:
                headers["source"] = "source" in headers  # each has its own idea of a position in the log
                found.append((record.partition(), record.key(), record.value(), headers))
        return len(found) >= count

    eventually(enough)
    consumer.close()
    return sorted(found, key=lambda record: record[0])


def test_it_publishes_what_the_connector_does_byte_for_byte(p, pipelines):
    p.source("create table t (id text primary key)")
    relayed = pipelines(source=p.source)
    p.configure("[tables.t]").setup()
    relayed.configure("[tables.t]", relay=True).setup().start()
    p.emit(*(("order", f"é{n % 5}", "Paid", {"n": n}) for n in range(20)))
    p.source("set tieout.traceparent = '00-ab-cd-01'; select tieout.send('stock', '1', 'Reserve', 'null')")
    p.source("insert into t select 'é' || g from generate_series(1, 9) g")
    assert records(relayed, "events", 21) == records(p, "events", 21)
    ours, theirs = (
        [(n, key, sorted(headers)) for n, key, _, headers in records(one, "changes", 1)] for one in (relayed, p)
    )
    assert ours == theirs


def test_a_publisher_with_no_target_relays_and_heals_and_a_slot_that_is_left_over_is_refused(p, pipelines):
    p.configure(target=False, relay=True).setup()
    p.emit(("order", 1, "Paid", 1))
    p.source("update tieout.outbox set created_at = created_at - interval '5 min'")
    assert "has waited 300 s for the relay" in p.problems()
    p.start()
    eventually(p.problems, "")
    assert "publish" in p.cli("heal")
    p.emit(("order", 1, "Paid", 2))
    eventually(lambda: records(p, "events", 2)[-1][2], b"2")
    p.source(f"select pg_create_logical_replication_slot('tieout_{p.name}', 'pgoutput')")
    assert "would fill the source's disk" in p.cli("setup", status=2)
