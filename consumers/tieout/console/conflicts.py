"""The pages of conflicts. They are the same from both directions of a pipeline."""

from functools import partial
from typing import cast, get_args

from flask import abort, g, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tieout.config import Config
from tieout.console import actions
from tieout.console.home import act, as_id, chosen
from tieout.console.view import View
from tieout.model.errors import counted
from tieout.twoway import resolution as service

_LISTED = 100


def _config() -> Config:
    forward = cast(View, g.forward)
    forward.require("source", "target")
    return forward.config


def conflicts() -> ResponseReturnValue:
    resolved = "resolved" in request.args
    lines = service.lines(_config(), resolved=resolved, limit=_LISTED + 1)
    return render_template("conflicts.html", lines=lines[:_LISTED], more=len(lines) > _LISTED, resolved=resolved)


def conflict(number: int) -> ResponseReturnValue:
    return render_template("conflict.html", one=service.conflict(_config(), number))


def resolve() -> ResponseReturnValue:
    ids, how = [as_id(text) for text in chosen()], cast(service.Resolution, request.form.get("how"))
    if how not in get_args(service.Resolution):
        abort(400, "Which value should stand? Go back, and restore, accept or dismiss.")
    what = f"conflict {ids[0]}" if len(ids) == 1 else f"{counted(len(ids), 'conflict')}, from {min(ids)}"
    return act(f"{how.title()} {what}", url_for(".conflicts"), partial(actions.resolve, _config(), ids, how, g.who))


ROUTES = [
    ("/conflicts", conflicts, "GET"),
    (f"/conflicts/<int(max={2**62}):number>", conflict, "GET"),
    ("/conflicts/resolve", resolve, "POST"),
]
