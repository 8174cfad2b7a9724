"""The pages of dead letters."""

from typing import Any

import msgspec
from flask import render_template, request, url_for
from flask.typing import ResponseReturnValue

from tieout.console import text
from tieout.console.home import act, as_id, chosen, number, preview_of
from tieout.console.view import target, view
from tieout.model.errors import ConfigError, redact
from tieout.ops.dlq import edits
from tieout.ops.dlq.actions import Discard, Edit, Replay
from tieout.ops.status import search as finder
from tieout.store import dead_letters, registry

_PAGE = 50
_MOST_GROUPS = 100
_MOST_CHECKED = 500
_SAMPLE = 5


def _selection() -> dead_letters.Selection:
    """Ids, one group, or every letter, which has to be asked for."""
    given = request.values
    ids = [] if "id" not in given and ("cause" in given or "all" in given) else chosen()
    return dead_letters.Selection(
        tuple(map(as_id, ids)),
        given.get("stream"),
        cause=given.get("cause"),
        exact=True,
        state=given.get("state"),
        upto=number("upto"),
    )


def _link(selection: dead_letters.Selection) -> dict[str, Any]:
    """The parameters that `_selection` reads."""
    if selection.ids:
        return {"id": list(selection.ids)}
    parts = {"state": selection.state, "stream": selection.stream, "cause": selection.cause}
    return {name: part for name, part in parts.items() if part is not None} | (
        {"all": 1} if selection.cause is None else {}
    )


def letters() -> ResponseReturnValue:
    groups = dead_letters.groups(target(), dead_letters.Selection())
    return render_template("letters.html", groups=groups, most=_MOST_GROUPS)


def group() -> ResponseReturnValue:
    selection = _selection()
    lines = dead_letters.lines(target(), msgspec.structs.replace(selection, after=number("after") or 0), _PAGE + 1)
    return render_template(
        "group.html",
        selection=selection,
        link=_link(selection),
        groups=dead_letters.groups(target(), selection),
        lines=lines[:_PAGE],
        more=len(lines) > _PAGE,
    )


def letter(held_id: int) -> ResponseReturnValue:
    db = target()
    if not dead_letters.lines(db, dead_letters.Selection((held_id,)), 1):
        return render_template("gone.html", held_id=held_id, steps=dead_letters.trail(db, _PAGE, held_id=held_id)), 404
    found = dead_letters.letter(db, held_id)
    line = dead_letters.Selection(stream=found.stream, key=found.key, exact=True, state="dead", upto=held_id - 1)
    replica = registry.read(db).get(found.stream.removeprefix("table ")) if found.stream.startswith("table ") else None
    return render_template(
        "letter.html",
        letter=found,
        ahead=dead_letters.lines(db, line, 1) if found.state == "waiting" else [],
        behind=dead_letters.lines(db, dead_letters.Selection(tuple(found.waiting)), len(found.waiting)),
        row=replica
        and replica.spec.is_plain_table
        and finder.Row(replica.name, finder.key_of(found.key, len(replica.key_types)), False),
    )


def _review(verb: str, selection: dead_letters.Selection, **values: Any) -> str:
    preview = preview_of(Replay(selection=selection, most_checked=_MOST_CHECKED))  # all three verbs choose alike
    first = tuple(dead_letters.selected(target(), selection, _SAMPLE)[:_SAMPLE])
    return render_template(
        "edit.html" if verb == "Edit" else "review.html",
        verb=verb,
        selection=selection,
        link=_link(selection),
        preview=preview.report,
        fingerprint=preview.fingerprint,
        checked=_MOST_CHECKED,
        lines=dead_letters.lines(target(), dead_letters.Selection(first), len(first)),
        **values,
    )


def replay() -> ResponseReturnValue:
    if request.method != "POST":
        return _review("Replay", _selection())
    return act(Replay(selection=_selection(), most_checked=0), url_for(".letters"))


def discard() -> ResponseReturnValue:
    action = Discard(selection=_selection(), most_checked=0, reason=request.form.get("reason", "").strip())
    if request.method != "POST":
        return _review("Discard", action.selection)
    try:
        action.require_reason()
    except ConfigError as error:
        return _review("Discard", action.selection, error=str(error)), 400
    return act(action, url_for(".letters"))


def edit() -> ResponseReturnValue:
    selection, step = _selection(), request.form.get("step")
    one = dead_letters.letter(target(), selection.ids[0]) if len(selection.ids) == 1 else None
    if request.method != "POST":
        value = (one and one.value) or ""
        whole = one is not None and redact(value) == value  # a masked secret must not be saved in place of the real one
        return _review(
            "Edit", selection, change=Edit(selection=selection, text=text.indented(value) * whole, whole=whole)
        )
    given = request.form.get("text", "").replace("\r\n", "\n").strip()
    change = Edit(
        selection=selection, most_checked=0, text=given, whole="whole" in request.form, then_replay=step == "replay"
    )
    try:
        sample = list(edits.rewritten(view().direction, target(), selection, change.rewrite(), _SAMPLE))
    except ConfigError as error:
        return _review("Edit", selection, change=change, error=str(error)), 400
    if step not in ("save", "replay"):
        diffs = {edited.id: text.changes(edited.before, edited.after) for edited in sample}
        return _review("Edit", selection, change=change, diffs=diffs)
    return act(change, url_for(".letter", held_id=one.id) if one and step == "save" else url_for(".letters"))


def trail() -> ResponseReturnValue:
    steps = dead_letters.trail(target(), _PAGE + 1, number("before"))
    return render_template("trail.html", steps=steps[:_PAGE], more=len(steps) > _PAGE)


ROUTES = [
    ("/letters", letters, "GET"),
    ("/letters/group", group, "GET"),
    (f"/letters/<int(max={2**62}):held_id>", letter, "GET"),
    ("/letters/replay", replay, "GET POST"),
    ("/letters/discard", discard, "GET POST"),
    ("/letters/edit", edit, "GET POST"),
    ("/letters/trail", trail, "GET"),
]
