"""Gets every row of an OData entity set, or raises. No short page is taken for the last: services cap them unasked."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from tieout.capture.poll.odata.http import Answer, Client, Refused
from tieout.capture.poll.odata.model import Model, reader, spell
from tieout.model.errors import Outage, TieoutError
from tieout.model.messages import Key
from tieout.model.source import Row

Pager = Callable[[Sequence[str], str | None, Sequence[str] | None], Iterator[list[Row]]]

JSON = "application/json"
_MOST_EMPTY_PAGES_IN_A_ROW = 1000
_decode = msgspec.json.Decoder(float_hook=Decimal).decode


class Results(Struct):
    entities: list[dict[str, Any]]
    link: str | None
    count: int | None
    modern: bool


def page_of(answer: Answer, shown: str) -> Results:
    try:
        document = _decode(answer.body.decode("utf-8-sig"))
        inner = document.get("d", document)
        inner = {"results": inner} if isinstance(inner, list) else inner
        entities = inner["results" if "d" in document else "value"]

        def note(*names: str) -> Any:
            return next((inner[name] for name in names if inner.get(name) is not None), None)

        link = note("@odata.nextLink", "@nextLink", "odata.nextLink", "__next")
        count = note("@odata.count", "@count", "odata.count", "__count")
        if isinstance(entities, list) and set(map(type, entities)) <= {dict} and isinstance(link, str | None):
            old = "d" in document or "odata.metadata" in document or "DataServiceVersion" in answer.headers
            if not note("error", "odata.error"):
                return Results(entities, link, None if count is None else int(count), not old)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        pass
    kind = answer.headers.get("Content-Type", "no type")[:60]
    raise Outage(f"{shown} answers with something that is no whole page of rows ({kind}). Check it, and [odata].")


class EntitySet:
    """Requests for one entity set, whose rows are told apart by `key`."""

    def __init__(self, client: Client, name: str, model: Model, key: Sequence[str], size: int) -> None:
        self.client, self.name, self.model, self.key, self.size = client, name, model, list(key), size
        self._order: str | None = None
        self._pager: Pager | None = None
        self._links = False  # whether it has ever given a next link

    def ask(self, options: Mapping[str, object]) -> Answer:
        given = {f"${name}": value for name, value in options.items() if value}
        return self._get(self.client.url(self.name, given if self.model.modern else given | {"$format": "json"}))

    def _get(self, url: httpx.URL) -> Answer:
        return self.client.get(url, f"{JSON};IEEE754Compatible=true, {JSON};q=0.9" if self.model.modern else JSON)

    def _chain(self, names: Sequence[str], **options: object) -> Iterator[tuple[list[Row], int | None]]:
        """The pages of one request, by the service's own links, each with the count that it gave."""
        answer = self.ask({"select": ",".join(names), "orderby": self._order, "top": self.size} | options)
        links, empty, before = set(), 0, None
        while True:
            page = page_of(answer, self.client.shown)
            empty = 0 if page.entities and page.entities != before else empty + 1
            yield self._rows(page.entities, names), page.count
            if not page.link:
                return
            if hash(page.link) in links or empty > _MOST_EMPTY_PAGES_IN_A_ROW:
                raise TieoutError(f"The next links of {self.name} go round in a circle. Have the service mended.")
            links.add(hash(page.link))
            self._links = True
            answer, before = self._get(self.client.follow(answer.url, page.link)), page.entities

    def first(self, names: Sequence[str], **options: object) -> list[Row]:
        return next((rows for rows, _ in self._chain(names, **options) if rows), [])

    def _rows(self, entities: list[dict[str, Any]], names: Sequence[str]) -> list[Row]:
        rows: list[dict[str, Any]] = [{} for _ in entities]
        for name in names:
            read = reader(self.model.kinds.get(name, "String"))
            try:
                for row, entity in zip(rows, entities, strict=True):
                    row[name] = None if (value := entity[name]) is None else read(value)
            except KeyError:
                raise TieoutError(
                    f"A row of {self.name} has no {name}. If the service has dropped or renamed it, do the same to "
                    "the replica and run: tieout setup"
                ) from None
            except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
                raise TieoutError(f"A value of {self.name}.{name} is not of its type. Add it to `exclude`.") from None
            if name in self.key and any(row[name] is None for row in rows):
                raise TieoutError(f"A row of {self.name} has no value in {name}. Choose a `key` that is never null.")
        return list(rows)

    def term(self, name: str, operator: str, text: str) -> str:
        return f"{name} {operator} {spell(self.model.kinds.get(name, 'String'), text, self.model.modern)}"

    def key_of(self, row: Row) -> Key:
        return tuple(row[name] for name in self.key)

    def equal(self, key: Sequence[str]) -> list[str]:
        return [self.term(name, "eq", text) for name, text in zip(self.key, key, strict=False)]

    def _past(self, key: Sequence[str]) -> str:
        steps = ([*self.equal(key[:n]), self.term(name, "gt", key[n])] for n, name in enumerate(self.key))
        return " or ".join(f"({' and '.join(step)})" for step in steps)

    def pages(self, names: Sequence[str], where: str | None, after: Sequence[str] | None) -> Iterator[list[Row]]:
        names = list(dict.fromkeys([*self.key, *names]))
        pager = self._pager or self._choose()
        self._pager = None  # after a read that fails, the service is tried out again
        yield from (pager or self._follow)(names, where, after)
        self._pager = pager

    def _choose(self) -> Pager | None:
        """The best way that works, since some services only pretend to obey. With under two rows, nobody can tell."""

        def one(**options: object) -> list[Row]:
            with contextlib.suppress(Refused):
                return self.first(self.key, top=1, **options)
            return []

        self._order = ",".join(self.key)
        try:
            head = self.first(self.key, top=2)
        except Refused:
            self._order = None
            head = self.first(self.key, top=2)
        if not head:
            return None
        sought: list[Row] = []
        with contextlib.suppress(ValueError, ArithmeticError):
            sought = one(filter=self._past(self.key_of(head[0])))
        skipped = one(skip=1)
        if not (second := [row for row in head + skipped + sought if row != head[0]][:1]):
            return None
        backwards = ",".join(f"{name} desc" for name in self.key)
        if self._order and sought[:1] == second and one(orderby=backwards)[:1] not in ([], head[:1]):
            return self._seek
        return self._skip if skipped[:1] == second else self._follow

    def _seek(self, names: Sequence[str], where: str | None, after: Sequence[str] | None) -> Iterator[list[Row]]:
        """Each request starts past the last key. A next link may count rows off, and so miss one after a delete."""
        ends = set()
        while True:
            try:
                terms = [term for term in (where, after and self._past(after)) if term]
            except (ValueError, ArithmeticError):
                raise TieoutError(f"A key of {self.name} is not of its type. Choose another `key`.") from None
            rows = self.first(names, filter=" and ".join(f"({term})" for term in terms))
            if not rows:
                return
            if (after := self.key_of(rows[-1])) in ends:
                raise TieoutError(f"{self.name} gives the same page again. Choose a `key` that it can sort and filter.")
            ends.add(after)
            yield rows

    def _count(self, where: str | None) -> int | None:
        counting = {"count": "true"} if self.model.modern else {"inlinecount": "allpages"}
        with contextlib.suppress(Refused):
            return next(self._chain(self.key, top=1, filter=where, **counting))[1]
        return None

    def _fresh(self, rows: list[Row], seen: set[int]) -> list[Row]:
        fresh = {mark: row for row in rows if (mark := hash(self.key_of(row))) not in seen}
        seen.update(fresh)
        return list(fresh.values())

    def _skip(self, names: Sequence[str], where: str | None, _: object) -> Iterator[list[Row]]:
        """Each request starts among rows that we have had, which shows that no delete has pulled one past us."""
        total, skip, end = self._count(where), 0, 0
        seen: set[int] = set()
        while True:
            rows = self.first(names, filter=where, skip=skip)
            if end and not (rows and hash(self.key_of(rows[0])) in seen):
                raise self._shifted()
            end = skip + len(rows)
            if not (fresh := self._fresh(rows, seen)):
                break
            yield fresh
            skip = end - max(1, len(rows) // 10)
        if end and self.first(self.key, filter=where, skip=end, top=1):
            raise self._shifted()
        if total is not None and len(seen) < total and len(seen) < (self._count(where) or 0):  # its order is not steady
            raise self._shifted()

    def _follow(self, names: Sequence[str], where: str | None, _: object) -> Iterator[list[Row]]:
        """By next links alone, checked against the service's count."""
        total, pages = self._count(where), 0
        seen: set[int] = set()
        for rows, _ in self._chain(names, filter=where, top=None):
            pages += 1
            if fresh := self._fresh(rows, seen):
                yield fresh
        if total is None and not self._links and len(seen) > 1:
            raise TieoutError(
                f"{self.name} has no next link, and obeys neither $count, $skip nor $filter, so nothing shows where "
                "it ends. Have one of them turned on, or write a tieout.Source for it."
            )
        if total is not None and (len(seen) < total or (pages > 1 and total != self._count(where))):
            raise self._shifted()

    def _shifted(self) -> Outage:
        return Outage(f"{self.name} changed while it was read, or holds rows back. It is read again later.")
