"""`tieout heal`: recovers from a lost slot, expired offsets, a re-created topic or a restored database.

The outbox and the changelog still hold all that the target has not accounted for. So healing stops the stream, mends
it, delivers what is missing from those tables in order, and lets the inbox and the ledger drop what then comes twice.
"""

from uuid import UUID

from tieout.apply.writer import BEGAN_ANEW
from tieout.capture import describe
from tieout.capture.connector.streams import Stream
from tieout.capture.steps import Report, run_steps
from tieout.capture.trigger import audit, published
from tieout.config import Config
from tieout.guards import hazards, history, identity
from tieout.handlers import handled
from tieout.handlers.app import App
from tieout.handlers.loading import load_app
from tieout.handlers.runner import applier_for
from tieout.kafka.cluster import Cluster, Topic
from tieout.kafka.publish import Publisher
from tieout.model.errors import Gap, TieoutError, counted
from tieout.model.messages import table_stream
from tieout.model.problems import refuse
from tieout.pg.db import Database, source_of
from tieout.pg.snapshots import take_snapshot
from tieout.pipeline import inputs
from tieout.pipeline.direction import Direction
from tieout.store import (
    accounts,
    beats,
    ddl,
    dead_letters,
    held,
    installation,
    outbox,
    progress,
    registry,
    state,
)
from tieout.store.dead_letters import Selection

_REPUBLISH = 50


def heal(forward: Direction, report: Report, *, accept_loss: bool = False) -> None:
    """Both directions. It starts the connectors, and makes our tables again only if the source has lost them."""
    for direction in forward.both:
        if direction.config.installs:
            with direction.naming_errors(), source_of(direction.config) as source:
                refuse((hazards.of_streaming if source.exists() else hazards.of_source)(direction.config, source))
    for direction in forward.both:
        with direction.naming_errors(), direction.connected() as (source, target), target.locked("setup"):
            if direction.config.target:
                _heal(direction, source, target, report, accept_loss=accept_loss)
            else:
                _heal_publisher(describe.streams(direction, source)[0], Cluster(direction.config), report)


def _heal(direction: Direction, source: Database, target: Database, report: Report, *, accept_loss: bool) -> None:
    config, app = direction.config, load_app(direction.config)
    identity.require_unswapped(config, source, target)
    state.read(target)
    identity.require_target(config, source, target)
    handled.require(config, app, target)
    replaced = identity.is_replaced(config, source, target)
    for name in registry.read(target) if replaced else ():  # first, since nothing that follows may excuse it
        registry.mark_unverified(target, name, "its source is another database than before", cause_known=False)
    if config.kafka:
        cluster = Cluster(config)
        cluster.brokers()
        inputs.require_topics(config, cluster, [*config.subscribed_topics, *config.foreign_topics])
        for capture in direction.captures:
            run_steps(capture.topic_steps(cluster), report)
        if not accept_loss:
            _refuse_loss(config, cluster, target)
        if config.installs:
            with source.locked("setup"):
                _heal_own(direction, app, source, target, cluster, report)
        else:
            _realign(direction, cluster, target, report, restored=False)
    identity.remember_source(config, source, target)
    for name in registry.read(target):
        registry.mark_unverified(target, name, "the pipeline was healed", cause_known=True)
    state.lift(target, state.PIPELINE)


def _refuse_loss(config: Config, cluster: Cluster, target: Database) -> None:
    """What is gone from someone else's topic is in no table of ours, and only a source can make up for it."""
    names = [*config.subscribed_topics, *(config.outbox_topics if config.source else config.foreign_topics)]
    topics = cluster.topics(names)
    starts, ends = cluster.starts(topics.values()), cluster.ends(topics.values())
    for row in progress.read(target):
        at = (row.topic, row.partition)
        if row.topic in topics and (
            row.topic_id != topics[row.topic].id or not starts[at] <= row.next_offset <= ends[at]
        ):
            raise TieoutError(
                f"{row.topic} no longer has the messages "
                f"from offset {row.next_offset} of partition {row.partition}, and "
                "they cannot be recovered from here. Have its owner send them again, and go "
                "on with: tieout heal --accept-loss"
            )


