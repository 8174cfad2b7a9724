"""Takes messages from the source's outbox and changelog to the real applier, as `tieout heal` does.

Without Kafka in between, a test can choose their order and batches.
"""

import threading

import msgspec

import tieout
from tieout import plan
from tieout.apply.batch import Batch
from tieout.apply.release import Releaser
from tieout.capture import load
from tieout.capture.watch import TableWatch
from tieout.handlers.runner import applier_for
from tieout.kafka.records import decode
from tieout.ops.dlq import replays
from tieout.pg.db import source_of, target_of
from tieout.store import changelog, dead_letters, outbox
from tieout.store.dead_letters import Selection
from tieout.telemetry.traces import Tracer


class Direct:
    def __init__(self, pipeline):
        self.p = pipeline
        self.app = tieout.App()
        self.applier = None
        self._version = self._seq = 0

    def setup(self, sections="", *, top='owner = "tests"', load=True, **options):
        self.close()
        self.p.configure(sections, top=top).setup(skip=["connector"], **options)
        self.direction = self.p.direction
        self.config = self.direction.config
        self.source, self.target = source_of(self.config), target_of(self.config)
        self.applier = applier_for(self.direction, self.app)
        if load:
            self.load()
        return self

    def load(self, stop=None):
        for replica in load.pending(self.direction, self.target):
            load.load(self.applier, self.source, replica, stop or threading.Event(), lambda: None)

    def take(self):
        """The records that the source has written since the last call."""
        places = self.source.rows("select xid, version from @.changelog where version > $1", self._version)
        events = self.source.rows("select id, seq from tieout.outbox where seq > $1", self._seq)
        self._version = max([self._version, *(version for _, version in places)])
        self._seq = max([self._seq, *(seq for _, seq in events)])
        changes = list(changelog.change_records(self.source, self.config, places))
        return changes + outbox.records(self.source, self.config, [event_id for event_id, _ in events])

    def apply(self, records=None):
        batch = Batch(decode(self.take() if records is None else records)).prepare(
            self.direction, self.applier.replicas
        )
        return self.applier.apply(batch, lambda pointer: changelog.oversize(self.source, pointer))

    def release(self):
        Releaser(self.applier, Tracer()).sweep()

    def replay(self, app=None):
        return self._release(app, Selection(), lambda db, ids: dead_letters.requeue(db, ids, "me"))

    def discard(self, held_id, reason):
        return self._release(None, Selection((held_id,)), lambda db, ids: dead_letters.discard(db, ids, "me", reason))

    def _release(self, app, selection, act):
        """As the commands do it, but with an app that is in no file."""
        direction = plan.decide(msgspec.structs.replace(self.config, handlers="handlers:app"))
        return replays.release_letters(direction, app or self.app, selection, act)

    def watch(self):
        TableWatch(self.direction).check(self.source, self.target)

    def halts(self):
        return dict(self.target.rows("select stream, cause from @.halts"))

    def close(self):
        if self.applier:
            for db in (self.source, self.target, self.applier.db):
                db.close()
