"""How a process moves on each piece of news. It touches no database."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import msgspec

from tieout.handlers.app import Process, Run, Step
from tieout.handlers.emit import encode, new_id
from tieout.handlers.receivers import refusal_in
from tieout.model.messages import Route
from tieout.model.times import duration
from tieout.store.outbox import Outgoing
from tieout.store.processes import Instance, Sent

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


def plan_of(process: Process) -> dict[str, tuple[str, str, str | None]]:
    return {name: (step.receiver, step.type, step.undo) for name, step in process.steps.items()}


class Machine:
    """A process follows the plan that it began with. A step of it that today's declaration has changed is not sent."""

    def __init__(self, one: Instance, declared: Process | None, pipeline: str) -> None:
        self.one, self.pipeline = one, pipeline
        steps = declared.steps.values() if declared else ()
        self.steps = {step.name: step for step in steps if one.plan.get(step.name) in _ways_to_plan(step)}
        self.commands: list[Outgoing] = []

    def hear(self, route: Route, payload: bytes) -> None:
        one, (_, step, undo) = self.one, split(route.correlation or "")
        # An earlier attempt's refusal or silence settles nothing: the latest may yet succeed.
        latest = one.awaited if one.awaited and one.awaited.id == route.command else None
        if route.outcome == "done":
            self._succeed(step, undo, payload)
        elif route.outcome in ("retry", "cancel", "abandon"):
            self._obey(route, refusal_in(payload))
        elif route.outcome == "refused" and one.unanswered and one.unanswered.id == route.command:
            self._note(f"{step} was refused, late: {refusal_in(payload)}")
            one.unanswered = None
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
        one.awaited, step = None, next((name for name in one.plan if name not in one.results), None)
        if step and one.cancelled_by and one.failure is None:
            one.failure = f"Cancelled by {one.cancelled_by}"
        if one.failure:
            done = [name for name in one.plan if name in one.results and name not in (*one.undone, *one.given_up)]
            step = next((name for name in reversed(done) if self._has_undo(name)), None)
        if step is not None:
            self._send(step, one.failure is not None, 1)
        elif one.unanswered and one.unanswered.step in one.results:
            self._stick(f"{one.failure}. But it succeeded once the rest was being compensated, and cannot be undone")
        elif one.unanswered:
            self._stick(
                f"{one.failure}. The rest is compensated, and {one.unanswered.step} may yet succeed. "
                "This ends by itself when its receiver answers"
            )
        else:
            one.state = "completed" if one.failure is None else "abandoned" if one.given_up else "compensated"
            one.why = one.failure
            self._note(one.state)

    def _succeed(self, step: str, undo: bool, payload: bytes) -> None:
        one = self.one
        if step in (one.undone if undo else one.results) or step not in one.plan:
            return
        awaited = one.awaited is not None and (one.awaited.step, one.awaited.undo) == (step, undo)
        self._note(f"{step} is {'undone' if undo else 'done'}{'' if awaited else ', late'}")
        one.given_up = [name for name in one.given_up if name != step]
        if undo:
            one.undone.append(step)
            one.failure = one.failure or f"{step} has been undone"  # a restored database may not know why
        else:
            msgspec.json.decode(payload, type=msgspec.Raw)  # anything but JSON would spoil the whole record
            one.results[step] = msgspec.Raw(payload)
            if one.failure and not self._has_undo(step):
                one.unanswered = Sent(step, False, new_id(), one.plan[step][0])
            elif one.unanswered and one.unanswered.step == step:
                one.unanswered = None
        if awaited or one.awaited is None or one.state == "stuck":
            self.advance()

    def _fail(self, sent: Sent, how: str, *, settled: bool) -> None:
        if sent.undo:
            self._stick(f"The compensation of {sent.step} {how}")
            return
        self.one.failure, self.one.unanswered = f"{sent.step} {how}", None if settled else sent
        self._note(self.one.failure)
        self.advance()

    def _obey(self, order: Route, who: str) -> None:
        """An order to retry or to give up holds only for the command that its giver saw."""
        one, sent = self.one, self.one.awaited or self.one.unanswered
        if sent is None or (one.cancelled_by or one.failure if order.outcome == "cancel" else sent.id != order.command):
            return
        self._note(f"{order.outcome} by {who}")
        if order.outcome == "retry":
            if sent.undo or sent.step not in one.results:  # only asking again can tell what became of it
                one.unanswered = None if sent is one.unanswered and sent.step in self.steps else one.unanswered
                self._send(sent.step, sent.undo, 1)
        elif order.outcome == "abandon":
            one.given_up.append(sent.step)
            one.unanswered = None if one.unanswered and one.unanswered.step == sent.step else one.unanswered
            self.advance()
        else:
            one.cancelled_by = who
            if not sent.attempt or self._has_undo(sent.step):  # what cannot be undone is waited for
                one.unanswered = sent if sent.attempt else None
                self.advance()

    def _has_undo(self, name: str) -> bool:
        return (self.steps[name].undo if name in self.steps else self.one.plan[name][2]) is not None

    def _send(self, name: str, undo: bool, attempt: int) -> None:
        one, step = self.one, self.steps.get(name)
        if step is None:
            one.awaited = Sent(name, undo, new_id(), one.plan[name][0], attempt - 1)
            self._stick(f"The step {name} of {one.name} is no longer declared as it was. Declare it again, and retry")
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


def _ways_to_plan(step: Step) -> list[tuple[str, str, str | None]]:
    """A compensation may be added to a step that had none."""
    return [(step.receiver, step.type, undo) for undo in (step.undo, None)]


def _seconds(step: Step) -> float:
    return duration(step.timeout).total_seconds()
