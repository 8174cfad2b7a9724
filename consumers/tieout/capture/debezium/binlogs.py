"""Gives each binlog an epoch, which goes above a change's position: a failover or a reset starts positions again.

Partitions are read at different speeds, so the order of arrival says nothing. Two things do. Within a partition,
positions fall only where the connector sends changes again, or where a new binlog begins. Across partitions, each
envelope has the time at which the connector sent it. An epoch is that time for the first change that we saw of it.
"""

from collections.abc import Sequence

from tieout.model.messages import Change, Origin, log_version, split_log_version
from tieout.pg.db import Database
from tieout.store import log_order, registry
from tieout.store.log_order import Span
from tieout.store.registry import Replica

_POSITION_BITS, _POS_BITS = 80, 48  # a position is a file's number, and then `pos` in that file
_EPOCH_SHIFT = log_version(1 << _POSITION_BITS, 0, 0).bit_length() - 1
_BELOW_EPOCH = (1 << _EPOCH_SHIFT) - 1
_BEFORE_EPOCHS = -1  # What was applied before there were epochs has this as its partition.


def place(db: Database, replica: Replica, floor: int, changes: Sequence[Change]) -> None:
    """Put the epoch into these changes' versions. Each partition's changes must come in its order."""
    history = _History(log_order.spans(db, replica.id))
    if not history.spans and all(change.snapshot for change in changes):
        return
    if not history.spans or not history.place(changes, may_begin=False):
        # Two consumers must not give one binlog two epochs.
        db.run("select pg_advisory_xact_lock(hashtextextended($1, 0))", f"{db.schema} binlogs {replica.id}")
        history = _History(log_order.spans(db, replica.id) or _before_epochs(db, replica, floor))
        known = len(history.epochs)
        history.place(changes, may_begin=True)
        if len(history.epochs) > max(known, 1):
            registry.mark_unverified(db, replica.name, "its source's binlog began anew, and may lack the last changes")
    log_order.save_spans(db, replica.id, [span for span in history.spans if span.partition in history.touched])


def _before_epochs(db: Database, replica: Replica, floor: int) -> list[Span]:
    """Versions with no epoch have epoch 0, and their binlog goes on in it."""
    position, _, millis = split_log_version(max(floor, replica.ledger.highest(db)))
    return [Span(_BEFORE_EPOCHS, 0, 0, -1, [], 0, position, millis, millis, 0)] if position else []


