"""Takes built envelopes to the real applier, so that a test can choose how far each partition has been read."""

import hashlib

import tieout
from tests.capture.debezium import built
from tests.support.pipeline import KAFKA
from tieout.apply.batch import Batch
from tieout.apply.release import Releaser
from tieout.handlers.runner import applier_for
from tieout.model.messages import StoredRecord
from tieout.ops.recovery.heal import heal
from tieout.telemetry.traces import Tracer

PARTITIONS = 4


class Topic:
    """The topic of the table docs, which has a text `id` and a `note`."""

    def __init__(self, pipeline):
        self.p, self.name, self.applier = pipeline, f"{pipeline.name}.theirs", None
        self.p.cluster.create(self.name, 1)
        self._unread = [[] for _ in range(PARTITIONS)]
        self._ends = [0] * PARTITIONS
        self._sent = 1_800_000_000_000

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.applier:
            self.applier.db.close()

    def setup(self, settings="", **options):
        self.__exit__()
        self.p.configure(f'[tables.docs]\ntopic = "{self.name}"\n{settings}', stream=KAFKA, source=False, **options)
        self.applier = applier_for(self.p.setup().direction, tieout.App())

    def write(self, op, key, note, source, header=None):
        self._sent += 1
        columns = {"id": (built.typed("string"), key), "note": (built.typed("string"), note)}
        headers = [(header, b"{}")] if header else None
        self.add(built.envelope(columns, op=op, source=source, sent=self._sent, headers=headers))

    def add(self, record):
        at = hashlib.sha256(record.key() or str(self._sent).encode()).digest()[0] % PARTITIONS
        self._unread[at].append(
            StoredRecord(self.name, record.key(), record.value(), record.headers(), at, self._ends[at])
        )
        self._ends[at] += 1

    def deliver(self, rng=None):
        """In one batch or, given a source of chance, a few records of a partition or two at a time."""
        while waiting := [unread for unread in self._unread if unread]:
            records = []
            for unread in rng.choices(waiting, k=rng.randint(1, 2)) if rng else waiting:
                count = rng.choice([1, 1, 3, 20]) if rng else len(unread)
                records += unread[:count]
                del unread[:count]
            batch = Batch(self.applier.decode(records)).prepare(self.applier.direction, self.applier.replicas)
            self.applier.apply(batch, lambda pointer: None)

    def release(self):
        Releaser(self.applier, Tracer()).sweep()

    def heal(self):
        heal(self.p.direction, lambda _: None)
        self.release()

    def rows(self):
        return sorted(self.p.target("select id::text, note from docs"))
