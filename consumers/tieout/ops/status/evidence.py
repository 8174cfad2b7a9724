"""What a green status rests on. Each part must show fresh evidence, or it is a problem that names what is missing."""

from datetime import UTC, datetime

from tieout.capture import watch
from tieout.capture.patterns import expand
from tieout.config import Config, Sides
from tieout.model.errors import counted
from tieout.model.messages import table_stream
from tieout.model.problems import SERVICES, Problem
from tieout.model.tables import Table
from tieout.model.times import ago, span
from tieout.ops.status.report import SILENT_SECONDS, Evidence, Status, age
from tieout.pipeline.direction import Direction
from tieout.reconcile import replica_watch, schedule, touched
from tieout.store import progress, state
from tieout.store.installation import Captured
from tieout.store.registry import Replica
from tieout.store.touches import Action, Touched
from tieout.store.verdicts import Verdict

FRESH_SECONDS = 20  # Four heartbeats. From here until `SILENT_SECONDS` status is not green, and nobody is notified.
_FAILURES_NOTIFIED = 3


def of_heartbeat(now: Status, sides: Sides, rows: list[progress.Progress]) -> None:
    """With no consumer, status looks for waiting messages itself, and so can trust an older heartbeat."""
    times, limit = [row.fence_at for row in rows if row.fence_at], FRESH_SECONDS if now.consumers else SILENT_SECONDS
    old = now.heartbeat_age = age(now, min(times)) if len(times) == len(rows) else None
    if now.shows(Evidence("heartbeat", "", old, limit)) or any(halt.stream == state.PIPELINE for halt in now.halts):
        return
    if old is None:
        remedy = "If that lasts, run: tieout doctor" if now.consumers else "Start a consumer with: tieout run"
        now.add("heartbeat", "", f"No heartbeat has reached the {sides.target} yet.", remedy, pending=True)
        return
    behind, pending = f"The {sides.target} is {old:,.0f} s behind", old <= SILENT_SECONDS
    if not now.consumers:
        now.add("behind", "", f"{behind}, and no consumer is running.", "Start one with: tieout run")
    elif any(partition.lag for partition in now.partitions):
        now.add("behind", "", f"{behind}.", "See the consumers' logs, or start more of them.", pending=pending)
    else:
        cause = f"The {sides.source} has been silent for {old:,.0f} s, though it should beat every 5."
        now.add("silent", "", cause, "Run: tieout doctor", pending=pending)


def of_consumer(now: Status, *, waiting: bool) -> None:
    if not now.shows(Evidence("consumer", "", None if waiting else 0, 0)) and all(
        problem.code != "behind" for problem in now.problems
    ):
        now.add(
            "consumer", "", "No consumer is running, and messages wait.", "Start one with: tieout run", pending=True
        )


def of_jobs(now: Status) -> None:
    """Jobs fail while a service is away or the pipeline is halted, and that has been said."""
    explained = not all(now.reachable.values()) or any(
        (one.code, one.subject) == ("halt", state.PIPELINE) or one.code in SERVICES for one in now.problems
    )
    for job in (job for job in now.jobs if job.age is not None):
        if now.shows(Evidence("job", job.name, None if job.is_failing else job.age, job.age_limit)) or explained:
            continue
        overdue = job.age_limit is not None and (job.age or 0) > job.age_limit
        if job.is_failing:
            cause = f"The {job.name} job fails: {(job.error or '').rstrip('.')}."
            remedy = "It is tried again. See the consumers' logs, and run: tieout doctor"
            now.add("job", job.name, cause, remedy, pending=job.failures < _FAILURES_NOTIFIED and not overdue)
        else:
            cause = f"The {job.name} job has not finished a run for {span(job.age or 0)}."
            now.add("job", job.name, cause, "Look for a lock that it waits for, or restart the consumers.")


def of_sections(now: Status, config: Config, replicas: dict[str, Replica], names: list[str]) -> None:
    """`names` are the source's tables, for the patterns to match."""
    for name in sorted(expand(config, names).keys() - replicas.keys()):
        now.add("unknown", name, f"tieout.toml asks for {name}, which is not set up.", "Run: tieout setup")


def of_consistency(now: Status, config: Config, triggers: list[Captured]) -> None:
    """The triggers decide how changes travel, whatever tieout.toml says by now."""
    by_key = {table.table_name: table.by_key for table in triggers}
    applied = [table.name for table in now.tables if table.name in by_key and not table.cut_at]
    now.whole_transactions = [name for name in applied if by_key[name] is False]
    if others := [name for name in applied if by_key[name] != config.by_key]:
        cause = f'tieout.toml asks for consistency = "{config.consistency}", and {others[0]} is not set up for that.'
        now.add("unknown", "consistency", cause, "Run: tieout setup")


def of_source_tables(now: Status, found: dict[str, Problem | None]) -> None:
    for name, problem in found.items():
        now.shows(Evidence("source table", name, None if problem else 0, 0))
        now.extend(filter(None, [problem]))


