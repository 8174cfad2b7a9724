"""What a reconciliation is asked to do."""

from msgspec import Struct

from tieout.model.messages import Key


class Request(Struct, frozen=True):
    repair: bool = False
    full: bool = False
    delete_unknown: bool = True  # extra rows that tieout never wrote
    mass_change: bool = False
    duty: float = 1
    refusal: str | None = None  # why it may not repair after all
    keys: tuple[Key, ...] = ()  # only these rows
    touched: bool = False  # only the rows that someone else has written
    exact: bool = False  # whatever the table's tolerance
