"""Deletes old rows from the outbox, the changelog, the inbox and what is kept as long as it, in small batches."""

import threading
from collections.abc import Callable

from tieout.config import Config
from tieout.model.tables import duration
from tieout.pg.db import Database
from tieout.pipeline import fence
from tieout.store import beats, changelog, commands, conflicts, inbox, markers, outbox, progress, registry

_INBOX_BATCH = 5_000
_PAUSE = 0.05


def forget_pushes(config: Config, target: Database, stop: threading.Event) -> None:
    """A value that was sent, and that a later poll has not shown, never will be. It must not excuse a real conflict."""
    if sent := conflicts.long_sent(target):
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
        drain(lambda: beats.prune(source, age, needed))
        drain(lambda: changelog.prune_commits(source, config))
        drain(lambda: changelog.prune_changelog(source, config, duration(keep.changelog)))
        drain(lambda: outbox.prune(source, duration(keep.outbox), archive=keep.archive_outbox))
    if target and (reached := progress.source_time(target)):
        # The horizon is in source time: behind the stream, and behind any event that the outbox could send again.
        before = reached - duration(keep.inbox)
        if source and (oldest := outbox.oldest(source, among=1000)):
            before = min(before, oldest)
        drain(lambda: inbox.prune(target, before, _INBOX_BATCH))
        drain(lambda: commands.prune(target, before, _INBOX_BATCH))
