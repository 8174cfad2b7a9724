"""The pages of processes, and of commands that nobody has answered."""

from typing import Literal
from uuid import UUID

from flask import abort, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tieout.console.home import act, chosen, number
from tieout.console.view import target
from tieout.ops.processes import DismissCommands, Order
from tieout.store import commands
from tieout.store import processes as stored
from tieout.store.processes import ENDED

_PAGE = 50
_FURTHEST = 10_000


def processes() -> ResponseReturnValue:
    state, offset = request.args.get("state"), number("offset") or 0
    if offset > _FURTHEST:
        abort(400, f"The list ends after {_FURTHEST:,}. Search for an older process by its key.")
    lines = stored.lines(target(), [state] if state else [], limit=_PAGE + 1, offset=offset)
    return render_template(
        "processes.html",
        lines=lines[:_PAGE],
        offset=offset,
        more=len(lines) > _PAGE,
        state=state,
        states=stored.STATES,
        ended=state in ENDED,
        unanswered=[] if state else commands.unanswered(target(), _PAGE),
    )


def process(name: UUID) -> ResponseReturnValue:
    one = stored.detail(target(), str(name))
    return render_template("process.html", one=one, ended=one.state in ENDED)


def _ids() -> list[UUID]:
    try:
        return [UUID(text) for text in chosen()]
    except ValueError:
        abort(400, "That is not an id. Choose from the list.")


def order(verb: Literal["retry", "cancel"]) -> ResponseReturnValue:
    ids = tuple(map(str, _ids()))
    return act(Order(ids, verb), url_for(".process", name=ids[0]) if len(ids) == 1 else url_for(".processes"))


def dismiss() -> ResponseReturnValue:
    return act(DismissCommands(tuple(_ids())), url_for(".processes"))


ROUTES = [
    ("/processes", processes, "GET"),
    ("/processes/<uuid:name>", process, "GET"),
    ("/processes/<any(retry, cancel):verb>", order, "POST"),
    ("/processes/dismiss", dismiss, "POST"),
]
