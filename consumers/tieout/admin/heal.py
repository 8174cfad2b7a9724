"""`tieout heal`: recovers from a lost slot, expired offsets, a re-created topic or a restored database.

The outbox and the changelog still hold all that the target has not accounted for. So healing stops the stream, mends
it, delivers what is missing from those tables in order, and lets the inbox and the ledger drop what then comes twice.
"""

from collections.abc import Callable
from uuid import UUID

from tieout.admin import replicas, setup
from tieout.app import App
from tieout.apply.applier import Applier
from tieout.config import Config
from tieout.errors import ConfigError, Gap
from tieout.jobs import audit, inputs, watch
from tieout.kafka import connector
from tieout.kafka.cluster import Cluster, Topic
from tieout.kafka.publish import publish
from tieout.pg.db import Database, quote, source_of, target_of
from tieout.sources import capture, logs
from tieout.store import progress, registry, state

Report = Callable[[str], None]

_LEAP = 10**9  # past anything that an abandoned timeline can have left in Kafka
_REPUBLISH = 50


def heal(config: Config, app: App, report: Report) -> None:
    if config.kafka is None:
        raise ConfigError("There is no stream to heal. Mend the replica with: tieout reconcile --repair")
    cluster = Cluster(config)
    if config.target is None:
        with source_of(config) as source, source.locked("setup"):
            _heal_publisher(config, source, cluster, report)
        return
    with target_of(config) as target, target.locked("setup"):
        state.read(target)
        cluster.brokers()
        inputs.require_topics(config, cluster, [f"{name}.events" for name in config.subscribe])
        if config.captures:
            with source_of(config) as source, source.locked("setup"):
                _heal_own(config, app, source, target, cluster, report)
        else:
            _realign(config, cluster, target, report, skip_changes=False)
        state.lift(target, state.PIPELINE)


def _heal_own(config: Config, app: App, source: Database, target: Database, cluster: Cluster, report: Report) -> None:
    tables = replicas.wanted(config, source)  # a wrong source.dsn stops here
    connector.connect_of(config).status()
    restored = watch.rewound(source, target, config.own_topics) is not None
    state.record(target, Gap(f"`tieout heal` has begun. If it is no longer running: {inputs.HEAL}"))
    _mend_stream(config, source, cluster, report, new_slot=restored)
    if restored:
        for call in setup.table_calls(config, source, tables).values():
            capture.run_ddl(source, call)
        _leap(config, source, target)
        report("move the source's versions past the target's")
    _realign(config, cluster, target, report, skip_changes=restored)
    with Applier(config, app) as applier:
        seen = logs.snapshot(source)
        for missing in audit.mend(config, source, applier, target, seen):
            _republish(config, source, [event_id for _, event_id in sorted(missing.events)])
            report(f"deliver {len(missing.events):,} events and {len(missing.changes):,} changes from the source")
    for name in registry.read(target):
        registry.doubt(target, name, "the stream had a gap")
    health = capture.health(source)
    target.run("update @.pipeline set source = $1", health and health.identity)
    setup.start_connector(config, source, cluster)


def _heal_publisher(config: Config, source: Database, cluster: Cluster, report: Report) -> None:
    """With no target to ask, every event that is not accounted for goes again. Subscribers' inboxes drop repeats."""
    _mend_stream(config, source, cluster, report, new_slot=True)
    since = source.value("select accounted from tieout.pipelines where name = $1", config.slot)
    events = sorted(row[1:] for page in logs.events(source, config, since, logs.snapshot(source)) for row in page)
    _republish(config, source, [event_id for _, event_id in events])
    report(f"publish {len(events):,} events again")
    setup.start_connector(config, source, cluster)


def _mend_stream(config: Config, source: Database, cluster: Cluster, report: Report, *, new_slot: bool) -> None:
    """Leave the connector stopped, with its source, slot and topics in place."""
    connect = connector.connect_of(config)
    connect.stop()
    capture.run_ddl(source, capture.install_script(config) + setup.grants(config))
    wanted = setup.connector_settings(config, source)
    if connect.settings() is None:
        connect.create_stopped(wanted)
    else:
        connect.put(wanted)
    # A slot that someone made by hand is past the connector's offsets, so those go in any case. From an intact slot,
    # Debezium then resumes where the slot was last confirmed.
    connect.forget_offsets()
    health = capture.health(source)
    if new_slot or not health or health.slot in (None, "lost"):
        capture.drop_slot(source, config.slot)
        report(f"create the slot {config.slot} again")
    capture.create_slot(source, config)
    for name in config.own_topics:
        if not cluster.topics([name]):
            cluster.create(name, config.topics.partitions)
            report(f"create the topic {name} again")
    source.run(
        capture.topics_call(config, {name: t.partitions for name, t in cluster.topics(config.own_topics).items()})
    )


def _leap(config: Config, source: Database, target: Database) -> None:
    """After a restore, put the source's counters past the target's, and forget its transaction numbers."""
    version, fence = target.rows("select coalesce(max(version), 0), coalesce(max(fence), 0) from @.progress")[0]
    for sequence, highest in (("versions", version), ("fences", fence)):
        source.run(
            f"select setval($1, greatest(last_value, $2) + {_LEAP}) from @.{sequence}",
            quote(source.schema, sequence),
            highest,
        )
    for table in ("tieout.outbox", "@.changelog"):  # a dump brings another cluster's numbers with it
        source.run(f"update {table} set xid = 3 where xid > pg_current_xact_id()::text::bigint")
    source.run(
        """update tieout.pipelines set accounted = 0,
               born = case when pg_snapshot_xmax(born) > pg_current_xact_id() then pg_current_snapshot() else born end
           where name = $1""",
        config.slot,
    )
    target.run("update @.pipeline set audited = 0, fenced = null")


def _realign(config: Config, cluster: Cluster, target: Database, report: Report, *, skip_changes: bool) -> None:
    """Point the target's progress at offsets that Kafka has."""
    with target.locked(inputs.LOCK), target.transaction():
        for topic in inputs.require_topics(config, cluster, config.input_topics).values():
            rows = [row for row in progress.read(target) if row.topic == topic.name]
            if rows and rows[0].topic_id != topic.id:
                progress.forget(target, topic.name)
                report(f"read the new {topic.name} from its start")
            inputs.follow(cluster, target, topic)
            _move_into_range(cluster, target, topic, report, to_end=skip_changes and topic.name == config.changes_topic)


def _move_into_range(cluster: Cluster, target: Database, topic: Topic, report: Report, *, to_end: bool) -> None:
    starts, ends = cluster.starts([topic]), cluster.ends([topic])
    for row in progress.read(target):
        at = (row.topic, row.partition)
        if to_end and at in ends:  # what is left there tells of a history that the source no longer has
            progress.move(target, at, ends[at])
        elif at in ends and not starts[at] <= row.next_offset <= ends[at]:
            progress.move(target, at, starts[at])
            report(f"resume {row.topic}[{row.partition}] at {starts[at]}; Kafka has no offset {row.next_offset}")


def _republish(config: Config, source: Database, ids: list[UUID]) -> None:
    """Subscribers have missed these too."""
    chunks = (ids[start : start + _REPUBLISH] for start in range(0, len(ids), _REPUBLISH))
    publish(config, (logs.event_records(source, config, chunk) for chunk in chunks))
