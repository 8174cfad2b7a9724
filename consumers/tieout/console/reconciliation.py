"""The pages of reconciliation: every table, one verdict, one row."""

from functools import partial

import msgspec
from flask import abort, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tieout.console.home import act, number, preview_of
from tieout.console.view import target, view
from tieout.model.errors import ConfigError, Outage
from tieout.ops.recovery.actions import Reconcile, UndoRepair
from tieout.ops.status import explain, heatmap
from tieout.reconcile import touched
from tieout.reconcile.request import Request
from tieout.store import registry, repairs, state, touches, verdicts

_CHARTED_RUNS = 60
_SPARKLINE_RUNS = 20
_LISTED_BUCKETS = 100


def reconciliation() -> ResponseReturnValue:
    db = target()
    if not (view().config.kafka or db.exists()):  # with no stream, the first run sets everything up
        return render_template("reconciliation.html", tables=[], unfit={})
    unfit = state.read(db).unfit
    return render_template(
        "reconciliation.html", tables=heatmap.tables(db, _SPARKLINE_RUNS), unfit=unfit, slots=_SPARKLINE_RUNS
    )


def table() -> ResponseReturnValue:
    db, name, run = target(), request.args.get("table", ""), number("run")
    state.read(db)
    replica, runs = registry.require(db, name), verdicts.history(db, name, _CHARTED_RUNS)
    verdict = verdicts.read(db, name, run or (runs[-1].run if runs else 0))
    if run and not verdict:
        raise ConfigError(f"{name} has no verdict from run {run}. Choose a run from its chart.")
    written = touches.summarise(db).get(name)
    page = partial(
        render_template,
        "table.html",
        replica=replica,
        runs=runs,
        verdict=verdict,
        touched=written and touched.account(written),
    )
    if not verdict:
        return page()
    label, away = _label(), None
    buckets = [bucket for bucket in verdict.buckets if bucket.by[: len(label)] == label]
    try:
        if label:
            view().require("source")
        differences = heatmap.in_bucket(view().direction, db, verdict, label) if label else verdict.differences
    except Outage as error:
        differences, away = verdict.differences, str(error)
    return page(
        grid=heatmap.grid(verdict),
        gap=heatmap.gap,
        label=label,
        buckets=buckets[:_LISTED_BUCKETS],
        differences=differences,
        away=away,
        can_undo=bool(repairs.counts(db, verdict.run)),
    )


def _label() -> list[str | None]:
    try:
        return msgspec.json.decode(request.args.get("bucket", "[]"), type=list[str | None])
    except msgspec.DecodeError:
        abort(400, "That is not a bucket. Choose one from the heat map.")


def row() -> ResponseReturnValue:
    view().require("source", "target")
    name, key = request.args.get("table", ""), request.args.getlist("key")
    found = explain.explain(view().direction, name, key, register=False)  # looking must write nothing
    return render_template("row.html", found=found)


def compare() -> ResponseReturnValue:
    return _run(Request(full="full" in request.form))


def repair() -> ResponseReturnValue:
    if request.method == "POST":
        return _run(Request(True, "full" in request.form, mass_change="mass_change" in request.form))
    name = request.args.get("table")
    shared = [one for one, settings in view().config.tables.items() if settings.owners and name in (None, one)]
    latest = preview_of(Reconcile((name,) if name else (), Request(True))).report
    return render_template("repair.html", name=name, latest=latest, shared=shared)


def _run(asked: Request) -> ResponseReturnValue:
    name = request.values.get("table")
    return act(
        Reconcile((name,) if name else (), asked), url_for(".table", table=name) if name else url_for(".reconciliation")
    )


def undo() -> ResponseReturnValue:
    action = UndoRepair(number("run") or abort(400, "Which run? Choose it from a table's chart."))
    if request.method != "POST":
        return render_template("undo.html", run=action.run, preview=preview_of(action))
    return act(action, url_for(".reconciliation"))


ROUTES = [
    ("/reconciliation", reconciliation, "GET"),
    ("/reconciliation/table", table, "GET"),
    ("/reconciliation/row", row, "GET"),
    ("/reconciliation/run", compare, "POST"),
    ("/reconciliation/repair", repair, "GET POST"),
    ("/reconciliation/undo", undo, "GET POST"),
]
