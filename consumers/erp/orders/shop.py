"""The shop: it runs the order process, and keeps the customers' money."""

from dataclasses import dataclass
from decimal import Decimal

import psycopg

import tieout

app = tieout.App()

order = app.process(
    "order",
    [
        tieout.Step("charge", "payments", "Charge", undo="Refund"),
        tieout.Step("reserve", "stock", "Reserve", undo="Release", timeout="30s"),
        tieout.Step("notify", "mail", "Notify"),
    ],
    on=("order", "OrderPlaced"),
)


@dataclass
class Order:
    customer: int
    amount: Decimal


@order.on_end
def close(run: tieout.Run, tx: psycopg.Connection) -> None:
    tx.execute("update orders set status = %s, note = %s where id = %s", (run.state, run.failure, run.key))


@app.command("payments", "Charge")
def charge(command: tieout.Command[Order], tx: psycopg.Connection) -> None:
    if _move(tx, command.payload.customer, -command.payload.amount) < 0:
        raise tieout.Refuse("The customer has too little money")


@app.command("payments", "Refund")
def refund(command: tieout.Command[Order], tx: psycopg.Connection) -> None:
    _move(tx, command.payload.customer, command.payload.amount)


def _move(tx: psycopg.Connection, customer: int, amount: Decimal) -> Decimal:
    """From the shop's takings to a customer. Returns the customer's balance."""
    update = "update customers set balance = balance + %s where id = %s returning balance"
    tx.execute("insert into takings values (%s)", [-amount])
    return Decimal(tx.execute(update, (amount, customer)).fetchall()[0][0])


@app.command("mail", "Notify")
def notify(command: tieout.Command[Order], tx: psycopg.Connection) -> None:
    ((address,),) = tx.execute("select email from customers where id = %s", [command.payload.customer]).fetchall()
    if address is None:
        raise tieout.Refuse("The customer has no address")
    mail.enqueue(tx, address, f"Order {command.key} is on its way")


@app.sink("mail")
def mail(call: tieout.Call[str]) -> None:
    print(f"To {call.key}: {call.payload}", flush=True)
