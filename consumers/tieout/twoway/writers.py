"""Writes a table that both sides write. Each field goes one way, and a write by a non-owner is logged."""

from collections import defaultdict

import msgspec
import psycopg

from tieout.apply.images import Prepared
from tieout.apply.projection import Projection
from tieout.apply.transaction import Transaction
from tieout.apply.writer import ReplicaWriter
from tieout.model.errors import Referenced
from tieout.model.messages import NO_IMAGE, Change, Key
from tieout.model.settings import Owners
from tieout.pg.catalog import qualified
from tieout.pg.db import literal
from tieout.pipeline.direction import Direction
from tieout.store import accounts, changelog, conflicts, ddl
from tieout.store.conflicts import ROW, NewConflict
from tieout.store.ledger import Entry
from tieout.store.registry import Replica
from tieout.twoway.projection import TwoWayProjection


class TwoWayWriter(ReplicaWriter):
    _passing = (*ReplicaWriter._passing, psycopg.errors.ForeignKeyViolation, Referenced)  # the other row may follow

    projection_type = TwoWayProjection
    projection: TwoWayProjection

    def __init__(self, direction: Direction, tx: Transaction, replica: Replica, projection: Projection) -> None:
        super().__init__(direction, tx, replica, projection)
        self._table, self._partner = replica.spec, direction.config.partner
        self._fresh: dict[Key, list[Change]] = defaultdict(list)  # each key's changes that the ledger lacks, in order
        self._restate: set[Key] = set()  # rows that the other direction must send again
        self._strays: list[Change] = []  # creations of a key that the replica has, of its own making
        self._created: list[Change] = []  # what makes a row that the replica lacks

    @classmethod
    def can_prepare(cls, changes: list[Change]) -> bool:
        return False

    def truncate(self, truncate: Change) -> None:
        if not self._table.settings.makes_rows:
            conflicts.add(self.tx.db, self._table.name, [_conflict(truncate, ROW, "truncate")])
        super().truncate(truncate)

    def write(self, changes: list[Change], prepared: Prepared | None) -> None:
        db = self.tx.db
        self.tx.expects_new = False
        db.run(
            "set local lock_timeout = '500ms'"
        )  # in a deadlock with the table's own writers, we are the one to yield
        if not self._table.settings.makes_rows:  # its TRUNCATE is only a conflict, and cancels no edit
            self.tx.floors[self._table.name] = self.replica.load_version
        changes = self._isolate(changes, self._examine)
        if self._strays:
            self._try(self._replace_strays, self._strays)  # if that fails, so will the write that follows
        for quiet, part in self._rounds(changes):
            if part:
                db.run("select set_config('tieout.quiet', $1, true)", "on" if quiet else "")
                super().write(part, None)
        self._restate.update(self._altered_on_insert())
        if self._restate and self._has_partner():
            self._state_again(sorted(self._restate))
        db.run("set local lock_timeout = default; set local tieout.quiet = ''")

    def _write_rows(self, prepared: Prepared, part: list[Change], *, rewrite: bool = False) -> None:
        """Only a DELETE that the rows' owner ran may cascade here: a new key or a repair must not.

        A row that needs another's unique value first waits for it, since an UPDATE does best once that is free.
        """
        unasked = [change.key for change in part if change.raw == NO_IMAGE and (not change.edit or change.edit.update)]
        self.projection.refuse_cascade(self.tx.db, unasked)
        rekeyed = [change.key for change in part if change.raw == NO_IMAGE and change.edit and change.edit.update]
        self.projection.refuse_losing_own(self.tx.db, rekeyed)
        super()._write_rows(prepared, part, rewrite=rewrite and not self.tx.is_first_try)

    def _examine(self, changes: list[Change]) -> None:
        """Before anything is written: which changes are news, which are conflicts, and which make a row anew."""
        db, table = self.tx.db, self._table
        keys = list({change.key for change in changes})
        entries: dict[Key, Entry] = dict(zip(keys, self.replica.ledger.entries(db, keys), strict=True))
        fresh: dict[Key, list[Change]] = defaultdict(list)
        for change in sorted(changes, key=lambda change: change.version):
            version, event_id, _ = entries[change.key]
            if change.edit and change.version > (version or 0) and change.event_id != event_id:
                fresh[change.key].append(change)
        self._find_edits(fresh, entries)
        if found := self._conflicts(changes):
            conflicts.add(db, table.name, found)
        if table.settings.makes_rows and table.theirs:
            self._examine_rows({change.key: change for change in changes}, entries, fresh)
        self._fresh.update(fresh)

    def _find_edits(self, fresh: dict[Key, list[Change]], entries: dict[Key, Entry]) -> None:
        """Triggers have said who changed which columns."""

    def _examine_rows(
        self, latest: dict[Key, Change], entries: dict[Key, Entry], fresh: dict[Key, list[Change]]
    ) -> None:
        """An edit to a row that was here may still be on its way to the source, and would land on the new one."""
        db, unknown = self.tx.db, []
        for key, lacks in zip(latest, self.projection.lacks(db, list(latest)), strict=True):
            history, (version, _, image) = fresh.get(key, []), entries[key]
            creation = next(filter(self._creates, reversed(history)), None)
            if version is not None if lacks else creation:
                self._restate.add(key)
            elif lacks:
                unknown.append(key)
                self._created.append(creation or latest[key])
            if creation and not lacks and image is None:
                self._strays.append(creation)
        if unknown and self.tx.floors[self._table.name] > self.replica.load_version and self._has_partner():
            # TRUNCATE has emptied the ledger, so only the other direction's changelog knows which rows were here.
            since = accounts.read(db, self._partner).accounted
            edits, _ = changelog.newest_versions(
                db.beside(self._partner.capture_schema), self._table.name_across, since, unknown
            )
            self._restate.update(key for key, version in zip(unknown, edits, strict=True) if version >= 0)

    def _replace_strays(self, creations: list[Change]) -> None:
        """Those rows were conflicts, and what they hold is not the new rows' to keep."""
        settings = msgspec.structs.replace(self._table.settings, owners=Owners("source"), round={})
        whole = msgspec.structs.replace(self.replica, spec=msgspec.structs.replace(self._table, settings=settings))
        prepared = Prepared(whole, creations)
        TwoWayProjection(whole).write(self.tx.db, prepared.rows(prepared.changes))

    def _altered_on_insert(self) -> list[Key]:
        """The new rows in which a BEFORE trigger has set a field that its side owns."""
        db, theirs = self.tx.db, self._table.theirs
        before_insert = (
            "select true from pg_trigger where tgrelid = $1::regclass and tgtype & 7 = 7 and tgenabled <> 'D'"
        )
        if not (self._created and db.value(before_insert, qualified(self._table.target))):
            return []
        rows = self.projection.images(db, [change.key for change in self._created], list(theirs))
        return [
            change.key
            for change, row in zip(self._created, rows, strict=True)
            if row and (image := change.image) and any(row[copy] != image.get(name) for copy, name in theirs.items())
        ]

    def _creates(self, change: Change) -> bool:
        return change.raw != NO_IMAGE and bool(change.edit and set(self._table.key) & set(change.edit.changed))

    def _conflicts(self, changes: list[Change]) -> list[NewConflict]:
        table, found, edits = self._table, [], []
        for change in changes:
            if change.edit is None or change.edit.induced:  # our own write caused it, as a cascade does
                continue
            if set(table.key) & set(change.edit.changed):
                if not table.settings.makes_rows:
                    row = None if change.raw == NO_IMAGE else bytes(change.raw).decode()
                    found.append(_conflict(change, ROW, "insert" if row else "delete", row))
            elif set(change.edit.changed) & set(table.theirs.values()):
                edits.append(change)
        for change, owners in zip(
            edits, self._owners_rows([change.key for change in edits]) if edits else [], strict=True
        ):
            image, changed = change.image or {}, change.edit.changed if change.edit else ()
            found += [
                _conflict(change, field, "update", image.get(field), (owners or {}).get(copy))
                for copy, field in table.theirs.items()
                if field in changed
            ]
        return found

    def _owners_rows(self, keys: list[Key]) -> list[dict[str, str | None] | None]:
        return self.projection.images(self.tx.db, keys, list(self._table.theirs))

    def _rounds(self, changes: list[Change]) -> list[tuple[bool, list[Change]]]:
        """A key's last change cannot stand for all: a new row starts with the values that it was created with.

        So deletes go first, and creations next. Changes that only our own writes caused go last, and cause no more.
        """
        rounds = dict.fromkeys(map(id, changes), 2)
        for history in self._fresh.values():
            if all(change.edit and change.edit.induced for change in history):
                rounds |= dict.fromkeys(map(id, history), 3)
            elif self._table.settings.makes_rows:
                earlier = history[:-1]
                deleted = [change for change in earlier if change.raw == NO_IMAGE][-1:]
                created = [c for c in earlier if self._creates(c) and all(c.version > d.version for d in deleted)]
                rounds |= dict.fromkeys(map(id, deleted), 0) | dict.fromkeys(map(id, created), 1)
            elif self._creates(history[-1]) or history[-1].raw == NO_IMAGE:  # a conflict, which undoes no edit
                edits = [change for change in history if change.raw != NO_IMAGE and not self._creates(change)]
                rounds |= dict.fromkeys(map(id, edits), 1)
        return [(number == 3, [change for change in changes if rounds[id(change)] == number]) for number in range(4)]

    def _has_partner(self) -> bool:
        return self.tx.db.beside(self._partner.capture_schema).exists()

    def _state_again(self, keys: list[Key]) -> None:
        """Have the other direction's capture send these rows as they are. They cause nothing further."""
        replica, send = qualified(self._table.target), ddl.row_function(self._partner, self._table.name_across)
        call = f"{send}({literal(replica)}, 'r', row(t.*)::{replica}, null)"
        self.projection.look(self.tx.db, keys, call, "for update")


def _conflict(
    change: Change, field: str, action: str, value: str | None = None, owners: str | None = None
) -> NewConflict:
    key, user = msgspec.json.encode(change.key).decode(), change.edit.user if change.edit else None
    return NewConflict(key, field, action, value, owners, user, change.at, change.event_id)