def of_replicas(now: Status, config: Config, sights: list[replica_watch.Sight], everything: dict[str, Touched]) -> None:
    halted = {halt.stream for halt in now.halts}
    for sight in sights:
        name, table, found = sight.replica.name, sight.replica.spec, everything.get(sight.replica.name)
        is_sound = sight.fingerprint and not (sight.change or found)
        now.shows(Evidence("replica", name, 0 if is_sound else None, 0))
        if sight.fingerprint is None:
            if table_stream(name) not in halted:
                now.add("replica", name, f"{table.target}, the replica of {name}, is gone.", "Run: tieout setup")
        elif found or sight.change:
            now.extend([_touched(config, table, found, sight.change)])
    if bare := [
        str(one.replica.spec.target) for one in sights if one.fingerprint and one.means in ("statistics", None)
    ]:
        where = ", ".join(bare[:3]) + f" and {len(bare) - 3:,} more" * (len(bare) > 3)
        now.unknowns.append(
            f"With no triggers of ours on {where}, only the server's statistics show others' writes, and they can "
            "miss some. See: tieout doctor"
        )


def _touched(config: Config, table: Table, found: Touched | None, change: Action | None) -> Problem:
    name, what = table.name, touched.account(found) if found else touched.WHAT_HAPPENED[change or "files"]
    if not table.has_source:
        return Problem("touched", name, f"{name} has diverged: {what}.", f"Put it back with: tieout rederive {name}")
    repair = f"{config.command} reconcile {name} --repair"
    if found and found.last.action not in touched.WHAT_HAPPENED:
        first = "Disable that trigger or rule, and put" if found.last.action == "intercepted" else "Put"
        return Problem("touched", name, f"{name} has diverged: {what}.", f"{first} it back with: {repair} --touched")
    remedy = f"`tieout run` checks it, and so does: {repair}"
    return Problem("touched", name, f"{name} is unverified: {what}.", remedy, "pending")


def of_verdict(now: Status, direction: Direction, replica: Replica, last: Verdict | None) -> None:
    name, table, command = replica.name, replica.spec, direction.config.command
    _of_columns(now, replica, streams=direction.config.kafka is not None)
    if is_loading := direction.config.kafka and not replica.loaded:
        cause = f"{name} is not loaded yet ({counted(replica.loaded_rows, 'row')} so far)."
        now.add("loading", name, cause, "`tieout run` loads it.", pending=True)
    if not table.has_source:
        now.unknowns.append(f"{name} has all that is in its topic, but there is no [source] to compare it with.")
        return
    if not (last or replica.unverified_because) and schedule.of_table(direction, table).schedule == "never":
        now.unknowns.append(f"{name} has never been compared, and has no schedule. Run: {command} reconcile {name}")
        return
    limit = schedule.age_limit(direction, table, last) if last else None
    old = (datetime.now(UTC) - last.at).total_seconds() if last else None
    stands = last and last.is_good and not replica.unverified_because
    is_fresh = now.shows(Evidence("verdict", name, old if stands else None, limit))
    check = f"`tieout run` checks it, and so does: {command} reconcile {name}"
    if is_loading or any(halt.stream == table_stream(name) for halt in now.halts):  # that has been said
        return
    if last and not last.is_good and (last.verdict == "diverged" or not replica.unverified_because):
        now.add(last.verdict, name, f"{name} is {last.verdict}. {last.summary}", _remedy(direction, table, last))
    elif replica.unverified_because:
        failed = last and last.verdict == "unverified" and last.at > (replica.unverified_since or last.at)
        cause = f"{name} is unverified: {replica.unverified_because}." + (f" {last.summary}" if last and failed else "")
        now.add("unverified", name, cause, f"{check} --repair", pending=not failed)
    elif last is None:
        now.add("unverified", name, f"{name} has not been compared yet.", check, pending=True)
    elif not is_fresh:
        now.add("overdue", name, f"{name} was last compared {ago(last.at)}, which is too long ago.", check)
    elif not direction.config.kafka:
        now.unknowns.append(f"{name} was right {ago(last.at)}. With no stream, nothing is known of it since.")
    elif blind_spot := direction.capture_of(table.settings).blind_spot(table):
        now.unknowns.append(f"{name} was right {ago(last.at)}, and has all that was sent since. {blind_spot}")


def _remedy(direction: Direction, table: Table, last: Verdict) -> str:
    command = f"{direction.config.command} reconcile {table.name}"
    if last.has_remedy:
        return ""
    if not last.diverged and last.verdict == "unverified":
        return f"To try again: {command}"
    unfenced = direction.config.kafka and not direction.capture_of(table.settings).can_fence
    return "Its connector may have stalled, so check that first. " * bool(unfenced) + f"To mend it: {command} --repair"


def _of_columns(now: Status, replica: Replica, *, streams: bool) -> None:
    name = replica.name
    if replica.newly_lacking:
        now.extend([watch.new_columns(name, replica.newly_lacking)])
    elif lacking := ", ".join(replica.lacking):
        adopt = f" To add it: tieout setup --adopt {name}" * streams
        now.unknowns.append(f"{name} has {lacking}, which is neither copied nor compared.{adopt}")
