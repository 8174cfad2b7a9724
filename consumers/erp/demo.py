"""`tieout demo`: the ERP under live traffic, a consumer killed midway, and a comparison that trusts nothing of ours."""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import resources
from pathlib import Path
from typing import Any

import psycopg
import typer

from tieout.model.errors import TieoutError
from tieout.model.retry import wait_until
from tieout.stack.local import Stack, free_port
from tieout.stack.service import port_is_open

from . import tracing

_DATABASE = "erp_demo"
_TABLES = ("counterparties", "documents", "payments")
_DAMAGE = """
update documents set amount = -amount where id = (select min(id) from documents where doc_date = current_date - 1);
update documents set status = 'void' where id = (select min(id) from documents where doc_date = current_date - 2);
delete from documents where id = (select min(id) from documents where doc_date = current_date - 3);
"""


def demo(folder: Path | None, *, keep: bool) -> bool:
    stack = Stack(folder or Path(tempfile.mkdtemp(prefix="tieout-demo-")))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as cleanup:
        if folder is None:
            cleanup.callback(stack.down, delete=True)
        _step("Starting PostgreSQL, Kafka, and Connect with Debezium")
        stack.up()
        stack.start_jaeger()
        run = _Run(stack)
        cleanup.callback(run.stop, remove=folder is not None)
        agreed = run.play()
        run.show_trace(lasting=keep or folder is not None)
        if keep:
            run.leave_running()
            cleanup.pop_all()
    return agreed


def _step(text: str) -> None:
    typer.secho(f"\n{text}", bold=True)


