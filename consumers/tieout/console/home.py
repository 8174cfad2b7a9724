"""The overview, the search, and the actions that have been started."""

from flask import abort, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tieout.console.tasks import Task
from tieout.console.view import View, target, view
from tieout.ops.operations import Action, Operations, Preview
from tieout.ops.status import overview as summary
from tieout.ops.status import search as finder

_PATIENCE_SECONDS = 2
_LONGEST_SEARCH = 2000
_MOST_IDS = 1000


def overview() -> ResponseReturnValue:
    view().watcher.catch_up()
    look = view().look
    if look is None:
        return render_template("overview.html", headline=summary.Headline("unsure", "Taking a first look…"))
    headline = summary.headline(look.status)
    if look.is_stale and headline.level != "bad":
        headline = summary.Headline("unsure", "The status is out of date.", "A service is slow to answer.")
    return render_template("overview.html", look=look, headline=headline, lag=summary.lag_of(look.status))


def search() -> ResponseReturnValue:
    text = request.args.get("q", "").strip()
    if len(text) > _LONGEST_SEARCH:
        abort(400, f"A search is at most {_LONGEST_SEARCH:,} characters long. Search by event_id instead.")
    return render_template("search.html", text=text, found=text and finder.search(target(), text), most=finder.MOST)


def preview_of(action: Action) -> Preview:
    """A page that shows it passes its `fingerprint` on, in the form that starts the action."""
    view().require("target")
    return Operations(view().direction, g.who).plan(action)


def act(action: Action, then: str, pipeline: View | None = None) -> ResponseReturnValue:
    """Start an action, and go to the page `then`. One that is over quickly needs no page of its own."""
    name, fingerprint = (pipeline or view()).config.name, request.form.get("fingerprint")
    started = view().tasks.start(name, action, fingerprint, g.who, then, view().watcher.changed)
    started.done.wait(_PATIENCE_SECONDS)
    return _move_on(started) or redirect(url_for(".task", number=started.id), 303)


def _move_on(ended: Task) -> ResponseReturnValue | None:
    if ended.outcome is None:
        return None
    flash(ended.outcome.text[:1000], "good" if ended.outcome.good else "bad")
    return redirect(ended.then, 303)


def task(number: int) -> ResponseReturnValue:
    found = next((one for one in view().tasks.all if one.id == number), None) or abort(404)
    return _move_on(found) or render_template("task.html", task=found)


def activity() -> ResponseReturnValue:
    return render_template("activity.html", tasks=view().tasks.all)


def number(name: str) -> int | None:
    """A parameter that is an id."""
    return as_id(text) if (text := request.values.get(name)) else None


def chosen() -> list[str]:
    """The ids that were ticked."""
    if not 0 < len(ids := request.values.getlist("id")) <= _MOST_IDS:
        abort(400, f"Go back, and tick at least one and at most {_MOST_IDS:,}.")
    return ids


def as_id(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        abort(400, f"{text[:40]!r} is not an id. Follow a link from a list.")
    return int(text)


ROUTES = [
    ("/", overview, "GET"),
    ("/search", search, "GET"),
    ("/activity", activity, "GET"),
    ("/activity/<int:number>", task, "GET"),
]
