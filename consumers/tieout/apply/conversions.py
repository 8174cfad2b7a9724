"""SQL that takes a source column's text literal to the replica's type, and refuses to round it."""

from tieout.model.tables import INTEGERS, NUMBERS, Column
from tieout.pg.db import literal
from tieout.store.state import MISFIT


def narrows(source: Column, target: Column) -> bool:
    """Whether both are numbers, or times, or arrays of those, of different types: such a cast can drop digits."""
    pair = {source.base, target.base}
    elements = {type.removesuffix("[]") for type in pair}
    alike = elements <= NUMBERS or all(type.startswith(("date", "time")) for type in elements)
    return len(elements) == 2 and alike and source.category == target.category


def convert(text: str, source: Column, target: Column) -> str:
    if narrows(source, target) and (target.base in INTEGERS or target.category == "D"):
        return f"{text}::{source.base}::{target.base}"  # '5.00' is no integer, but 5.00 fits one
    return f"{text}::{target.base}"


def fitted(value: str, text: str, source: Column, target: Column) -> str:
    """`value`, or an error if storing it would change it: PostgreSQL rounds to a column's size in silence."""
    stored = f"{value}::{target.sized}"
    if narrows(source, target):
        common = "numeric" if source.base in NUMBERS else source.base
        changed = f"{stored}::text::{common} <> {text}::{common}"
    elif target.builtin and target.sized != target.base:
        changed = f"{stored} <> {value}"
    else:
        return value
    refusal = f"{MISFIT}({literal(target.name)}, {text}, {literal(target.sized)})::{target.base}"
    return f"case when {changed} then {refusal} else {value} end"
