"""Turns a table's changes into statement parameters. It touches no database, so it can run beside the write."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

import msgspec

from tieout.errors import BadMessage, Drift
from tieout.messages import Change, split_log_version
from tieout.store.projection import Columns, Rows
from tieout.store.registry import Replica
from tieout.tables import Table

Image = dict[str, str | None]
Values = tuple[Any, ...]
UNFIT = (BadMessage, Drift, ValueError, msgspec.DecodeError, RecursionError)  # what `Prepared` raises for a bad change

_image = msgspec.json.Decoder(Image | None).decode


class Prepared:
    """The last change of each key, ready for the ledger and for the replica."""

    def __init__(self, replica: Replica, changes: Sequence[Change]) -> None:
        table = replica.spec
        self.revision = replica.revision
        self._projection = replica.projection
        # The sort is stable, so of two changes with one version the later in the stream wins.
        latest = {change.key: change for change in sorted(changes, key=attrgetter("version"))}
        if set(map(len, latest)) - {len(table.key)}:
            raise BadMessage("The change has no whole key")
        if table.settings.enums:
            for change in changes:
                if latest[change.key] is not change:
                    check(table, change)
        # In key order, or nearly, each index page is visited once.
        self.changes = [latest[key] for key in sorted(latest, key=lambda key: key[0].rjust(12))]
        self.claim = replica.ledger.parameters(self.changes)

        images = [change.parsed or _image(change.raw) for change in self.changes]
        pairs = list(zip(self.changes, images, strict=True))
        whole = [image for image in images if image is not None]
        columns = tuple(table.mapping)
        try:
            self._live = {
                columns: ([c for c, image in pairs if image is not None], _values(whole, table.inputs(columns)))
            }
        except KeyError:
            self._live = _by_columns(table, pairs)
        _check_enums(table, whole)
        self.unknown = max(whole, key=len, default={}).keys() - {*table.source.names}
        gone = [change.key for change, image in pairs if image is None]
        self._all = self._projection.rows(gone, {columns: values for columns, (_, values) in self._live.items()})

    def rows(self, part: list[Change]) -> Rows:
        """The parameters for some of `changes`."""
        if len(part) == len(self.changes):
            return self._all
        gone, live = [], defaultdict(list)
        for change in part:
            if found := self._by_change.get(id(change)):
                live[found[0]].append(found[1])
            else:
                gone.append(change.key)
        return self._projection.rows(gone, live)

    @functools.cached_property
    def _by_change(self) -> dict[int, tuple[Columns, Values]]:
        groups = self._live.items()
        return {id(c): (columns, row) for columns, group in groups for c, row in zip(*group, strict=True)}


def check(table: Table, change: Change) -> None:
    """Raise if this one change is malformed, or shows that the table has drifted."""
    if len(change.key) != len(table.key):
        raise BadMessage("The change has no whole key")
    if (image := _image(change.raw)) is not None:
        _fillable(table, change, _rename(table, image))
        _check_enums(table, [image])


def _values(images: list[Image], names: list[str]) -> list[Values]:
    return list(map(itemgetter(*names), images)) if len(names) > 1 else [(image[names[0]],) for image in images]


def _by_columns(
    table: Table, pairs: list[tuple[Change, Image | None]]
) -> dict[Columns, tuple[list[Change], list[Values]]]:
    """For images that are older or newer than the table's columns: group them by the columns that they can fill."""
    groups: dict[Columns, list[tuple[Change, Image]]] = defaultdict(list)
    known: dict[tuple[Columns, bool], Columns] = {}
    for change, image in pairs:
        if image is not None:
            kind = (tuple(_rename(table, image)), _may_lack(table, change))
            if kind not in known:
                known[kind] = _fillable(table, change, image)
            groups[known[kind]].append((change, image))
    return {
        columns: ([change for change, _ in group], _values([image for _, image in group], table.inputs(columns)))
        for columns, group in groups.items()
    }


def _rename(table: Table, image: Image) -> Image:
    for old, new in table.former_names.items():
        if old in image and new not in image:
            image[new] = image.pop(old)
    return image


def _may_lack(table: Table, change: Change) -> bool:
    """An image may lack a column that it says is unchanged, or that was added after it was made."""
    made = change.version if table.settings.kind == "trigger" else split_log_version(change.version)[2]
    return change.partial or made <= table.shaped_at


def _fillable(table: Table, change: Change, image: Image) -> Columns:
    """The target columns that this image can fill."""
    absent = {name for name in table.inputs(tuple(table.mapping)) if name not in image}
    if not absent:
        return tuple(table.mapping)
    if not _may_lack(table, change):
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