class _Run:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.folder = stack.folder / "erp"
        self.source, self.target = stack.source.dsn(_DATABASE), stack.target.dsn(_DATABASE)
        self.variables = stack.env() | stack.jaeger.env()
        self.variables |= {"TIEOUT_SOURCE_DSN": self.source, "TIEOUT_TARGET_DSN": self.target}
        self.began = time.time()
        self.processes: list[subprocess.Popen[bytes]] = []

    def tieout(self, *arguments: str, expect: int = 0, quiet: bool = False) -> None:
        if not quiet:
            typer.secho(f"$ tieout {' '.join(arguments)}", dim=True)
        command = [sys.executable, "-m", "tieout", *arguments]
        output = subprocess.DEVNULL if quiet else None
        status = subprocess.run(command, cwd=self.folder, env=os.environ | self.variables, stdout=output).returncode
        if status != expect:
            raise TieoutError(f"`tieout {' '.join(arguments)}` ended with status {status}. Its message is above.")

    def start(self, name: str, *arguments: str) -> "subprocess.Popen[bytes]":
        with (self.folder / f"{name}.log").open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = [sys.executable, "-m", *arguments]
            self.processes.append(
                subprocess.Popen(
                    command, cwd=self.folder, env=os.environ | self.variables, start_new_session=True, **streams
                )
            )
        return self.processes[-1]

    def play(self) -> bool:
        self.create()
        self.tieout("setup")
        _step("The ERP is at work, and a consumer loads the tables and follows it")
        traffic, consumer = self.start("traffic", "tieout_erp.traffic", "200"), self.start("consumer", "tieout", "run")
        self.watch(4)
        _step("kill -9 to the consumer")
        consumer.kill()
        self.watch(2)
        _step("A new consumer takes over, once Kafka has given up on the old one")
        self.start("consumer", "tieout", "run")
        self.watch(3)
        traffic.terminate()
        traffic.wait()
        self.tieout("run", "--until-idle")
        self.edit_on_both_sides()
        _step("Someone edits the replica by hand: a sign flips, a status changes, a document goes")
        _query(self.target, _DAMAGE)
        self.tieout("reconcile", "documents", expect=1)
        self.tieout("reconcile", "--repair")
        self.tieout("status")
        return self.compare()

    def create(self) -> None:
        files = resources.files("tieout_erp")
        if self.folder.exists():
            self.remove()
        self.folder.mkdir(exist_ok=True)
        for name in ("tieout.toml", "handlers.py"):
            (self.folder / name).write_bytes((files / name).read_bytes())
        for server, script in ((self.stack.source, "schema.sql"), (self.stack.target, "balances.sql")):
            server.ensure_database(_DATABASE)
            _query(server.dsn(_DATABASE), (files / script).read_text(encoding="utf-8"))

    def edit_on_both_sides(self) -> None:
        _step("Accounting corrects the VAT of an invoice while the till marks it paid, with clocks that disagree")
        _query(self.source, "update invoices set vat = 21.005, updated_at = now() - interval '1 hour' where id = 1")
        _query(self.target, "update till_bills set paid = true, updated_at = now() + interval '1 hour' where id = 1")
        self.tieout("run", "--until-idle", quiet=True)
        for side, dsn, select in (
            ("ERP", self.source, "vat, paid from invoices"),
            ("till", self.target, "tax, paid from till_bills"),
        ):
            ((vat, paid),) = _query(dsn, f"select {select} where id = 1")
            typer.echo(f"  in the {side + ':':<6}VAT {vat}, {'paid' if paid else 'not paid'}")

    def watch(self, seconds: int) -> None:
        counts = "select (select count(*) from documents), (select count(*) from payments)"
        for _ in range(seconds):
            time.sleep(1)
            (documents, payments), (copied, _) = _query(self.source, counts)[0], _query(self.target, counts)[0]
            handled = _query(self.target, "select coalesce(sum(payments), 0) from balances")[0][0]
            typer.echo(
                f"  documents: {documents:>6,} in the ERP, {copied:>6,} copied    "
                f"payment events: {payments:>4,} emitted, {handled:>4,} handled"
            )

    def compare(self) -> bool:
        _step("Comparing both databases, row by row")
        paid = """select counterparty_id, sum(p.amount), count(*)
                  from payments p join documents d on d.id = document_id group by 1"""
        pairs = {table: (f"select * from {table}",) * 2 for table in _TABLES} | {
            "balances": (paid, "select * from balances"),
            "invoices": ("select id, round(vat, 2), paid from invoices", "select id, tax, paid from till_bills"),
        }
        differing = 0
        for name, (origin, copy) in pairs.items():
            left, right = set(_query(self.source, origin)), set(_query(self.target, copy))
            differing += len(left ^ right)
            typer.echo(
                f"  {name:<15}{len(left):>7,} in the ERP, {len(right):>7,} in the target, {len(left ^ right)} differ"
            )
        verdict = (
            "The books do not tie out."
            if differing
            else "The books tie out: every row is there, and every payment was counted once."
        )
        typer.secho(verdict, fg="red" if differing else "green", bold=True)
        return not differing

    def show_trace(self, *, lasting: bool) -> None:
        jaeger = self.stack.jaeger
        if not jaeger.process():
            return
        _step("One payment in Jaeger, from the ERP to the offsets' commit")
        if (trace := tracing.a_payment(jaeger, self.began)) is None:
            typer.echo(f"  No whole trace has reached {jaeger.url}. Do OTEL_ variables turn tracing or sampling off?")
            return
        for line in tracing.outline(trace):
            typer.echo(f"  {line}")
        typer.echo(f"  {jaeger.address(trace['traceID'])}" + ("" if lasting else "  (with --keep, Jaeger stays up)"))

    def start_console(self) -> str:
        port, jaeger = free_port(), self.stack.jaeger
        self.variables["TIEOUT_CONSOLE_TOKEN"] = secrets.token_urlsafe(24)
        traces = ["--traces", jaeger.address("")] if jaeger.process() else []
        self.start("console", "tieout", "console", "--listen", f"127.0.0.1:{port}", *traces)
        if not wait_until(lambda: port_is_open(port), 60):
            raise TieoutError(f"The console has not started. Its log: {(self.folder / 'console.log').read_text()}")
        return f"http://127.0.0.1:{port}/"

    def leave_running(self) -> None:
        self.start("traffic", "tieout_erp.traffic", "5")
        console = self.start_console()
        variables = self.folder / "env.sh"
        variables.touch(mode=0o600)
        lines = [f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()]
        variables.write_text(
            "\n".join([*lines, f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"\n'])
        )
        for process, name in zip(
            [p for p in self.processes if p.poll() is None], ("consumer", "traffic", "console"), strict=False
        ):
            self.stack.adopt(f"erp-{name}", process.pid)
        _step(f"It is all still running. The console is at {console}")
        typer.echo(f"  Sign in with: {self.variables['TIEOUT_CONSOLE_TOKEN']}\nOr try:")
        typer.echo(
            f"""  cd {shlex.quote(str(self.folder))} && . ./env.sh
  tieout status
  tieout explain documents 1
  psql "$TIEOUT_SOURCE_DSN" -c "select tieout.emit('counterparty', '1', 'PaymentReceived', '{{}}')"
  tieout dlq list
To end it:
  tieout stack down --delete --dir {shlex.quote(str(self.stack.folder))}"""
        )

    def stop(self, *, remove: bool) -> None:
        for process in self.processes:
            process.terminate()
            process.wait()
        if remove:
            self.remove()

    def remove(self) -> None:
        """Take the example out of a stack that goes on without it."""
        self.stack.stop_adopted()
        self.tieout("teardown", "--yes", quiet=True)
        for server in (self.stack.source, self.stack.target):
            _query(server.dsn(), f"drop database if exists {_DATABASE} with (force)")
        shutil.rmtree(self.folder)


def _query(dsn: str, statement: str) -> list[Any]:
    with psycopg.connect(dsn, autocommit=True) as conn:
        cursor = conn.execute(statement.encode())
        return cursor.fetchall() if cursor.description else []
