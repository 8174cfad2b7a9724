from tests.chaos import promise


def test_the_copy_is_right_or_status_is_not_green_and_its_remedies_work(own_database, pipelines):
    p = pipelines(source=own_database("source"), target=own_database("target"))
    assert promise.run(p, seed=1, rounds=6) == []
