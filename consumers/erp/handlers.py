"""Keeps each counterparty's balance. Adding is not idempotent, so an event handled twice would show."""

from dataclasses import dataclass
from decimal import Decimal

import psycopg

import tieout

app = tieout.App()


@dataclass
class PaymentReceived:
    document_id: int
    amount: Decimal


@app.on("counterparty", "PaymentReceived")
def credit(event: tieout.Event[PaymentReceived], tx: psycopg.Connection) -> None:
    tx.execute(
        """insert into balances as b values (%s, %s, 1)
           on conflict (counterparty_id) do update set paid = b.paid + excluded.paid, payments = b.payments + 1""",
        (event.key, event.payload.amount),
    )
