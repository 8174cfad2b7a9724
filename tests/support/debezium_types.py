"""Tables with a column of every type that arrives exactly, and awkward values for each."""

POSTGRES_TYPES = """
create extension hstore; create extension citext; create extension ltree;
create type mood as enum ('sad', 'so, so'); create type pair as (a int, b text);
create domain price as numeric(12,2); create domain blob as bytea; create domain day as date;
create domain amount as numeric; create domain tags as hstore; create type span as range (subtype = float8);
"""

# Type -> values, as PostgreSQL reads them.
POSTGRES = {
    "smallint": ["-32768", "32767"],
    "integer": ["-2147483648", "0"],
    "bigint": ["-9223372036854775808", "9223372036854775807"],
    "oid": ["4294967295"],
    "boolean": ["t", "f"],
    "real": ["0.1", "3.4028235e38", "1e-45", "NaN", "-Infinity", "-0", "1234567"],
    "double precision": ["0.1", "1.7976931348623157e308", "5e-324", "NaN", "Infinity", "-0", "1e15"],
    "numeric": ["1.500", "-0.000000000000000000001", "1e40", "NaN", "Infinity", "-Infinity", "0.00"],
    "numeric(12,2)": ["-0.05", "9999999999.99", "0", "NaN"],
    "numeric(5,-2)": ["1234500"],
    "money": ["-1234.56", "92233720368547758.07"],
    "text": ["", 'a "b" \\ \n\t é 😀', "NULL"],
    "varchar(10)": ["é "],
    "char(4)": ["a"],
    '"char"': ["x"],
    "name": ["some name"],
    "bytea": ["\\x", "\\x00ff80"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "json": ['{"b": 1.50,  "a": null}', "null"],
    "jsonb": ['{"a": [1e30, "é"]}', "null"],
    "xml": ["<a>é</a>"],
    "date": ["2024-02-29", "0001-01-01", "1582-10-10", "0044-03-15 BC", "12345-01-01", "infinity", "-infinity"],
    "time": ["00:00", "23:59:59.999999", "24:00"],
    "time(3)": ["12:00:00.12", "24:00"],
    "timestamp": [
        "2024-02-29 12:00:00.000001",
        "1969-12-31 23:59:59.5",
        "1582-10-10 01:00",
        "0044-03-15 12:00 BC",
        "12345-01-01 00:00",
        "infinity",
        "-infinity",
    ],
    "timestamp(3)": ["2024-02-29 12:00:00.12", "1900-01-01", "infinity", "-infinity"],
    "timestamptz": [
        "2024-02-29 12:00:00.000001+05:30",
        "1969-12-31 23:59:59.5+00",
        "1582-10-10 01:00+00",
        "0044-03-15 12:00+00 BC",
        "12345-01-01 00:00+00",
        "infinity",
        "-infinity",
    ],
    "interval": ["1 year 2 mons 3 days 04:05:06.789012", "-1 mons +3 days -00:00:00.000001", "0", "1000000 hours"],
    "bit(1)": ["1", "0"],
    "bit(10)": ["0000000101", "1000000000", "0000000000"],
    "inet": ["192.168.0.1/24", "::1"],
    "cidr": ["10.0.0.0/8"],
    "macaddr": ["08:00:2b:01:02:03"],
    "macaddr8": ["08:00:2b:01:02:03:04:05"],
    "int4range": ["[1,5)", "empty"],
    "int8range": ["(,5)"],
    "numrange": ["[1.50,2.5]"],
    "daterange": ["[2024-01-01,infinity)"],
    "tsrange": ["[2024-01-01 10:00,)"],
    "tstzrange": ["[2024-01-01 10:00+02,)"],
    "int4multirange": ["{[1,3),[5,7)}"],
    "tsvector": ["a:1 fat:2B"],
    "tsquery": ["fat & !rat"],
    "jsonpath": ["$.a[*]"],
    "pg_lsn": ["16/B374D848"],
    "point": ["(1.5,-0.1)"],
    "line": ["{1,-1,0.5}"],
    "lseg": ["[(0,0),(1,2)]"],
    "box": ["(3,4),(1,2)"],
    "circle": ["<(1,2),3.5>"],
    "hstore": ['a=>1, "b c"=>NULL, "q\\""=>"\\\\"', ""],
    "citext": ["MiXed"],
    "ltree": ["a.b.c"],
    "mood": ["so, so"],
    "pair": ['(1,"a b")'],
    "price": ["1.50"],
    "blob": ["\\x6162"],
    "amount": ["1.50", "Infinity"],
    "tags": ["a=>1"],
    "span": ["[1.5,2)"],
    "day": ["2024-02-29"],
    "smallint[]": ["{1,NULL}"],
    "integer[]": ["{1,NULL,-3}", "{}"],
    "bigint[]": ["{9223372036854775807}"],
    "boolean[]": ["{t,f,NULL}"],
    "real[]": ["{0.1,NaN}"],
    "double precision[]": ["{0.1,-Infinity}"],
    "numeric[]": ["{1.50,NULL}"],
    "numeric(12,2)[]": ["{1.50}"],
    "text[]": ['{"",NULL,"NULL","a,b","q\\"\\\\"," é"}'],
    "varchar(10)[]": ["{a}"],
    "char(4)[]": ["{a}"],
    "bytea[]": ['{"\\\\x00ff",NULL}'],
    "uuid[]": ["{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11,NULL}"],
    "json[]": ['{"[1,  2]"}'],
    "jsonb[]": ['{"{\\"a\\": 1}",NULL}'],
    "date[]": ["{2024-02-29,NULL}", "{infinity}", "{1582-10-10,0001-01-01}"],
    "time[]": ["{12:00:00.000001}"],
    "timestamp[]": ['{"2024-02-29 12:00:00.000001"}', "{infinity}", "{1500-01-01}"],
    "timestamptz[]": ['{"2024-02-29 12:00:00.000001+02"}', "{infinity}", "{1500-01-01}"],
    "inet[]": ["{::1}"],
    "int4range[]": ['{"[1,2)"}'],
    "mood[]": ['{sad,"so, so"}'],
}

# Type -> the PostgreSQL type that holds it, and values: each as MariaDB reads it and as PostgreSQL prints it.
MARIADB = {
    "tinyint": ("smallint", {"-128": "-128"}),
    "tinyint unsigned": ("smallint", {"255": "255"}),
    "boolean": ("smallint", {"true": "1", "7": "7"}),
    "smallint unsigned": ("integer", {"65535": "65535"}),
    "mediumint": ("integer", {"-8388608": "-8388608"}),
    "int unsigned": ("bigint", {"4294967295": "4294967295"}),
    "bigint": ("bigint", {"-9223372036854775808": "-9223372036854775808"}),
    "bigint unsigned": ("numeric(20,0)", {"18446744073709551615": "18446744073709551615"}),
    "decimal(65,30)": (
        "numeric(65,30)",
        {"-1e-30": "-0." + "0" * 29 + "1", "'" + "9" * 35 + "'": "9" * 35 + "." + "0" * 30},
    ),
    "decimal(12,2)": ("numeric(12,2)", {"0": "0.00", "-1.28": "-1.28"}),
    "float": ("real", {"0.1": "0.1", "1.5e9": "1.5e+09"}),
    "double": ("double precision", {"0.1": "0.1", "1.7976931348623157e308": "1.7976931348623157e+308"}),
    "bit(1)": ("boolean", {"1": "t", "0": "f"}),
    "bit(10)": ("bit(10)", {"b'101'": "0000000101", "b'1000000000'": "1000000000"}),
    "char(4)": ("text", {"'a'": "a"}),
    "varchar(20)": ("text", {"'é \"😀\" \\\\'": 'é "😀" \\', "''": ""}),
    "varchar(5) character set latin1": ("text", {"'é€'": "é€"}),
    "longtext": ("text", {"'a\\nb'": "a\nb"}),
    "binary(3)": ("bytea", {"x'ff'": "\\xff0000"}),
    "varbinary(9)": ("bytea", {"x'00ff80'": "\\x00ff80", "''": "\\x"}),
    "blob": ("bytea", {"x'00'": "\\x00"}),
    "enum('a','b c')": ("text", {"'b c'": "b c"}),
    "set('a','b','c')": ("text", {"'c,a'": "a,c", "''": ""}),
    "json": ("text", {"'{\"a\":  1.50}'": '{"a":  1.50}'}),
    "year": ("integer", {"2155": "2155", "1901": "1901"}),
    "date": ("date", {"'2024-02-29'": "2024-02-29", "'1000-01-01'": "1000-01-01", "'0050-01-01'": "0050-01-01"}),
    "time(6)": (
        "interval",
        {"'838:59:59'": "838:59:59", "'-01:02:03.000004'": "-01:02:03.000004", "'-00:00:01'": "-00:00:01"},
    ),
    "datetime": ("timestamp without time zone", {"'9999-12-31 23:59:59'": "9999-12-31 23:59:59"}),
    "datetime(6)": (
        "timestamp without time zone",
        {"'1969-12-31 23:59:59.000001'": "1969-12-31 23:59:59.000001", "'1000-01-01'": "1000-01-01 00:00:00"},
    ),
    "timestamp(6) null": ("timestamp with time zone", {"'2024-02-29 12:00:00.5'": "2024-02-29 12:00:00.5+00"}),
    "uuid": ("uuid", {"'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"}),
    "geometry": ("text", {"st_geomfromtext('point(1 2)', 4326)": "0101000020E6100000000000000000F03F0000000000000040"}),
    "point": ("text", {"point(1, 2)": "0101000000000000000000F03F0000000000000040"}),
}


def columns(types):
    """Column name -> type."""
    return {"c_" + "".join(c if c.isalnum() else "_" for c in type.replace("[]", "_array")): type for type in types}


def rows(values):
    """Rows that use every value of every column, with None where a column has no more. The last is all None."""
    lists = [list(column) for column in values]
    return [[column[n] if n < len(column) else None for column in lists] for n in range(max(map(len, lists)) + 1)]


def create(sql, types, table="every_type"):
    sql(f"create table {table} (id int primary key, {', '.join(f'{n} {t}' for n, t in columns(types).items())})")


def fill_postgres(sql, first_id, types=POSTGRES, table="every_type"):
    """Insert the rows, numbered from `first_id`, and return how many they are."""
    made = rows(types.values())
    for id, row in enumerate(made, first_id):
        sql(f"insert into {table} values ({id}{', %s' * len(row)})", *row)
    return len(made)


def fill_mariadb(maria, first_id, table="every_type"):
    """Insert the rows, numbered from `first_id`, and return each as the image that it should become."""
    made = rows(values for _, values in MARIADB.values())
    listed = [f"({id}, {', '.join(value or 'null' for value in row)})" for id, row in enumerate(made, first_id)]
    maria(f"insert into {table} values {', '.join(listed)}")
    images = rows(values.values() for _, values in MARIADB.values())
    return [{"id": str(id), **dict(zip(columns(MARIADB), row, strict=True))} for id, row in enumerate(images, first_id)]
