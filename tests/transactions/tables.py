"""A table drawn from a seed, and the pieces of SQL that depend on its shape."""

from tests.transactions.values import TYPES

SECRET = "SECRET"
KEYS = {
    "int": {"id": ("int", "{0}")},
    "text": {"id": ("text", "public.word({0})")},
    "composite": {"id": ("int", "({0}) / 3"), "part": ("text", "public.word(({0}) % 3 * 10)")},
}
LAYOUTS = ["plain", "plain", "plain", "partitioned", "child", "partition"]


class Table:
    """A "child" or a "partition" has a parent that is not captured, and which it can join and leave."""

    def __init__(self, rng, name, *, is_root):
        """Foreign keys lead to the root, which is t0."""
        self.name, self.sql, self.parent = name, f"public.{name}", f"public.{name}_parent"
        self.layout = rng.choice(LAYOUTS)
        if is_root and self.layout == "partition":  # foreign keys could keep it from leaving its parent
            self.layout = "child"
        self._keys = KEYS["int" if is_root else rng.choice(list(KEYS))]
        self.key = ", ".join(self._keys)
        self.values = {"note": "text"} | {f"c_{type}": type for type in rng.sample(list(TYPES), rng.randint(1, 5))}
        self.on_delete = rng.choice([None, "cascade", "set null"])
        self.secret = rng.choice([None, None, "secret"])
        self.has_joined = False
        self.columns = ", ".join([*self._keys, "n", "up", *self.values])
        self._definitions = [
            *(f"{name} {type} not null" for name, (type, _) in self._keys.items()),
            *("n int not null", "up int", "dropped int"),
            *(f"{name} {TYPES[type][0]}" for name, type in self.values.items()),
            *[f"secret text default '{SECRET}'"] * bool(self.secret),
        ]
        rng.shuffle(self._definitions)

    def create(self):
        """Partitions and parents have their columns in another order."""
        name, parent, forward = self.name, self.parent, ", ".join(self._definitions)
        backward = ", ".join(one for one in self._definitions[::-1] if not one.startswith("dropped"))
        split = " partition by hash (id)" * (self.layout == "partitioned")
        yield f"create table {name} ({forward}, primary key ({self.key})){split}"
        yield f"alter table {name} drop dropped; create index on {name} (up); create table shadow.{name} (other int)"
        if split:
            for n in (0, 1):
                yield f"create table {name}_{n} ({backward})"
                yield f"alter table {name} attach partition {name}_{n} for values with (modulus 2, remainder {n})"
        if self.layout == "child":
            yield f"create table {parent} (n int, {', '.join(f'{k} {type}' for k, (type, _) in self._keys.items())})"
        if self.layout == "partition":
            yield f"create table {parent} ({backward}) partition by range (n)"
            yield f"create table {name}_sibling partition of {parent} for values from (minvalue) to (0)"
        if self.on_delete:
            yield f"alter table {name} add foreign key (up) references t0 on update cascade on delete {self.on_delete}"

    def join_or_leave(self):
        self.has_joined = not self.has_joined
        if self.layout == "child":
            return f"alter table {self.sql} {'inherit' if self.has_joined else 'no inherit'} {self.parent}"
        action = f"attach partition {self.sql} default" if self.has_joined else f"detach partition {self.sql}"
        return f"alter table {self.parent} {action}"

    def key_for(self, number):
        return ", ".join(expression.format(number) for _, expression in self._keys.values())

    def key_of(self, record):
        return ", ".join(f"{record}.{name}" for name in self._keys)

    def moved_key(self, by):
        return f"id = id || '{by}'" if self._keys is KEYS["text"] else f"id = id + {by}"

    def row_for(self, number, salt):
        up = f"(select max(root.id) from public.t0 root where root.id < ({number}) % 20)"
        values = (f"public.a_{type}({number} + {salt})" for type in self.values.values())
        return ", ".join([self.key_for(number), f"{number} + {salt}", up, *values])

    @property
    def section(self):
        return f"[tables.{self.name}]\n" + 'exclude = ["secret"]\n' * bool(self.secret)