def _heal_own(
    direction: Direction, app: App, source: Database, target: Database, cluster: Cluster, report: Report
) -> None:
    config, survey = direction.config, describe.from_source(direction, source)  # a wrong source.dsn stops here
    streams = describe.streams(direction, source, survey)
    stuck = [stream for stream in streams if stream.is_stuck()]  # reconciliation brings the row that they skip
    restored = history.why_rewound(config, source, target) is not None
    state.record(target, Gap(f"`tieout heal` has begun. If it is no longer running: {inputs.HEAL}"))
    for stream in streams:
        _mend_stream(stream, cluster, report, new_slot=restored or stream in stuck)
    if restored:
        for call in describe.source_calls(direction, source, survey).values():
            ddl.run_ddl(source, call)
        _leap(config, source, target)
        history.forget(source, target)
        report(f"move the {source.side}'s versions past the {target.side}'s")
    _realign(direction, cluster, target, report, restored=restored)
    with applier_for(direction, app) as applier:
        for missing in audit.mend(config, source, applier, target, take_snapshot(source)):
            _republish(config, source, [event_id for _, event_id in sorted(missing.events)])
            report(
                f"deliver {counted(len(missing.events), 'event')} and {counted(len(missing.changes), 'change')} "
                f"from the {source.side}"
            )
    health = installation.health(source)
    state.update(target, source=health and health.identity)
    identity.remember_target(config, source, target)
    for stream in streams:
        stream.start(cluster)
    for table in survey.left:
        report(f"pass over {table.name}. {table.cause}")


def _heal_publisher(stream: Stream, cluster: Cluster, report: Report) -> None:
    """With no target to ask, every event that is not accounted for goes again. Subscribers' inboxes drop repeats."""
    config, source = stream.config, stream.source
    _mend_stream(stream, cluster, report, new_slot=True)
    events = published.unaccounted(config, source, seen := take_snapshot(source))
    _republish(config, source, sorted(events, key=events.__getitem__))
    report(f"publish {len(events):,} events again")
    published.audit(config, source, seen)
    stream.start(cluster)


def _mend_stream(stream: Stream, cluster: Cluster, report: Report, *, new_slot: bool) -> None:
    """Leave the connector stopped, with its source, slot and topics in place."""
    stream.stop()
    if not stream.source.exists():
        ddl.run_ddl(stream.source, ddl.install_script(stream.config) + ddl.grants(stream.config))
    stream.mend(report, new_slot=new_slot)
    run_steps(stream.topic_steps(cluster), report)


def _leap(config: Config, source: Database, target: Database) -> None:
    """After a restore, put the source's counters past the target's, and forget its transaction numbers."""
    rows = progress.read(target)
    beats.leap(source, max((row.version for row in rows), default=0), max((row.fence for row in rows), default=0))
    accounts.forget_transactions(source, config)
    progress.forget_positions(target)
    state.update(target, audited=0, fenced=None)


def _realign(direction: Direction, cluster: Cluster, target: Database, report: Report, *, restored: bool) -> None:
    """Point the target's progress at offsets that Kafka has, and begin an epoch where versions start again."""
    config = direction.config
    with target.locked(inputs.LOCK), target.transaction():
        abandoned = set(direction.marked_topics(target)) - {config.events_topic} if restored else set()
        renewed = set(abandoned)
        for topic in inputs.require_topics(config, cluster, direction.topics(target)).values():
            rows = [row for row in progress.read(target) if row.topic == topic.name]
            if rows and rows[0].topic_id != topic.id:
                progress.forget(target, topic.name)
                renewed.add(topic.name)
                report(f"read the new {topic.name} from its start")
            inputs.follow(cluster, target, topic)
            _move_into_range(cluster, target, topic, report, to_end=topic.name in abandoned)
        anew = {halt.stream for halt in state.halts(target) if halt.cause == BEGAN_ANEW}
        for name, replica in registry.read(target).items():
            own_topic = direction.capture_of(replica.spec.settings).own_topic(replica.spec)
            if not replica.cut_at and (own_topic in renewed or table_stream(name) in anew):
                registry.restart(target, name, 0, "its log began anew")
                if table_stream(name) not in anew:  # whatever is held has a version of the old log
                    held.set_state(target, table_stream(name), "dead")
                old = dead_letters.selected(target, Selection(stream=table_stream(name)))
                dead_letters.discard(target, old, "tieout heal", "It is from before the log began anew")
                state.lift(target, table_stream(name))
                report(f"begin a new epoch for {name}")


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
    publisher = Publisher(config)
    for chunk in chunks:
        publisher.publish(outbox.records(source, config, chunk))