class _History:
    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.epochs: dict[int, list[Span]] = {}
        for span in spans:
            self.epochs.setdefault(span.epoch, []).append(span)
        self.touched: set[int] = set()  # the partitions whose spans may have changed

    def place(self, changes: Sequence[Change], *, may_begin: bool) -> bool:
        """False, with the work half done, if a change is from a binlog that has no epoch and may not begin one."""
        going: dict[int, Span] = {}  # by partition, its span of the last binlog
        top: Span | None = None  # of those, the one that has got furthest
        for change in changes:
            origin, partition = change.origin, change.record.partition()
            assert origin is not None
            version = change.version & _BELOW_EPOCH  # the transaction may be running for a second time
            position, offset, millis = split_log_version(version)
            span = going.get(partition) if partition in self.touched else None
            if change.snapshot:
                epoch, position = self._of_snapshot(position, origin)
                version = log_version(position, offset, millis)
            elif (  # the short way, which nearly all changes take
                span
                and top
                and offset > span.until
                and origin.server in span.servers
                and (position >= top.highest or (position >= span.highest and origin.sent <= top.sent))
            ):
                epoch = _extend(span, position, offset, millis, origin)
                top = span if position >= top.highest else top
            elif (found := self._seen(partition, change, position, offset, millis, origin)) is not None:
                epoch = found
            elif span := self._span_for(partition, version, origin, may_begin):
                epoch = _extend(span, position, offset, millis, origin)
                self.touched.add(partition)
                top = _top(last := self.epochs[max(self.epochs)])
                going = {other.partition: other for other in last}
            else:
                return False
            change.version = epoch << _EPOCH_SHIFT | version
        return True

    def _of_snapshot(self, position: int, origin: Origin) -> tuple[int, int]:
        """A snapshot's row does not say which binlog it goes with. All that matters is which truncates it follows."""
        epoch = max((epoch for epoch in self.epochs if epoch <= origin.sent), default=0)
        top = _top(self.epochs[epoch]) if epoch in self.epochs else None
        return epoch, max(position, top.highest + 1) if top and position and origin.sent > top.sent else position

    def _seen(
        self, partition: int, change: Change, position: int, offset: int, millis: int, origin: Origin
    ) -> int | None:
        """The epoch of a change that is read again, or that the connector has sent again."""
        own = [span for span in self.spans if span.partition in (partition, _BEFORE_EPOCHS)]
        if later := [span for span in own if offset <= span.until]:
            after = min(later, key=lambda span: span.since)
            # One that could not be read at first may lie between two spans, and so end the earlier.
            before = max((span for span in own if span.until < offset), key=lambda span: span.epoch, default=None)
            ends = before and offset < after.since and _is_of(origin, [before]) and position >= before.highest
            return before.epoch if before and ends else after.epoch
        for age, span in enumerate(sorted(own, key=lambda span: -span.epoch)):
            if not _is_of(origin, [span]) or (age and position < span.lowest):
                continue
            if position > span.highest:
                return None
            # A truncate has no key, so it may have gone to another partition the first time.
            as_old = millis == span.latest and (position >= span.latest_from or change.kind == "truncate")
            if millis < span.latest or as_old:
                return span.epoch
        return None

    def _span_for(self, partition: int, version: int, origin: Origin, may_begin: bool) -> Span | None:
        position, offset, millis = split_log_version(version)
        own = max((s for s in self.spans if s.partition == partition), key=lambda span: span.epoch, default=None)
        epoch = self._epoch_of(own, position, millis, origin)
        if epoch is None:
            if not may_begin:
                return None
            epoch = max(origin.sent, own.epoch + 1 if own else 1)
            while epoch in self.epochs:
                epoch += 1
        if own and own.epoch == epoch:
            return own
        for span in self.epochs.get(epoch, ()):
            if not span.servers:
                span.servers = [origin.server]
                self.touched.add(span.partition)
        self.spans.append(span := Span(partition, epoch, offset, offset, [], position, position, 0, -1, position))
        self.epochs.setdefault(epoch, []).append(span)
        return span

    def _epoch_of(self, own: Span | None, position: int, millis: int, origin: Origin) -> int | None:
        """The known binlog that a new change is from: the last to begin before it was sent, or the one after that."""
        possible = sorted(epoch for epoch in self.epochs if own is None or epoch >= own.epoch)
        begun = [epoch for epoch in possible if epoch <= origin.sent or (own and epoch == own.epoch)]
        following = next((e for e in possible[len(begun) :][:1] if _leads_to(position, origin, self.epochs[e])), None)
        if not begun:
            return following
        spans = self.epochs[begun[-1]]
        top = _top(spans)
        # After a crash, a change can be sent for the first time behind later ones. But it has its old time.
        newer = following is not None or millis > max(span.latest for span in spans)
        fell = position < top.highest and origin.sent > top.sent and newer
        if fell or (own and own.epoch == begun[-1] and position < own.highest):
            return following
        if _is_of(origin, spans):
            sooner = following is not None and position <= min(span.lowest for span in self.epochs[following])
            return following if sooner and origin.sent > top.sent else begun[-1]
        # Several servers' writes can share one binlog. That shows when one of them comes back, and positions go on.
        returns = any(origin.server in span.servers for span in self.spans if span.epoch < begun[-1])
        return begun[-1] if returns and following is None else following


def _top(spans: Sequence[Span]) -> Span:
    return max(spans, key=lambda span: span.highest)


def _is_of(origin: Origin, spans: Sequence[Span]) -> bool:
    return any(not span.servers or origin.server in span.servers for span in spans)


def _leads_to(position: int, origin: Origin, spans: Sequence[Span]) -> bool:
    """Whether a change that was sent before all that we have seen of a binlog can be from it."""
    return _is_of(origin, spans) and position >> _POS_BITS <= min(span.lowest for span in spans) >> _POS_BITS


def _extend(span: Span, position: int, offset: int, millis: int, origin: Origin) -> int:
    span.until, span.highest, span.sent = offset, position, origin.sent
    if millis > span.latest:
        span.latest, span.latest_from = millis, position
    if origin.server not in span.servers:
        span.servers.append(origin.server)
    return span.epoch
