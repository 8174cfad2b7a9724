"""A side that is polled, and written through a sink. It does not say who changed what, so we remember what we sent."""

from collections.abc import Mapping, Sequence
from decimal import ROUND_HALF_UP, Decimal, localcontext
from uuid import uuid4

import msgspec

from tieout.apply.images import Image
from tieout.model.messages import Change, Edit, key_text
from tieout.model.tables import NUMBERS, Column, Table
from tieout.pg.arrays import array
from tieout.pg.db import Database
from tieout.store import conflicts, queue
from tieout.store.conflicts import ROW
from tieout.store.held import line_key

Histories = Mapping[tuple[str, ...], list[Change]]
_encode = msgspec.json.Encoder(decimal_format="number").encode


def push(db: Database, table: Table, changes: Sequence[Change], fresh: Histories) -> None:
    """Queue a call for each change that has something of the target's own. `db` is the polling pipeline's."""
    settings, calls, sent = table.settings, [], []
    for change in changes:
        edits = [c.edit for c in fresh.get(change.key, ()) if c.edit and c.version <= change.version]
        edits = edits or ([change.edit] if change.edit else [])  # it was held, and is in the ledger already
        restated = any(not edit.changed for edit in edits)
        changed, image, key = {name for edit in edits for name in edit.changed}, change.image, key_text(change.key)
        created = bool(change.edit and set(table.key) & set(change.edit.changed))
        if image is None or created:
            action, fields = ("delete", []) if image is None else ("create", [n for n in image if n not in table.key])
            if not settings.makes_rows:
                continue
            sent.append((key, ROW, "t" if image else None))
        else:
            action, fields = "update", [name for name in settings.owned("source") if restated or name in changed]
            if not fields:
                continue
        values = {name: _rounded((image or {}).get(name), settings.digits.get(name)) for name in fields}
        sent += [(key, settings.target_name(name), value) for name, value in values.items() if action == "update"]
        calls.append((change.event_id or uuid4(), *call(table, action, change.key, values)))
    if calls:
        queue.add(db, settings.sink or "", calls)
        conflicts.expect(db, table.name_across, sent)


def call(table: Table, action: str, key: tuple[str, ...], values: Mapping[str, str | None]) -> tuple[str, str]:
    """A call's key and payload."""
    payload = {
        "action": action,
        "key": _typed(table, dict(zip(table.key, key, strict=True))),
        "values": _typed(table, values),
    }
    return line_key(f"{table.name_across} {key_text(key)}"), _encode(payload).decode()


def _rounded(text: str | None, digits: int | None) -> str | None:
    if text is None or digits is None or not Decimal(text).is_finite():
        return text
    with localcontext(prec=len(text) + 400, rounding=ROUND_HALF_UP):
        return f"{round(Decimal(text), digits):f}"


def _typed(table: Table, values: Mapping[str, str | None]) -> dict[str, object]:
    """Under the other side's names, with numbers, booleans and JSON as such."""

    def value(column: Column, text: str) -> object:
        if column.base in NUMBERS and Decimal(text).is_finite():
            return Decimal(text)
        return (
            text == "t" if column.category == "B" else msgspec.Raw(text) if column.base in ("json", "jsonb") else text
        )

    name = table.settings.target_name
    return {name(n): None if text is None else value(table.source.column(n), text) for n, text in values.items()}


def infer_edits(db: Database, table: Table, fresh: Histories, known: Mapping[tuple[str, ...], str | None]) -> None:
    """Give each polled change the fields that moved since the last one, less those that merely show what we sent."""
    moves: list[tuple[Change, str, str | None, str | None]] = []
    for key, history in fresh.items():
        before: Image | None = msgspec.json.decode(known[key] or "null")
        for change in history:
            change.edit, after = Edit(), change.image
            if before and after:
                moves += [
                    (change, f, before.get(f), after.get(f))
                    for f in table.theirs.values()
                    if before.get(f) != after.get(f)
                ]
            elif before or after:
                moves.append((change, ROW, "t" if before else None, "t" if after else None))
            before = after
    if not moves:
        return
    sent = conflicts.expected(db, table.name, list({key_text(move[0].key) for move in moves}))
    texts = [(field, text) for _, field, *pair in moves for text in pair]
    same = _canonical(db, table, texts + [(field, text) for (_, field), values in sent.items() for _, text in values])
    seen = []
    for change, field, before_text, after_text in moves:
        now, ours = same[field, after_text], sent.get((key_text(change.key), field), [])
        place = next((n for n, (_, text) in enumerate(ours, 1) if same[field, text] == now), 0)
        seen += [id for id, _ in ours[:place]]
        del ours[:place]
        if not place and now != same[field, before_text] and change.edit:
            change.edit.changed += table.key if field == ROW else (field,)
    conflicts.settle(db, seen)


def _canonical(
    db: Database, table: Table, texts: list[tuple[str, str | None]]
) -> dict[tuple[str, str | None], str | None]:
    """One spelling for each value: we may send 10.50, and read back 10.5."""
    found = {(field, text): text for field, text in texts}
    for field in {field for field, _ in found} - {ROW}:
        type, values = table.source.column(field).portable, [text for name, text in found if name == field]
        cast = "trim_scale(v::numeric)" if type in NUMBERS else f"v::{'jsonb' if type == 'json' else type}"
        spelled = db.column(f"select {cast}::text from unnest($1::text[]) as v", array(values))
        found |= {(field, text): one for text, one in zip(values, spelled, strict=True)}
    return found
