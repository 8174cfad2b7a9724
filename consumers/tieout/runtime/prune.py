"""Deletes old rows from the outbox, the changelog, the inbox and what is kept as long as it, in small batches."""

import threading
from collections.abc import Callable

from tieout.config import Config
from tieout.model.times import duration
from tieout.pg.db import Database
from tieout.store import beats, changelog, commands, inbox, markers, outbox, progress

_INBOX_BATCH = 5_000
_PAUSE = 0.05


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
    if target and (reached := progress.reached(target)):
        # The horizon is in source time: behind the stream, and behind any event that the outbox could send again.
        before = reached - duration(keep.inbox)
        if source and (oldest := outbox.oldest(source, among=1000)):
            before = min(before, oldest)
        drain(lambda: inbox.prune(target, before, _INBOX_BATCH))
        drain(lambda: commands.prune(target, before, _INBOX_BATCH))
