"""Deletes old rows from the outbox, the changelog, the inbox and what is kept as long as it, in small batches."""

import threading
from collections.abc import Callable

from tieout.config import Config
from tieout.model.tables import duration
from tieout.pg.db import Database
from tieout.pipeline import fence
from tieout.store import changelog, conflicts, inbox, markers, registry

_INBOX_BATCH = 5_000
_DONE_WITH = {
    "commands": "at < $1 and outcome is not null",
    "answered": "at < $1",
    "processes": "moved_at < $1 and state in ('completed', 'compensated')",
}
_PAUSE = 0.05


def forget_pushes(config: Config, target: Database, stop: threading.Event) -> None:
    """A value that was sent, and that a later poll has not shown, never will be. It must not excuse a real conflict."""
    sent = target.column(
        """select id from @.pushed p, lateral (select table_name || ' ' || p.key) as line (name)
           where at < now() - interval '1 min' and line.name not in (select key from @.queue)
             and not exists (select from @.held where key = line.name)"""
    )
    if sent:
        fence.catch_up(
            config, target, target, [r for r in registry.read(target).values() if r.spec.settings.sink], stop
        )
        conflicts.settle(target, sent)


def prune(config: Config, source: Database | None, target: Database | None, stop: threading.Event) -> None:
    def drain(batch: Callable[[], int]) -> None:
        while batch() and not stop.wait(_PAUSE):
            pass

    keep = config.keep
    if source:
        # Beats go first: a marker whose beat is left vouches that the messages after it are left too.
        age = min(duration(keep.changelog), duration(keep.outbox))
        needed = markers.lowest_needed(target) if target else None
        drain(lambda: changelog.prune_beats(source, age, needed))
        drain(lambda: changelog.prune_commits(source, config))
        drain(lambda: changelog.prune_changelog(source, config, duration(keep.changelog)))
        drain(lambda: changelog.prune_outbox(source, duration(keep.outbox), archive=keep.archive_outbox))
    if target and (reached := target.value("select coalesce(min(fence_at), max(reached_at)) from @.progress")):
        # The horizon is in source time: behind the stream, and behind any event that the outbox could send again.
        before = reached - duration(keep.inbox)
        if source and (
            oldest := source.value(
                "select min(created_at) from (select created_at from tieout.events order by xid limit 1000) o"
            )
        ):
            before = min(before, oldest)
        drain(lambda: inbox.prune(target, before, _INBOX_BATCH))
        for table, old in _DONE_WITH.items():
            delete = (
                f"delete from @.{table} where ctid = any (array(select ctid from @.{table} "
                f"where {old} limit {_INBOX_BATCH}))"
            )
            drain(lambda: target.run(delete, before).rowcount)  # noqa: B023  (it is called at once)
