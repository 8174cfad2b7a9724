"""What a table's own triggers and foreign keys would do about a write, according to the catalog."""

from tieout.pg.db import Database


def with_partitions(oid: str) -> str:
    """An array of a table and its partitions, each of which can have triggers and keys of its own."""
    return f"array(select {oid} union all select relid::oid from pg_partition_tree({oid}))"


def family(oid: str) -> str:
    """The same with the tables that inherit from it, and without waiting for a lock on any."""
    return f"""array(with recursive family (member) as (
        select {oid} union select inhrelid from pg_inherits join family on inhparent = member) table family)"""


def interceptors(oid: str) -> str:
    """A text with the `tgenabled` of each trigger that can change or drop a row as it is written. A rule is an A."""
    return f"""(select concat(string_agg(tgenabled::text, '' order by g.oid), min(case when relhasrules then 'A' end))
        from pg_class part left join pg_trigger g on tgrelid = part.oid and tgtype & 3 = 3 and tgenabled <> 'D'
        where part.oid = any ({with_partitions(oid)}))"""


def has_triggers(oid: str) -> str:
    """The condition that `session_replication_role` decides whether a trigger or a foreign key of a table fires."""
    return f"""exists (
        select from pg_trigger g where tgrelid = any ({with_partitions(oid)}) and tgenabled in ('O', 'R')
          and tgname !~ '^tieout_.*_(watch|emptied)$'
          and (not tgisinternal or (select contype from pg_constraint where oid = g.tgconstraint) = 'f'))"""


_FAMILY = with_partitions("$1::regclass::oid")


def swappable_columns(db: Database, table: str) -> list[str]:
    """The columns under a unique index or an exclusion constraint, except those that a foreign key watches."""
    return db.column(
        f"""select attname::text from pg_index join pg_attribute on attrelid = indrelid
            where indrelid = any ({_FAMILY}) and (indisunique or indisexclusion)
              and (attnum = any (indkey) or attnum in (
                  select refobjsubid from pg_depend
                  where (classid, objid, refobjid) = ('pg_class'::regclass, indexrelid, indrelid)))
            except
            select attname::text from pg_constraint join pg_attribute
              on (attrelid = conrelid and attnum = any (conkey)) or (attrelid = confrelid and attnum = any (confkey))
            where contype = 'f' and attrelid = any ({_FAMILY})""",
        table,
    )


def cascades(db: Database, table: str) -> list[tuple[str, str]]:
    """Each table that a DELETE would change too, and the condition that its row `child` refers to the row `t`."""
    return db.rows(
        f"""select conrelid::regclass::text,
                   (select string_agg(format('child.%I = t.%I', c.attname, p.attname), ' and ')
                    from unnest(conkey, confkey) as pair (child, parent)
                    join pg_attribute c on (c.attrelid, c.attnum) = (conrelid, child)
                    join pg_attribute p on (p.attrelid, p.attnum) = (confrelid, parent))
            from pg_constraint k where contype = 'f' and confdeltype in ('c', 'n', 'd') and confrelid = any ({_FAMILY})
              and not exists (select from pg_constraint where oid = k.conparentid and confrelid = any ({_FAMILY}))
            order by 1""",
        table,
    )


def fixed_defaults(db: Database, table: str) -> dict[str, str]:
    """By column, each default that is a literal, as SQL."""
    return dict(
        db.rows(
            r"""select attname::text, format('(%s)::%s', expression, format_type(atttypid, atttypmod))
                from pg_attribute join pg_attrdef on (adrelid, adnum) = (attrelid, attnum),
                     pg_get_expr(adbin, adrelid) as expression
                where attrelid = $1::regclass and expression ~ '^(true|false|[0-9.]+|''[^'']*''::[\w ]+)$'""",
            table,
        )
    )


def deferred_triggers(db: Database, table: str) -> list[str]:
    return db.column(
        """select connamespace::regnamespace || '.' || quote_ident(conname) from pg_constraint
           where conrelid = $1::regclass and contype = 't' and condeferred""",
        table,
    )
