"""Writes a table that both sides write. Each field goes one way, and a write by a non-owner is logged."""

from collections import defaultdict

import msgspec

from tieout.apply import pushes
from tieout.apply.changes import TableWriter
from tieout.apply.images import Prepared
from tieout.apply.transaction import Transaction
from tieout.config import Config
from tieout.messages import NO_IMAGE, Change
from tieout.pg.db import literal, quote
from tieout.store import conflicts, registry
from tieout.store.conflicts import ROW, Trespass
from tieout.store.ledger import Entry
from tieout.store.registry import Replica

Key = tuple[str, ...]


class SharedWriter(TableWriter):
    def __init__(self, tx: Transaction, replica: Replica, config: Config) -> None:
        super().__init__(tx, replica)
        self._table, self._partner = replica.spec, config.partner
        self._fresh: dict[Key, list[Change]] = defaultdict(list)  # each key's changes that the ledger lacks, in order
        self._restate: set[Key] = set()

    def truncate(self, truncate: Change) -> None:
        if not self._table.settings.makes_rows:
            conflicts.add(self.tx.db, self._table.name, [_trespass(truncate, ROW, "truncate")])
        elif self._table.settings.pushes:
            registry.doubt(self.tx.db.beside(self._partner.state_schema), self._table.name_across, "it was truncated")
        super().truncate(truncate)

    def write(self, changes: list[Change], prepared: Prepared | None) -> None:
        db = self.tx.db
        self.tx.expects_new = False
        db.run(
            "set local lock_timeout = '500ms'"
        )  # in a deadlock with the table's own writers, we are the one to yield
        changes = self._isolate(changes, self._examine)
        for quiet, part in self._rounds(changes):
            if part:
                db.run("select set_config('tieout.quiet', $1, true)", "on" if quiet else "")
                super().write(part, None)
        if self._restate and self._has_partner():
            self._state_again(sorted(self._restate))
        db.run("set local lock_timeout = default; set local tieout.quiet = ''")

    def _project(self, prepared: Prepared, changes: list[Change]) -> list[Change]:
        if not self._table.settings.pushes:
            return super()._project(prepared, changes)
        there = self.tx.db.beside(self._partner.state_schema)
        return self._isolate(changes, lambda part: pushes.push(there, self._table, part, self._fresh))

    def _examine(self, changes: list[Change]) -> None:
        """Before anything is written: which changes are news, which trespass, and which make a row anew."""
        db, table, polled = self.tx.db, self._table, self._table.settings.kind == "poll"
        keys = list({change.key for change in changes})
        entries: dict[Key, Entry] = dict(zip(keys, self.replica.ledger.entries(db, keys, images=polled), strict=True))
        fresh: dict[Key, list[Change]] = defaultdict(list)
        for change in sorted(changes, key=lambda change: change.version):
            version, event_id, _ = entries[change.key]
            if change.edit and change.version > (version or 0) and change.event_id != event_id:
                fresh[change.key].append(change)
        if polled:
            pushes.infer_edits(db, table, fresh, {key: entry[2] for key, entry in entries.items()})
        if trespasses := self._trespasses(changes):
            conflicts.add(db, table.name, trespasses)
        if table.settings.makes_rows and table.theirs and not table.settings.pushes:
            # An edit to the row that was here may still be on its way to the source, and would land on the new one.
            for key, lacks in zip(keys, self.replica.projection.lacks(db, keys), strict=True):
                if entries[key][0] is not None if lacks else any(map(self._creates, fresh.get(key, ()))):
                    self._restate.add(key)
        if polled and self.tx.mode == "repair":  # the target's own fields are mended by sending them again
            self._restate.update(keys)
        self._fresh.update(fresh)

    def _creates(self, change: Change) -> bool:
        return change.raw != NO_IMAGE and bool(change.edit and set(self._table.key) & set(change.edit.changed))

    def _trespasses(self, changes: list[Change]) -> list[Trespass]:
        table, found, edits = self._table, [], []
        for change in changes:
            if change.edit and set(table.key) & set(change.edit.changed):
                if not table.settings.makes_rows:
                    row = None if change.raw == NO_IMAGE else bytes(change.raw).decode()
                    found.append(_trespass(change, ROW, "insert" if row else "delete", row))
            elif change.edit and set(change.edit.changed) & set(table.theirs.values()):
                edits.append(change)
        for change, owners in zip(edits, self._owners_rows([change.key for change in edits]), strict=True):
            image, changed = change.image or {}, change.edit.changed if change.edit else ()
            found += [
                _trespass(change, field, "update", image.get(field), (owners or {}).get(copy))
                for copy, field in table.theirs.items()
                if field in changed
            ]
        return found

    def _owners_rows(self, keys: list[Key]) -> list[dict[str, str | None] | None]:
        if not keys:
            return []
        if self._table.settings.pushes:  # as it was last polled
            there = self.tx.db.beside(self._partner.state_schema)
            entries = registry.require(there, self._table.name_across).ledger.entries(there, keys)
            return [msgspec.json.decode(image or "null") for _, _, image in entries]
        return self.replica.projection.images(self.tx.db, keys, list(self._table.theirs))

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
        return [(number == 3, [change for change in changes if rounds[id(change)] == number]) for number in range(4)]

    def _has_partner(self) -> bool:
        return self.tx.db.beside(self._partner.capture_schema).exists()

    def _state_again(self, keys: list[Key]) -> None:
        """Have the other direction's capture send these rows as they are. They cause nothing further."""
        table = self._table

        def listed(items: list[str] | tuple[str, ...]) -> str:
            return f"array[{', '.join(map(literal, items))}]::text[]"

        numbers = [str(table.target.column(name).number) for name in table.target_key]
        arguments = (literal(table.name_across), listed(table.target_key), f"{listed(numbers)}::smallint[]")
        call = f"capture_shared({', '.join(arguments)}, {listed(list(table.mapping))}, '{{}}', '', 'r', null, t)"
        self.replica.projection.look(self.tx.db, keys, f"{quote(self._partner.capture_schema)}.{call}", "for update")


def _trespass(change: Change, field: str, action: str, value: str | None = None, owners: str | None = None) -> Trespass:
    key, user = msgspec.json.encode(change.key).decode(), change.edit.user if change.edit else None
    return Trespass(key, field, action, value, owners, user, change.at, change.event_id)
