"""Values that are awkward in a row's text. In SQL, `a_NAME(n)` gives the nth of a type, and `word(n)` a key."""

from psycopg import sql

WORDS = [
    *("", " ", "NULL", "null", "\\N", "'", '"', '""', ",", "(", ")", "(1,2)", '("a","b")', "{}", "\\", '\\"', "a\\"),
    *("\n", "\r\n", "\t", "\x1e", ")\x1e(", '"\x1e"', "\\x1e", "\x1f", "\x01", " é€😀 ", "%s $1 @.", "\\u0000"),
]
TYPES = {
    "text": ("text", WORDS),
    "char": ("char(4)", ["", "a", " a", '"\x1e']),
    "words": ("text[]", ["{}", '{""}', '{NULL,"NULL"}', '{{"a,b","\\\\"},{"\\"","\x1e"}}', "[0:1]={(,)}"]),
    "json": ("json", ["null", '{"a": 1,  "a":\n2}', '"\\u0000"', '"\\ud800"', "1e400", '["\\u001e", "\\\\"]']),
    "jsonb": ("jsonb", ["null", '""', '{"a": [1.10, null, "\\")"]}']),
    "pair": ("public.pair", ["(,)", '("",)', '("a""b\\\\",2020-02-03)', '("\x1e(,)",infinity)']),
    "pairs": ("public.pair[]", ["{}", '{"(,)",NULL}', '{"(\\"a,b\\",2020-02-03)"}']),
    "float8": ("float8", ["NaN", "-Infinity", "-0", "0.30000000000000004", "5e-324", "1.7976931348623157e308"]),
    "float4": ("float4", ["1.0000001", "3.4028235e38", "Infinity"]),
    "numeric": ("numeric", ["NaN", "1.500", "-0.000000000000000000001", "1e40"]),
    "bytea": ("bytea", ["\\x", "\\x00", "\\x1e5c22ff"]),
    "date": ("date", ["2020-02-03", "0044-03-15 BC", "infinity", "12345-01-02"]),
    "instant": ("timestamptz", ["2020-02-03 04:05:06.789012+05:45", "1890-01-02 00:00+00", "-infinity"]),
    "interval": ("interval", ["P-1Y2M-3DT4H", "P-1DT-2H", "PT0.000001S"]),
    "span": ("tstzrange", ["empty", "(,)", '["2020-02-03 00:00+00","2020-03-02 00:00+00")']),
    "bool": ("boolean", ["t", "f"]),
    "mood": ("public.mood", ["", 'so, "so"', "glad"]),
}


def _array(texts):
    return f"(array[{', '.join(sql.quote(text) for text in texts)}]::text[])"


def _function(name, type, texts):
    """One past the end of the array is NULL."""
    return (
        f"create function a_{name}(n int) returns {type} language plpgsql as "
        f"$f$ begin return {_array(texts)}[1 + abs(n) % {len(texts) + 1}]::{type}; end $f$"
    )


SQL = [
    "create type pair as (a text, b date)",
    """create type mood as enum ('', 'so, "so"', 'glad')""",
    *(_function(name, *definition) for name, definition in TYPES.items()),
    f"""create function word(n int) returns text language plpgsql immutable as $f$ begin
        return {_array(WORDS)}[1 + abs(n) % {len(WORDS)}] || case when n between 0 and {len(WORDS) - 1} then ''
        else n::text end; end $f$""",
]
