from hypothesis import given
from hypothesis import strategies as st

from tieout.pg.arrays import array
from tieout.pg.db import Database

TEXT = st.text(
    st.characters(exclude_characters="\0", exclude_categories=["Cs"]) | st.sampled_from('\\"{},nu01\n\t\x1f')
)


def test_postgresql_reads_back_any_column_of_text(stack):
    with Database(stack.target.dsn(), "target", "none") as db:

        @given(st.lists(st.none() | TEXT | st.sampled_from(["null", "NULL", "\\n", "\\u0001"])))
        def check(values):
            assert db.value("select $1::text[]", array(values)) == values

        check()
