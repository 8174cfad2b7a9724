"""Which of the configuration's tables can be worked on, and which have a fault of their own and stay as they are."""

import contextlib
from collections.abc import Iterator, Mapping

import psycopg
from msgspec import structs

from tieout.capture.patterns import matches
from tieout.capture.steps import LeftTable, SourceTable
from tieout.config import Config
from tieout.model.errors import TieoutError
from tieout.model.retry import is_outage, summary
from tieout.model.settings import Settings
from tieout.pg.db import Database
from tieout.store.registry import Replica


class Survey:
    def __init__(self, config: Config, known: Mapping[str, Replica]) -> None:
        """`known` is the registry, with the tables that have been removed."""
        self._config, self._known = config, known
        self.tables: list[SourceTable] = []
        self.left: list[LeftTable] = []

    def as_set_up(self, name: str) -> Replica | None:
        return replica if (replica := self._known.get(name)) and not replica.removed else None

    def has_matched(self, pattern: str) -> bool:
        return any(matches(pattern, name) for name in self._known if name not in self._config.tables)

    def may_leave(self, name: str, settings: Settings) -> bool:
        """Not if its section is new or edited: that may be a mistake, to be refused before anything changes."""
        if replica := self.as_set_up(name):
            return replica.spec.settings == settings
        patterns = [pattern for pattern in self._config.tables if "*" in pattern and matches(pattern, name)]
        return name not in self._config.tables and any(map(self.has_matched, patterns))

    @contextlib.contextmanager
    def sparing(self, name: str, settings: Settings, only_needs: Database | None = None) -> Iterator[None]:
        """If the block fails, leave this table. An outage is everyone's, unless `only_needs` is still there."""
        try:
            yield
        except (TieoutError, psycopg.Error) as error:
            is_its_own = not is_outage(error) or (only_needs is not None and not only_needs.conn.closed)
            if not (is_its_own and self.may_leave(name, settings)):
                raise
            said = str(error) if isinstance(error, TieoutError) else f"It cannot be read: {summary(error)}."
            self.leave(name, settings, said)

    def leave(self, name: str, settings: Settings, cause: str) -> None:
        if name in self._config.tables and self._config.kafka and "tieout setup" not in cause:
            cause += f" Mend that or remove [tables.{name}], and run: tieout setup"
        shape = None
        if replica := self.as_set_up(name):  # the file says what may leave the source, whatever the target's record has
            columns = tuple(column for column in replica.spec.source.columns if column.name not in settings.exclude)
            shape = structs.replace(replica.spec.source, columns=columns)
        self.tables[:] = [table for table in self.tables if table.name != name]  # set-up's captures share the list
        self.left.append(LeftTable(name, settings, shape, cause))
