"""The pages of conflicts. They are the same from both directions of a pipeline."""

from typing import cast, get_args

from flask import abort, g, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tieout.console.home import act, as_id, chosen
from tieout.console.view import View
from tieout.ops.conflicts import Resolve
from tieout.twoway import resolution as service

_LISTED = 100


def _forward() -> View:
    forward = cast(View, g.forward)
    forward.require("source", "target")
    return forward


def conflicts() -> ResponseReturnValue:
    resolved = "resolved" in request.args
    lines = service.lines(_forward().direction, resolved=resolved, limit=_LISTED + 1)
    return render_template("conflicts.html", lines=lines[:_LISTED], more=len(lines) > _LISTED, resolved=resolved)


def conflict(number: int) -> ResponseReturnValue:
    return render_template("conflict.html", one=service.conflict(_forward().direction, number))


def resolve() -> ResponseReturnValue:
    ids, how = [as_id(text) for text in chosen()], cast(service.Resolution, request.form.get("how"))
    if how not in get_args(service.Resolution):
        abort(400, "Which value should stand? Go back, and restore, accept or dismiss.")
    return act(Resolve(tuple(ids), how), url_for(".conflicts"), _forward())


ROUTES = [
    ("/conflicts", conflicts, "GET"),
    (f"/conflicts/<int(max={2**62}):number>", conflict, "GET"),
    ("/conflicts/resolve", resolve, "POST"),
]
