"""A table with a column of every built-in type and of each kind of user-defined one, and awkward values for them."""

TYPES = """
create type mood as enum ('sad', 'ok', 'it''s "fine"');
create domain price as numeric(12, 2) check (value >= 0);
create type pair as (label text, moods mood[], cost price);
create type floats as range (subtype = float8);
create extension citext;
"""
VALUES = {
    "smallint": ["-32768", "0"],
    "integer": ["2147483647", "-1"],
    "bigint": ["9100000000000001", "-9223372036854775808"],
    "numeric": ["0.12345678901234567890123", "NaN", "-Infinity", "1.500"],
    "numeric(8,3)": ["12345.678", "-0.001"],
    "real": ["3.4028235e38", "-0", "NaN"],
    "double precision": ["0.3333333333333333", "5e-324", "-Infinity"],
    "money": ["-92233720368547758.08", "0.01"],
    "boolean": ["t", "f"],
    '"char"': ["a", ""],
    "name": ["a name"],
    "char(5)": ["ab", ""],
    "varchar(9)": ["trail   ", "NULL"],
    "text": ["", 'tab\t nl\n cr\r "q" \\N \\ \x01 \x1e {a,b} é 😀 %s $1 @.', "null", "\\."],
    "bytea": ["\\x41005c", "\\x"],
    "date": ["2031-02-09", "infinity", "0044-03-15 BC"],
    "time": ["24:00:00", "00:00:00.000001"],
    "timetz": ["01:02:03.4+05:45"],
    "timestamp": ["294276-12-31 23:59:59.999999", "-infinity"],
    "timestamp(0)": ["2031-02-09 01:02:03"],
    "timestamptz": ["1883-11-18 12:00:00.5-04:56:02", "infinity"],
    "interval": ["-2 days -03:00", "1 year 2 mons -3 days 04:05:06.000007"],
    "interval day": ["3 days"],
    "bit(3)": ["010"],
    "varbit": ["0001", ""],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "json": ['{"t":"a\\u0000b",  "t":1}', "null", '"null"'],
    "jsonb": ['{"n":7100000000000000003, "f":0.12345678901234567890123}', "null", '"null"'],
    "jsonpath": ["$.a[*] ? (@.b > 1)"],
    "xml": ["<a b='c'>d</a>", "text"],
    "inet": ["192.0.2.1", "2001:db8::1/64"],
    "cidr": ["192.0.2.0/24"],
    "macaddr": ["08:00:2b:01:02:03"],
    "macaddr8": ["08:00:2b:01:02:03:04:05"],
    "point": ["(0.1,-0)"],
    "line": ["{1,2,3}"],
    "lseg": ["[(0,0),(1,1)]"],
    "box": ["(1,1),(0,0)"],
    "path": ["[(0,0),(1,1)]"],
    "polygon": ["((0,0),(0,2),(2,0))"],
    "circle": ["<(0,0),0.1>"],
    "tsvector": ["'a''b':1A 'c':2"],
    "tsquery": ["a & !b"],
    "int4range": ["[1,5)", "empty"],
    "int8range": ["(,5)"],
    "numrange": ["[1.50,2]"],
    "daterange": ["[2031-02-09,infinity)"],
    "tsrange": ["[2031-02-09 01:00,)"],
    "tstzrange": ["[2031-02-09 01:00+03,)"],
    "int4multirange": ["{[1,2),[5,9)}"],
    "oid": ["4294967295"],
    "regtype": ["integer"],
    "xid8": ["42"],
    "tid": ["(1,2)"],
    "pg_lsn": ["16/B374D848"],
    "pg_snapshot": ["10:20:10,14"],
    "integer[]": ["[0:1][-1:0]={{1,NULL},{3,4}}", "{}"],
    "text[]": ['{"",NULL,"NULL","a\\"b\\\\"}'],
    "numeric(5,2)[]": ["{1.50}"],
    "box[]": ["{(1,1),(0,0);(2,2),(0,0)}"],
    "mood": ['it\'s "fine"'],
    "mood[]": ["{sad,ok}"],
    "price": ["1.50"],
    "pair": ['("a,b","{sad}",2.00)', "(,,)"],
    "pair[]": ['{"(x,,)"}'],
    "floats": ["[0.1,0.2)"],
    "citext": ["MiXed"],
}
COLUMNS = ", ".join(f"c{number} {type}" for number, type in enumerate(VALUES))


def fill(db, first_id):
    """Five rows: four of values, and one of NULLs."""
    for row in range(4):
        values = [choices[row % len(choices)] for choices in VALUES.values()]
        db(f"insert into everything values (%s{', %s' * len(values)})", first_id + row, *values)
    db("insert into everything (id) values (%s)", first_id + 4)
