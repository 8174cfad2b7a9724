"""Turns a table's changes into statement parameters. It touches no database, so it can run beside the write."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import astuple

from tieout.apply.projection import Columns, Rows
from tieout.model import flaws
from tieout.model.errors import BadMessage, Drift
from tieout.model.messages import NO_IMAGE, Change, image_type, split_log_version
from tieout.model.tables import Table
from tieout.pg.arrays import Transposer, array
from tieout.store.registry import Replica

Image = dict[str, str | None]
UNFIT = (BadMessage, Drift, ValueError, msgspec.DecodeError, RecursionError)  # what `Prepared` raises for a bad change

_IMAGES_AT_ONCE = 256  # The values of this many images stay in the processor's cache.
_image = msgspec.json.Decoder(Image | None).decode


class Prepared:
    """The last change of each key, ready for the ledger and for the replica."""

    def __init__(self, replica: Replica, changes: Sequence[Change], *, in_order: bool = False) -> None:
        """`in_order` is for a caller that has each key once, in the order of the source's index."""
        self._table = table = replica.spec
        self.revision = replica.revision
        self._ledger = replica.ledger
        self.changes = list(changes) if in_order else _latest(table, changes)
        self.claim = replica.ledger.parameters(self.changes)
        if any("\0" in keys for keys in self.claim[: len(table.key)]):
            raise BadMessage("A key has a NUL")  # `check` says which
        self._all = self._rows(self.changes)

    @property
    def unknown(self) -> set[str]:
        """Fields that the table is not known to have. The longest image stands for all."""
        longest = max((change.raw for change in self.changes), key=len, default=NO_IMAGE)
        return (_image(longest) or {}).keys() - {*self._table.source.names}

    def restamp(self) -> None:
        """After the changes' versions have all risen by the same amount."""
        self._ledger.restamp(self.claim, self.changes)

    def rows(self, part: list[Change]) -> Rows:
        """The parameters for some of `changes`."""
        rows = self._all if len(part) == len(self.changes) else self._rows(part)
        if len(part) == 1 and any("\0" in column for columns in rows.live.values() for column in columns):
            image = _rename(self._table, _image(part[0].raw) or {})
            for name in self._table.inputs(tuple(self._table.mapping)):
                if "\0" in (text := image.get(name) or ""):
                    raise flaws.refusal(f"column {name}", text)
        return rows

    def _rows(self, changes: list[Change]) -> Rows:
        gone = [change.key for change in changes if change.raw == NO_IMAGE]
        live = [change for change in changes if change.raw != NO_IMAGE] if gone else changes
        try:
            values = _whole(self._table, live) if live else {}
        except (msgspec.ValidationError, ValueError):
            values = _by_columns(self._table, live)
        return Rows(self._ledger.key_arrays(gone) if gone else None, values)


def _latest(table: Table, changes: Sequence[Change]) -> list[Change]:
    # The sort is stable, so of two changes with one version the later in the stream wins.
    latest = {change.key: change for change in sorted(changes, key=attrgetter("version"))}
    if set(map(len, latest)) - {len(table.key)}:
        raise BadMessage("The change has no whole key")
    if table.settings.enums:
        for change in changes:
            if latest[change.key] is not change:
                check(table, change)
    # In key order, or nearly, each index page is visited once.
    return sorted(latest.values(), key=lambda change: change.key[0].rjust(12))


@functools.lru_cache(maxsize=1024)
def _reader(names: tuple[str, ...]) -> Callable[[bytes], list[Any]]:
    return msgspec.json.Decoder(image_type(names)).decode_lines


def _whole(table: Table, changes: list[Change]) -> dict[Columns, list[str]]:
    """For images that have every column, as nearly all do."""
    columns = tuple(table.mapping)
    inputs, enums = table.inputs(columns), table.settings.enums
    names = tuple(dict.fromkeys([*inputs, *enums]))
    read, values = _reader(names), Transposer(len(inputs))
    for start in range(0, len(changes), _IMAGES_AT_ONCE):
        rows = list(map(astuple, read(b"\n".join([change.raw for change in changes[start : start + _IMAGES_AT_ONCE]]))))
        if enums:
            _check_enums(table, [dict(zip(names, row, strict=True)) for row in rows])
        values.add(rows)
    return {columns: values.arrays()}


def check(table: Table, change: Change) -> None:
    """Raise if this one change is malformed, or shows that the table has drifted."""
    if len(change.key) != len(table.key):
        raise BadMessage("The change has no whole key")
    if "\0" in (key := "".join(change.key)):
        raise flaws.refusal("key", key)
    if (image := _image(change.raw)) is not None:
        _fillable(table, change, _rename(table, image))
        _check_enums(table, [image])


def _by_columns(table: Table, changes: list[Change]) -> dict[Columns, list[str]]:
    """For images that are older or newer than the table's columns: group them by the columns that they can fill."""
    groups: dict[Columns, list[Image]] = defaultdict(list)
    known: dict[tuple[Columns, bool], Columns] = {}
    for change in changes:
        image = _rename(table, _image(change.raw) or {})
        if (kind := (tuple(image), _may_lack(table, change))) not in known:
            known[kind] = _fillable(table, change, image)
        groups[known[kind]].append(image)
    for images in groups.values():
        _check_enums(table, images)
    return {
        columns: [array([image[name] for image in images]) for name in table.inputs(columns)]
        for columns, images in groups.items()
    }


def _rename(table: Table, image: Image) -> Image:
    for old, new in table.former_names.items():
        if old in image and new not in image:
            image[new] = image.pop(old)
    return image


def _may_lack(table: Table, change: Change) -> bool:
    """An image may lack a column that it says is unchanged, or that was added after it was made."""
    made = split_log_version(change.version)[2]  # a log's time, or all of a version that is only a counter
    return change.partial or made <= table.shaped_at


def _fillable(table: Table, change: Change, image: Image) -> Columns:
    """The target columns that this image can fill."""
    absent = {name for name in table.inputs(tuple(table.mapping)) if name not in image}
    if not absent:
        return tuple(table.mapping)
    if not _may_lack(table, change):
        raise Drift(
            f"Changes to {table.name} no longer have the column {', '.join(sorted(absent))}: "
            f"it was dropped or renamed. Do the same to {table.target}, or mend `columns`, and run: tieout setup"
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
