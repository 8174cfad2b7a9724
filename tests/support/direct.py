"""Takes messages from the source's outbox and changelog to the real applier, as `tieout heal` does.

Without Kafka in between, a test can choose their order and batches.
"""

import threading

import tieout
from tieout.apply.applier import Applier
from tieout.apply.batch import Batch
from tieout.apply.release import Releaser
from tieout.capture import load, watch
from tieout.kafka.records import decode
from tieout.pg.db import source_of, target_of
from tieout.store import changelog, outbox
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
        self.config = self.p.config
        self.source, self.target = source_of(self.config), target_of(self.config)
        self.applier = Applier(self.config, self.app)
        if load:
            self.load()
        return self

    def load(self, stop=None):
        for replica in load.pending(self.target):
            load.load(self.applier, self.source, replica, stop or threading.Event(), lambda: None)

    def take(self):
        """The records that the source has written since the last call."""
        places = self.source.rows("select xid, version from @.changelog where version > $1", self._version)
        events = self.source.rows("select id, seq from tieout.outbox where seq > $1", self._seq)
        self._version = max([self._version, *(version for _, version in places)])
        self._seq = max([self._seq, *(seq for _, seq in events)])
        changes = changelog.change_records(self.source, self.config, places) if places else []
        return changes + outbox.records(self.source, self.config, [event_id for event_id, _ in events])

    def apply(self, records=None):
        batch = Batch(decode(self.take() if records is None else records)).prepare(self.applier.replicas)
        return [
            self.applier.apply(part) for part in batch.parts(lambda pointer: changelog.oversize(self.source, pointer))
        ][-1]

    def release(self):
        Releaser(self.applier, Tracer()).sweep()

    def watch(self):
        watch.check_tables(self.source, self.target)

    def halts(self):
        return dict(self.target.rows("select stream, cause from @.halts"))

    def close(self):
        if self.applier:
            for db in (self.source, self.target, self.applier.db):
                db.close()
