"""An entity set of an OData service, version 2, 3 or 4.

Rows are always read in the order of their key, since a stamp in JSON may be coarser than the one that the service
sorts by.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from tieout.capture.poll.odata.http import Client, Refused, moment
from tieout.capture.poll.odata.model import TYPES, Model, kind_of, parse
from tieout.capture.poll.odata.paging import JSON, EntitySet, page_of
from tieout.capture.sql.cursor import LOWEST, Bound, Clock, CursorSource
from tieout.config import OData
from tieout.config.kinds import PollSettings
from tieout.model.errors import ConfigError
from tieout.model.messages import Key
from tieout.model.source import Row

_TERMS_PER_FILTER = 15  # ASP.NET refuses a $filter of more than 100 nodes.


class ODataSource(CursorSource):
    def __init__(self, name: str, settings: PollSettings, service: OData) -> None:
        super().__init__(name, settings)
        self._client, self._size = Client(service), service.page_size
        self._entity = settings.entity or name
        self._stamped = settings.changes or self._entity
        self._sets: dict[tuple[str, Key], EntitySet] = {}

    @functools.cached_property
    def _models(self) -> dict[str, Model]:
        names = (self._entity, self._stamped)
        try:
            document = self._client.get(self._client.url("$metadata", {}), "application/xml").body
        except Refused as error:
            if not (self.settings.types and self.settings.key):
                raise ConfigError(f"{error} If it has no $metadata, give the table `types` and `key`.") from None
            answer = self._client.get(self._client.url(self._entity, {"$top": 1, "$format": "json"}), JSON)
            kinds = {name: kind_of(type) for name, type in self.settings.types.items()}
            return dict.fromkeys(names, Model(page_of(answer, self._client.shown).modern, kinds, []))
        return {name: parse(document, name) for name in set(names)}

    def _set(self, name: str) -> EntitySet:
        if (identity := (name, tuple(self.key))) not in self._sets:
            self._sets[identity] = EntitySet(self._client, name, self._models[name], self.key, self._size)
        return self._sets[identity]

    def describe(self) -> tuple[Mapping[str, str | None], Sequence[str]]:
        self.__dict__.pop("_models", None)
        self._sets.clear()
        model = self._models[self._entity]
        columns = self.chosen({name: TYPES.get(kind, "text") for name, kind in model.kinds.items()}, model.key)
        if self.settings.cursor:
            self.check(self._models[self._stamped].kinds)
        return columns, self.key

    def clock(self) -> Clock:
        answer = self._set(self._stamped).ask({"select": self.key[0], "top": 1})
        page_of(answer, self._client.shown)
        if not (now := moment(answer.headers.get("Date"))):
            raise ConfigError(f"{self._client.shown} sends no Date header to tell its time by. Remove `cursor`.")
        return Clock(now)

    def cursor_type(self) -> str:
        kinds, cursor = self._models[self._stamped].kinds, self.settings.cursor or ""
        if cursor not in kinds:
            self.check(kinds)
        return TYPES.get(kinds[cursor], "text")

    def highest(self) -> int | None:
        cursor = self.settings.cursor or ""
        entities = self._set(self._stamped)
        rows = entities.first([cursor], top=1, orderby=f"{cursor} desc")
        if rows and rows[0][cursor] is None:  # some sort nulls last
            rows = entities.first([cursor], top=1, orderby=f"{cursor} desc", filter=f"{cursor} ne null")
        return int(Decimal(rows[0][cursor])) if rows else None

    def read(self, since: Bound | None, after: Sequence[str] | None) -> Iterator[list[Row]]:
        after = after and after[-len(self.key) :]
        if since is None:
            return self._set(self._entity).pages(list(self.types), None, after)
        cursor, entities = self.settings.cursor or "", self._set(self._stamped)
        # The lowest bound of all fits no 32-bit literal.
        where = f"{cursor} ne null" if since == LOWEST else entities.term(cursor, "ge", str(since))
        return entities.pages([cursor, *(() if self.settings.changes else self.types)], where, after)

    def unstamped(self) -> Iterator[list[Row]]:
        cursor = self.settings.cursor or ""
        if cursor not in self._models[self._entity].required:
            with contextlib.suppress(Refused):  # not all can compare with null, and reconciliation finds these rows too
                pages = self._set(self._entity).pages([cursor, *self.types], f"{cursor} eq null", None)
                yield from itertools.takewhile(
                    lambda rows: rows[0][cursor] is None, pages
                )  # a service may ignore the filter

    def fetch(self, keys: Sequence[Key]) -> Iterator[Row]:
        entities, step = self._set(self._entity), max(1, _TERMS_PER_FILTER // len(self.key))
        for start in range(0, len(keys), step):
            wanted = set()
            for key in keys[start : start + step]:
                with contextlib.suppress(ValueError, ArithmeticError):  # no row can have what its type cannot hold
                    wanted.add(" and ".join(entities.equal(key)))
            where = " or ".join(f"({term})" for term in sorted(wanted))
            for rows in entities.pages(list(self.types), where, None) if wanted else ():
                yield from (row for row in rows if " and ".join(entities.equal(entities.key_of(row))) in wanted)

    def close(self) -> None:
        self._client.close()
