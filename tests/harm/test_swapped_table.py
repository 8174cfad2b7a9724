import pytest


@pytest.mark.parametrize("name", ["t", 'O d.T "x'])
def test_a_renamed_table_is_followed_until_another_takes_its_name(p, direct, name):
    schema, t = ("public", "t") if name == "t" else ('"O d"', '"T ""x"')
    p.source(f"create schema if not exists {schema}; create table {schema}.{t} (id int primary key)")
    direct.setup(f"[tables.'{name}']")
    p.source(f"alter table {schema}.{t} rename to old; create view {schema}.{t} as select * from {schema}.old")
    p.source(f"insert into {schema}.old values (1), (2)")
    direct.apply()
    assert p.target.texts(f"{schema}.{t}") == ["(1)", "(2)"]

    p.source(f"drop view {schema}.{t}; create table {schema}.{t} (like {schema}.old including all)")
    p.source(f"insert into {schema}.{t} select * from {schema}.old")
    p.source(f"delete from {schema}.old where id = 1; update {schema}.old set id = 3; truncate {schema}.old")
    assert direct.take() == []
    assert "disabled or gone" in p.problems()

    direct.setup(f"[tables.'{name}']")
    p.source(f"insert into {schema}.{t} values (4)")
    direct.apply()
    p.assert_agrees(f"{schema}.{t}")
