"""Statements that write a table, drawn from a seed. Each is text that psql can run."""

import itertools

FEW = 30  # most statements keep to this many keys, so that they meet each other's rows
MANY = 1000  # the keys of large statements start here


class Writes:
    def __init__(self, rng):
        self.rng, self._fresh = rng, itertools.count(100_000, 100)

    def any(self, t):
        menu = [self.insert, self.upsert, self.update] * 3 + [self.delete, self.merge, self.change_key, self.copy]
        menu += [self.returning, self.over_a_cte, self.twice_in_a_cte] * 2 + [self.shift_keys, self.in_a_block]
        menu += [self.through_the_parent] * 6 * t.has_joined + [self.to_a_partition] * 4 * (t.layout == "partitioned")
        rare = [self.truncate, self.many, self.many, self.huge_value]
        return self.rng.choice(rare if self.rng.random() < 0.03 else menu)(t)

    def simple(self, t):
        return self.rng.choice([self.insert, self.upsert, self.upsert, self.update, self.update, self.delete])(t)

    def _numbers(self):
        first = self.rng.randrange(FEW)
        return f"generate_series({first}, {first + self.rng.choice([0, 0, 1, 5, 12])}) g"

    def _some(self, t):
        return f"({t.key}) in (select {t.key_for('g')} from {self._numbers()})"

    def _where(self, t):
        return self._some(t) if self.rng.random() < 0.7 else f"n % 3 = {self.rng.randrange(3)}"

    def _insert(self, t, numbers=None, into=None):
        row = t.row_for("g", self.rng.randrange(FEW))
        return f"insert into {into or t.sql} as t ({t.columns}) select {row} from {numbers or self._numbers()}"

    def _set(self, t, n="n"):
        column, type = self.rng.choice(list(t.values.items()))
        return f"n = {n} + 1, {column} = public.a_{type}({n} + {self.rng.randrange(FEW)})"

    def insert(self, t):
        return self._insert(t) + " on conflict do nothing" * (self.rng.random() < 0.97)

    def upsert(self, t, numbers=None):
        return f"{self._insert(t, numbers)} on conflict ({t.key}) do update set {self._set(t, 't.n')}"

    def update(self, t):
        return f"update {t.sql} t set {self._set(t)} where {self._some(t)}"

    def delete(self, t):
        return f"delete from {t.sql} t where {self._some(t)}"

    def change_key(self, t):
        return f"update {t.sql} t set {t.moved_key(next(self._fresh))} where {self._some(t)}"

    def shift_keys(self, t):
        """One row takes the key that another gives up in the same statement."""
        a, b, spare = *self.rng.sample(range(FEW), 2), next(self._fresh)
        move = f"update {t.sql} set ({t.key}) = row({{}}) where ({t.key}) = ({{}})"
        first, second = move.format(t.key_for(spare), t.key_for(a)), move.format(t.key_for(a), t.key_for(b))
        return f"with gone as ({first} returning 1) {second} and (select count(*) from gone) >= 0"

    def merge(self, t):
        return (
            f"merge into {t.sql} t using {self._numbers()} on ({t.key_of('t')}) = ({t.key_for('g')}) "
            f"when matched and t.n % 3 = 0 then delete when matched then update set {self._set(t, 't.n')} "
            f"when not matched then insert ({t.columns}) values ({t.row_for('g', 1)})"
        )

    def copy(self, t):
        first, parts = next(self._fresh), "p\t" * t.key.count(",")
        notes = self.rng.sample(["\\N", "", "\x1e", '"(,)"', "\\\\", "a\\nb"], self.rng.randint(1, 4))
        rows = "".join(f"{first + n}\t{parts}{n}\t{note}\n" for n, note in enumerate(notes))
        return f"copy {t.sql} ({t.key}, n, note) from stdin;\n{rows}\\."

    def returning(self, t):
        return f"{self.simple(t)} returning public.meddle_{t.name}({t.key_of('t')}, t.n)"

    def over_a_cte(self, t):
        return f"with w as ({self.simple(t)} returning t.*) select public.meddle_{t.name}({t.key}, n) from w"

    def twice_in_a_cte(self, t):
        if self.rng.random() < 0.5:
            return f"with w as ({self.simple(t)}) {self.simple(t)}"
        again = t.columns.replace(" n,", " n + 1,")
        return f"with w as ({self.delete(t)} returning t.*) insert into {t.sql} ({t.columns}) select {again} from w"

    def in_a_block(self, t):
        undone = f"begin {self.simple(t)}; raise exception 'undo'; exception when raise_exception then null; end"
        return f"do $$ begin {self.simple(t)}; {undone}; {self.simple(t)}; end $$"

    def through_the_parent(self, t):
        menu = [
            f"update {t.parent} set n = n + 1 where {self._where(t)}",
            f"delete from {t.parent} where {self._some(t)}",
        ]
        menu += [f"update {t.parent} set {t.moved_key(next(self._fresh))} where {self._some(t)}"]
        if t.layout == "partition":  # a row with a negative `n` belongs to the sibling
            menu += [f"update {t.parent} set n = -1 - n where {self._some(t)}"]
            menu += [f"{self._insert(t, into=t.parent)} on conflict do nothing"]
        return self.rng.choice(menu)

    def to_a_partition(self, t):
        part = f"{t.sql}_{self.rng.randrange(2)}"
        return (
            self.rng.choice([f"update {part} set {self._set(t)}", f"delete from {part}"]) + f" where {self._where(t)}"
        )

    def truncate(self, t):
        return f"truncate {t.parent if t.has_joined else t.sql} cascade; {self.upsert(t)}"

    def many(self, t):
        """Most of the rows go again, to keep the tables quick to compare."""
        made = self.upsert(t, f"generate_series({MANY}, {MANY + self.rng.randint(2000, 4000)}) g")
        changed = f"update {t.sql} set {self._set(t)} where n % 2 = 0"
        return f"{made}; {changed}; delete from {t.sql} where n >= {MANY} and n % 100 > 1"

    def huge_value(self, t):
        """It is too large for one Kafka message."""
        one = f"({t.key}) = (select {t.key} from {t.sql} order by {t.key} limit 1)"
        return f"update {t.sql} set note = case when {one} then repeat('\"\x1e,x', 300000) end where n < {MANY}"
