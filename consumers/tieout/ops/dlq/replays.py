"""Dead letters: listing, reading, replaying and discarding them."""

import getpass
import socket
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing

from msgspec import Struct

from tieout.apply import release
from tieout.apply.applier import Applier
from tieout.capture.debezium import ordering
from tieout.config import Config
from tieout.handlers.app import App
from tieout.kafka.records import Decoders, decode, decoders
from tieout.model.errors import ConfigError
from tieout.model.messages import Change
from tieout.pg.db import Database
from tieout.store import dead_letters, held, registry
from tieout.store.dead_letters import Selection
from tieout.store.ledger import REPAIRED
from tieout.telemetry import traces

_PAGE = 2000


class Preview(Struct):
    letters: int
    superseded: list[int]  # changes that a newer one has overtaken: replaying them writes nothing
    waiting: int
    last: int | None  # the highest id


class Released(Struct):
    letters: int
    still_held: int  # of the letters, and of those that waited behind them


def actor() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user often has no name
        return socket.gethostname()


def preview(config: Config, db: Database, selection: Selection, most_checked: int | None = None) -> Preview:
    """All are counted. Only the first `most_checked` are looked up in the ledger."""
    ids = dead_letters.selected(db, selection, most_checked)
    replicas, superseded, others = registry.read(db), [], decoders_of(config, db)
    for start in range(0, len(ids), _PAGE):
        by_table = defaultdict(list)
        for message in decode(dead_letters.records(db, ids[start : start + _PAGE], only_changes=True), others):
            if (
                isinstance(message, Change)
                and message.table in replicas
                and len(message.key) == len(replicas[message.table].key_types)
            ):
                by_table[message.table].append(message)
        for name, changes in by_table.items():
            ordering.restore_versions(db, changes)
            entries = replicas[name].ledger.entries(db, [change.key for change in changes], images=False)
            for change, (version, event_id, _) in zip(changes, entries, strict=True):
                newest = max(replicas[name].floor, version or 0)
                if newest > change.version or (version == change.version and event_id == REPAIRED):
                    superseded.append(change.record.held_id)
    found = dead_letters.summarize(db, selection)
    return Preview(found.letters, sorted(superseded), found.waiting, found.last)


def decoders_of(config: Config, db: Database) -> Decoders:
    return decoders(config, [replica.spec for replica in registry.read(db).values()])


def discard(config: Config, app: App, selection: Selection, who: str, reason: str) -> Released:
    """Their trail keeps them whole."""
    if not reason.strip():
        raise ConfigError("A discard needs a reason, for whoever reads the trail. Give one with --reason.")

    return _release(config, app, selection, lambda db, ids: dead_letters.discard(db, ids, who, reason))


def replay(config: Config, app: App, selection: Selection, who: str) -> Released:
    return _release(config, app, selection, lambda db, ids: dead_letters.requeue(db, ids, who))


def _release(config: Config, app: App, selection: Selection, act: Callable[[Database, list[int]], None]) -> Released:
    """Act on the letters, then apply what that frees, with the handlers of this process."""
    # Under the lock no consumer, which may have older code, gets to the messages first.
    with (
        Applier(config, app) as applier,
        applier.db.locked(release.LOCK),
        closing(traces.tracer(config.name)) as tracer,
    ):
        db = applier.db
        with db.transaction():
            ids = dead_letters.selected(db, selection)
            affected = ids + dead_letters.behind(db, ids)
            if config.handlers is None and held.any_claimed(db):
                raise ConfigError("Held events need their handlers, and tieout.toml names none. Set `handlers`.")
            act(db, ids)
        release.Releaser(applier, tracer, replaying=True).sweep()
        return Released(len(ids), dead_letters.count_held(db, affected))
