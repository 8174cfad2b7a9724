"""How a process moves on each piece of news. It touches no database."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import msgspec

from tieout.app import Process, Run, Step
from tieout.emit import encode, new_id
from tieout.messages import Route
from tieout.process.commands import refusal_in
from tieout.process.outbox import Outgoing
from tieout.store.processes import ENDED, Instance, Sent
from tieout.tables import duration

_MOST_HISTORY = 100
_value = msgspec.json.Decoder(float_hook=Decimal).decode


def correlation(process: UUID, step: str, undo: bool) -> str:
    return f"{process}/{'undo' if undo else 'do'}/{step}"


def split(correlation: str) -> tuple[UUID, str, bool]:
    process, way, step = correlation.split("/", 2)
    return UUID(process), step, way == "undo"


def run_of(one: Instance) -> Run:
    results = {step: _value(result) for step, result in one.results.items()}
    return Run(one.id, one.key, _value(one.input), results, one.state, one.failure)


class Machine:
    """A process follows the plan that it began with, and looks each step up by name in today's declaration."""

    def __init__(self, one: Instance, declared: Process | None, pipeline: str) -> None:
        self.one, self.pipeline = one, pipeline
        self.steps = declared.steps if declared else {}
        self.commands: list[Outgoing] = []

    def hear(self, route: Route, payload: bytes) -> None:
        one, (_, step, undo) = self.one, split(route.correlation or "")
        # An earlier attempt's refusal or silence settles nothing: the latest may yet succeed.
        latest = one.awaited if one.awaited and one.awaited.id == route.command else None
        if route.outcome == "done":
            self._succeed(step, undo, payload)
        elif route.outcome in ("retry", "cancel") and one.state not in ENDED:
            self._note(f"{route.outcome} by {refusal_in(payload)}")
            self._retry() if route.outcome == "retry" else self._cancel(refusal_in(payload))
        elif route.outcome == "refused" and one.doubt and one.doubt.id == route.command:
            self._note(f"{step} was refused, late: {refusal_in(payload)}")
            one.doubt = None
            if one.awaited is None:
                self.advance()
        elif latest and route.outcome == "refused":
            self._fail(latest, f"was refused: {refusal_in(payload)}", settled=True)
        elif latest and route.outcome == "timeout":
            if step in self.steps and latest.attempt <= self.steps[step].retries:
                self._send(step, undo, latest.attempt + 1)
            else:
                self._fail(latest, f"had no answer from {latest.receiver}", settled=False)

    def advance(self) -> None:
        one = self.one
        one.awaited = None
        if one.failure is None:
            step = next((name for name in one.plan if name not in one.results), None)
        else:
            done = [name for name in one.plan if name in one.results and name not in (*one.undone, *one.given_up)]
            step = next(filter(self._needs_undo, reversed(done)), None)
        if step is not None:
            self._send(step, one.failure is not None, 1)
        elif one.doubt and self._needs_undo(one.doubt.step):
            self._stick(
                f"{one.failure}. The rest is compensated, and {one.doubt.step} will be if it succeeds after all"
            )
        else:
            one.doubt, one.why = None, one.failure
            one.state = "completed" if one.failure is None else "abandoned" if one.given_up else "compensated"
            self._note(one.state)

    def _succeed(self, step: str, undo: bool, payload: bytes) -> None:
        one = self.one
        if step in (one.undone if undo else one.results):
            return
        awaited = one.awaited is not None and (one.awaited.step, one.awaited.undo) == (step, undo)
        self._note(f"{step} is {'undone' if undo else 'done'}{'' if awaited else ', late'}")
        if undo:
            one.undone.append(step)
        else:
            msgspec.json.decode(payload, type=msgspec.Raw)  # anything but JSON would spoil the whole record
            one.results[step] = msgspec.Raw(payload)
        one.given_up = [name for name in one.given_up if name != step]
        if one.doubt and one.doubt.step == step:
            one.doubt = None
        if awaited or one.awaited is None:
            self.advance()

    def _fail(self, sent: Sent, how: str, *, settled: bool) -> None:
        if sent.undo:
            self._stick(f"The compensation of {sent.step} {how}")
            return
        self.one.failure, self.one.doubt = f"{sent.step} {how}", None if settled else sent
        self._note(self.one.failure)
        self.advance()

    def _retry(self) -> None:
        """To ask again is the only way to learn what became of a step in doubt."""
        one = self.one
        if one.awaited is None and (doubt := one.doubt) and doubt.step in self.steps:
            self._send(doubt.step, False, 1)
            one.doubt = None
        else:
            self.advance()

    def _cancel(self, who: str) -> None:
        one, sent = self.one, self.one.awaited
        if one.failure is None:
            one.failure, one.doubt = f"Cancelled by {who}", sent if sent and sent.attempt else None
        elif one.state == "stuck" and (sent := sent or one.doubt):
            one.given_up.append(sent.step)
            one.doubt = None if sent is one.doubt else one.doubt
        else:
            return  # it is being compensated already
        self.advance()

    def _needs_undo(self, name: str) -> bool:
        return name not in self.steps or self.steps[name].undo is not None

    def _send(self, name: str, undo: bool, attempt: int) -> None:
        one, step = self.one, self.steps.get(name)
        if step is None or (undo and step.undo is None):
            one.awaited = Sent(name, undo, new_id(), "", 0)
            self._stick(f"The step {name} of {one.name} is no longer declared. Declare it again, and retry")
            return
        one.awaited, one.timeout = Sent(name, undo, new_id(), step.receiver, attempt), _seconds(step)
        one.state = "running" if one.failure is None else "compensating"
        type = (undo and step.undo) or step.type
        one.why = f"Waiting for {step.receiver} to answer {type}" + (f" (attempt {attempt})" if attempt > 1 else "")
        one.why += f", since {one.failure}" if one.failure else ""
        if attempt > 1:
            self._note(f"{type} is sent again")
        make = (undo and step.undo_payload) or step.payload
        payload = encode(make(run_of(one))) if make else bytes(one.input).decode()
        route = Route(self.pipeline, correlation(one.id, name, undo))
        self.commands.append(
            Outgoing(one.awaited.id, "command", step.receiver, one.key, type, payload, one.traceparent, route)
        )

    def _stick(self, why: str) -> None:
        self.one.state, self.one.why = "stuck", why
        self._note(why)

    def _note(self, what: str) -> None:
        self.one.history = [*self.one.history[-_MOST_HISTORY:], (datetime.now(UTC), what)]


def _seconds(step: Step) -> float:
    return duration(step.timeout).total_seconds()
