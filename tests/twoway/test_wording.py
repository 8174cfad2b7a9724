"""The way back names each database as tieout.toml does, and leaves the user's own words alone."""

import pytest

from tests.support.pipeline import eventually
from tieout.model.errors import TieoutError
from tieout.ops.status import doctor

SECTION = """[tables.banks]
owners = { rows = "source", source = ["name"], target = ["note"] }"""
TABLE = "create table banks (id int primary key, name text, note text)"


def test_a_value_is_quoted_as_it_is_and_the_remedy_is_for_the_way_back(p):
    p.source(f"{TABLE}; insert into banks values (1, 'a', null)")
    p.target(TABLE)
    p.configure(SECTION, top='owner = "tests"', relay=True).setup().start()
    p.sync()
    p.source(
        """create function refuse() returns trigger language plpgsql as $$ begin raise 'Not %', new.note; end $$;
           create trigger refuse before update on banks for each row execute function refuse()"""
    )
    p.target("update banks set note = 'the source bank'")
    (problem,) = eventually(lambda: [one for one in p.status().problems if one.code == "dead"])
    assert (problem.direction, problem.severity, problem.remedy) == ("back", "error", "See: tieout --back dlq list")
    assert problem.text.startswith("On the way back: 1 dead letter in table banks: Not the source bank.")
    assert problem.text in [one["text"] for one in p.json("status", status=1)["problems"]]


@pytest.mark.postgres
def test_a_refusal_names_the_database_that_it_is_about(p):
    p.source(TABLE)
    p.target(TABLE.replace("banks", "benches"))
    back = p.configure(SECTION).direction.back
    with pytest.raises(TieoutError) as refused, back.naming_errors():
        list(doctor._source(back))
    assert str(refused.value).startswith("On the way back: The target has no table 'banks'.")
