"""Turns a table's changes into statement parameters. It touches no database, so it can run beside the write."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

import msgspec

from tieout.errors import BadMessage, Drift
from tieout.messages import Change
from tieout.store.projection import Columns, Rows
from tieout.store.registry import Replica
from tieout.tables import Table

Image = dict[str, str | None]
UNFIT = (BadMessage, Drift, ValueError, msgspec.DecodeError, RecursionError)  # what `Prepared` raises for a bad change

_image = msgspec.json.Decoder(Image | None).decode


class Prepared:
    """The last change of each key, ready for the ledger and for the replica."""

    def __init__(self, replica: Replica, changes: Sequence[Change]) -> None:
        self.revision = replica.revision
        # The sort is stable, so of two changes with one version the later in the stream wins.
        latest = {change.key: change for change in sorted(changes, key=attrgetter("version"))}
        if replica.spec.settings.enums:
            for change in changes:
                if latest[change.key] is not change:
                    check(replica.spec, change)
        # In key order, or nearly, each index page is visited once.
        self.changes = [latest[key] for key in sorted(latest, key=_nearly_in_order)]
        if set(map(len, latest)) - {len(replica.key_types)}:
            raise BadMessage("The change has no whole key")
        self.claim = replica.ledger.parameters(self.changes)
        self.rows = rows(replica, self.changes)


def _nearly_in_order(key: tuple[str, ...]) -> str:
    return key[0].rjust(12) if key else ""


def rows(replica: Replica, changes: Sequence[Change]) -> Rows:
    table = replica.spec
    images = [_image(change.raw) for change in changes]
    gone = [change.key for change, image in zip(changes, images, strict=True) if image is None]
    whole = [image for image in images if image is not None]
    columns = tuple(table.mapping)
    try:
        live = {columns: _values(whole, table.inputs(columns))}
    except KeyError:  # some are older or newer than the table's columns
        groups: dict[Columns, list[Image]] = defaultdict(list)
        known: dict[Columns, Columns] = {}
        for change, image in zip(changes, images, strict=True):
            if image is not None:
                names = tuple(_rename(table, image))
                if names not in known or change.version > table.shaped_at:
                    known[names] = _fillable(table, change, image)
                groups[known[names]].append(image)
        live = {fillable: _values(group, table.inputs(fillable)) for fillable, group in groups.items()}
    _check_enums(table, whole)
    return replica.projection.rows(gone, live)


def check(table: Table, change: Change) -> None:
    """Raise if this one change is malformed, or shows that the table has drifted."""
    if len(change.key) != len(table.key):
        raise BadMessage("The change has no whole key")
    if (image := _image(change.raw)) is not None:
        _fillable(table, change, _rename(table, image))
        _check_enums(table, [image])


def _values(images: list[Image], names: list[str]) -> list[tuple[Any, ...]]:
    return list(map(itemgetter(*names), images)) if len(names) > 1 else [(image[names[0]],) for image in images]


def _rename(table: Table, image: Image) -> Image:
    for old, new in table.former_names.items():
        if old in image and new not in image:
            image[new] = image.pop(old)
    return image


def _fillable(table: Table, change: Change, image: Image) -> Columns:
    """The target columns that this image can fill. Only an image from before a column was added may lack it."""
    absent = {name for name in table.inputs(tuple(table.mapping)) if name not in image}
    if not absent:
        return tuple(table.mapping)
    if change.version > table.shaped_at:
        raise Drift(
            f"Changes to {table.name} no longer have the column {', '.join(sorted(absent))}: it was dropped or renamed "
            f"in the source. Do the same to {table.target}, or mend `columns`, and run: tieout setup"
        )
    if needed := absent & set(table.inputs(table.target_key)):
        raise BadMessage(f"The change lacks the column {needed.pop()}, which the key or `where` needs")
    return tuple(name for name in table.mapping if not absent & set(table.inputs([name])))


def _check_enums(table: Table, images: list[Image]) -> None:
    for column, declared in table.settings.enums.items():
        if unknown := {image.get(column) for image in images} - {None, *declared}:
            raise Drift(
                f"{table.name}.{column} has the undeclared value {unknown.pop()!r}. "
                f"Add it to `enums` in [tables.{table.name}], and run: tieout setup"
            )
