"""Replaying, discarding and editing dead letters."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import msgspec
from msgspec import Struct

from tieout.handlers.loading import load_app
from tieout.model.errors import ConfigError, counted
from tieout.ops.dlq import edits, replays
from tieout.ops.operations import Action, Operations, Outcome, Preview
from tieout.pg.db import Database, target_of
from tieout.store import dead_letters
from tieout.store.dead_letters import Selection

_LONGEST_REASON = 500


class Chosen(Struct):
    letters: int
    superseded: list[int]
    waiting: int
    last: int | None  # the highest id


class _OnLetters(Action, frozen=True, kw_only=True):
    verb: ClassVar[str]
    selection: Selection
    most_checked: int | None = None  # a preview counts all of them, and looks closely at this many

    @property
    def title(self) -> str:
        ids, stream, cause = self.selection.ids, self.selection.stream, self.selection.cause
        if ids:
            return (
                f"{self.verb} letter {ids[0]}"
                if len(ids) == 1
                else f"{self.verb} {len(ids):,} letters, from {min(ids)}"
            )
        whose = f" of {stream}" if stream else ""
        return f"{self.verb} the letters{whose}: {cause}" if cause else f"{self.verb} every letter{whose}"

    def plan(self, operations: Operations) -> Preview:
        with target_of(operations.config, {"plan_cache_mode": "force_custom_plan"}) as db:
            checked = dead_letters.selected(db, self.selection, self.most_checked)
            superseded = replays.superseded_among(operations.direction, db, checked)
            found = dead_letters.summarize(db, self.selection)
        letters, waiting = counted(found.letters, "dead letter"), counted(found.waiting, "message")
        changes = [f"Would {self.verb.lower()} {letters}, with {waiting} waiting behind."]
        if superseded:
            ids = " ".join(map(str, superseded[:50])) + " …" * (len(superseded) > 50)
            changes.append(
                f"{len(superseded):,} are already superseded by a newer change, and would write nothing: {ids}"
            )
        return Preview(changes, found.digest, Chosen(found.letters, superseded, found.waiting, found.last))

    def _release(self, operations: Operations, done: str, act: Callable[[Database, list[int]], None]) -> Outcome:
        result = replays.release_letters(operations.direction, load_app(operations.config), self.selection, act)
        text = f"{done} {counted(result.letters, 'message')}"
        if not result.still_held:
            return Outcome(f"{text}.", report=result)
        hint = f"See why with: {operations.config.command} dlq list"
        return Outcome(f"{text}, but {result.still_held:,} failed or must still wait.", False, result, hint)


class Replay(_OnLetters, frozen=True):
    verb = "Replay"

    def apply(self, operations: Operations) -> Outcome:
        return self._release(operations, "Replayed", partial(dead_letters.requeue, who=operations.who))


class Discard(_OnLetters, frozen=True, kw_only=True):
    verb = "Discard"
    reason: str = ""

    def require_reason(self) -> None:
        if not 0 < len(self.reason.strip()) <= _LONGEST_REASON:
            raise ConfigError(
                f"A discard needs a reason of up to {_LONGEST_REASON} characters, for whoever reads the trail."
            )

    def apply(self, operations: Operations) -> Outcome:
        self.require_reason()
        return self._release(
            operations, "Discarded", partial(dead_letters.discard, who=operations.who, reason=self.reason)
        )


class Edit(_OnLetters, frozen=True, kw_only=True):
    verb = "Edit"
    text: str
    whole: bool  # a new message, and not members to set
    then_replay: bool = False

    def rewrite(self) -> edits.Rewrite:
        if self.whole and len(self.selection.ids) != 1:
            raise ConfigError("A whole new value fits one message. Give one id, or set members of many.")
        return (edits.replace_with if self.whole else edits.set_members)(self.text.strip().encode(errors="replace"))

    def plan(self, operations: Operations) -> Preview:
        preview = super().plan(operations)
        with target_of(operations.config) as db:
            for _ in edits.rewritten(operations.direction, db, self.selection, self.rewrite(), self.most_checked):
                pass  # each is refused now, if it would be
        return Preview([f"Would edit {counted(preview.report.letters, 'message')}."], preview.basis, preview.report)

    def apply(self, operations: Operations) -> Outcome:
        with target_of(operations.config) as db:
            count = edits.edit(operations.direction, db, self.selection, self.rewrite(), operations.who)
        edited = f"Edited {counted(count, 'message')}."
        if not self.then_replay:
            return Outcome(edited, hint=f"Next: {operations.config.command} dlq replay")
        replayed = Replay(selection=self.selection).apply(operations)
        return msgspec.structs.replace(replayed, text=f"{edited} {replayed.text}")
