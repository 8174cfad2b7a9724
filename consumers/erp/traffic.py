"""The ERP at work: `python -m tieout_erp.traffic [WRITES_PER_SECOND]`, with TIEOUT_SOURCE_DSN set."""

import os
import random
import signal
import sys
import threading
import time
from decimal import Decimal

import psycopg
from opentelemetry import propagate, trace

import tieout
from tieout.model.retry import waiting_out_outages
from tieout.telemetry import traces

_tracer = trace.get_tracer("erp")
_RECENT = "(select max(id) - %s from documents)"


def post_document(conn: psycopg.Connection) -> None:
    amount = Decimal(random.randrange(100, 900_000)) / 100
    conn.execute(
        """insert into documents (document_type, doc_date, counterparty_id, account_id, amount, vat)
           values ('invoice', current_date - %s, %s, %s, %s, %s)""",
        (random.choice([0, 0, 0, 1, 5]), random.randint(1, 200), random.randint(4000, 4004), amount, amount / 5),
    )


def amend_document(conn: psycopg.Connection) -> None:
    conn.execute(
        f"update documents set memo = 'Checked', updated_at = now() where id = {_RECENT}", [random.randrange(500)]
    )


def cancel_document(conn: psycopg.Connection) -> None:
    conn.execute(f"delete from documents where status = 'posted' and id = {_RECENT}", [random.randrange(500)])


def share_trace(conn: psycopg.Connection) -> None:
    """Have this transaction's table changes join the current trace. `tieout.emit` does so for events by itself."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    if traceparent := headers.get("traceparent"):
        conn.execute("select set_config('tieout.traceparent', %s, true)", [traceparent])


def receive_payment(conn: psycopg.Connection) -> None:
    """The payment and its event commit together, or neither does."""
    with _tracer.start_as_current_span("receive payment"):
        share_trace(conn)
        for document, counterparty, amount in conn.execute(
            f"""update documents set status = 'paid', updated_at = now() where status = 'posted' and id = {_RECENT}
                returning id, counterparty_id, amount""",
            [random.randrange(5000)],
        ).fetchall():
            conn.execute("insert into payments (document_id, amount) values (%s, %s)", (document, amount))
            tieout.emit(
                conn, "counterparty", counterparty, "PaymentReceived", {"document_id": document, "amount": amount}
            )


def run(dsn: str, rate: float, stop: threading.Event) -> None:
    with psycopg.connect(dsn, autocommit=True) as conn:
        while not stop.wait(1 / rate):
            with conn.transaction(force_rollback=random.random() < 0.05):  # a clerk thinks better of it
                random.choices([post_document, amend_document, cancel_document, receive_payment], [4, 2, 1, 3])[0](conn)


def main() -> None:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    os.environ.setdefault("OTEL_SERVICE_NAME", "erp")
    exporter = traces.tracer("erp")
    rate = float(sys.argv[1]) if sys.argv[1:] else 20
    waiting_out_outages("The traffic", time.sleep, stop.is_set)(run, os.environ["TIEOUT_SOURCE_DSN"], rate, stop)
    exporter.close()


if __name__ == "__main__":
    main()
