"""The warehouse: it reserves stock when it is asked to, and knows nothing of the process."""

from dataclasses import dataclass

import psycopg

import tieout

app = tieout.App()


@dataclass
class Goods:
    sku: str
    quantity: int


@app.command("stock", "Reserve")
def reserve(command: tieout.Command[Goods], tx: psycopg.Connection) -> None:
    goods = command.payload
    take = "update stock set free = free - %(n)s where sku = %(sku)s and free >= %(n)s"
    if not tx.execute(take, {"sku": goods.sku, "n": goods.quantity}).rowcount:
        raise tieout.Refuse(f"There is not enough of {goods.sku}")
    tx.execute("insert into reservations values (%s, %s, %s)", (command.key, goods.sku, goods.quantity))


@app.command("stock", "Release")
def release(command: tieout.Command[Goods], tx: psycopg.Connection) -> None:
    tx.execute("delete from reservations where order_id = %s", [command.key])
    tx.execute("update stock set free = free + %s where sku = %s", (command.payload.quantity, command.payload.sku))
