"""`tieout init`: writes a commented configuration for a real source."""

import json
import re

from tieout.model.errors import ConfigError
from tieout.model.settings import Settings
from tieout.pg import catalog, mapping
from tieout.pg.catalog import Relation
from tieout.pg.db import Database

_HEAD = """# ${{NAME}} reads the environment. `tieout doctor` checks this file, and `tieout setup` applies it.
name = {name}  # also names the topics, the slot and the connector
# owner = "billing-team"  # who answers for dead letters; without one, a failing message halts the pipeline
# notify = ["${{TIEOUT_NOTIFY}}"]  # where to tell the owner: tgram://, slack://, mailto://, json://...
# handlers = "handlers:app"  # a tieout.App in handlers.py, beside this file

[source]
dsn = "${{TIEOUT_SOURCE_DSN}}"

[target]
dsn = "${{TIEOUT_TARGET_DSN}}"

# Without [kafka] and [connect], nothing is installed in the source, and tieout only reconciles.
[kafka]
"bootstrap.servers" = "${{TIEOUT_KAFKA}}"

[connect]
url = "${{TIEOUT_CONNECT_URL}}"

# An empty section copies a table under the same name, with the same columns. Delete those that you do not want.
"""


def _toml(value: object) -> str:
    """JSON's strings and lists are TOML's too."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def configuration(source: Database, name: str | None) -> tuple[str, int]:
    """The file's text, and how many tables it replicates."""
    name = name or re.sub(r"^[^a-z]+|[^a-z0-9_]", "", source.conn.info.dbname.lower())[:40] or "erp"
    sections = [_section(source, table, catalog.require(source, table)) for table in catalog.table_names(source)]
    return _HEAD.format(name=_toml(name)) + "".join(sections), sum(text.startswith("\n[") for text in sections)


def _section(source: Database, name: str, relation: Relation) -> str:
    header = f"[tables.{name if re.fullmatch(r'[A-Za-z0-9_]+', name) else _toml(name)}]"
    primary = any(key.primary for key in relation.unique_keys)
    key = () if primary else next((key.columns for key in relation.unique_keys), ())
    try:
        mapping.source_side(name, Settings(key=key), relation)
        if not catalog.may(source, relation.shape, "select"):
            raise ConfigError("The role in source.dsn may not read it.")
    except ConfigError as error:
        return f"\n# {header}\n# {' '.join(str(error).split())}\n"
    size = source.value("select pg_size_pretty($1::bigint)", catalog.estimate(source, relation.shape)[1])
    lines = [f"\n{header}  # {size}"]
    if key:
        lines.append(f"key = {_toml(key)}")
    dates = [column.name for column in relation.shape.columns if column.base == "date"]
    amounts = [column.name for column in relation.shape.columns if column.base == "numeric"]
    if dates:
        lines.append(f'# reconcile = {{ by = {_toml(dates[:1])}, sum = {_toml(amounts[:2])}, lookback = "7d" }}')
    return "\n".join(lines) + "\n"
