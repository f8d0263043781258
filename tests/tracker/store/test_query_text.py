import pytest

from tracker.errors import UsageError
from tracker.store import user_query
from tracker.store.connection import connect
from tracker.store.query_text import with_run_ids

BEST = "(SELECT run_id FROM runs WHERE name = 'bést :)')"


@pytest.fixture
def connection():
    with connect() as connection:
        connection.execute(
            """CREATE TABLE runs AS
                FROM (VALUES ('a', 'first'), ('b''s', 'bést :)')) t(run_id, name);
            CREATE TABLE steps AS SELECT run_id, name AS label, step FROM runs, range(2) t(step)"""
        )
        yield connection


@pytest.mark.parametrize(
    "query",
    [
        f"FROM steps WHERE run_id = {BEST}",
        f"SELECT 'é', step\u2003FROM steps s WHERE step > 0 AND s.\"RUN_ID\"={BEST} -- (",
        f"FROM steps WHERE run_id = {BEST}.lower()",
        f"WITH own AS (FROM steps WHERE run_id = /* ) */ {BEST}) FROM own",
        f"FROM steps WHERE run_id = (SELECT max(run_id) FROM steps WHERE run_id = {BEST})",
        "FROM steps WHERE run_id = (\n  FROM runs\n  SELECT max(run_id)\n)\nORDER BY step",
    ],
)
def test_a_run_that_is_looked_up_becomes_a_constant(connection, query):
    given = with_run_ids(connection, query)
    assert "'b''s'" in given and "runs" not in given
    assert connection.execute(given).fetchall() == connection.execute(query).fetchall() != []


@pytest.mark.parametrize(
    "query",
    [
        f"WITH runs AS (SELECT 'a' AS run_id, 'bést :)' AS name) FROM steps WHERE run_id = {BEST}",
        f'WITH x AS (FROM steps), "Runs"(run_id, name) AS (FROM x) FROM x WHERE run_id = {BEST}',
        "FROM steps WHERE run_id = (SELECT run_id FROM runs WHERE name = label)",
        "FROM steps WHERE run_id = (SELECT run_id FROM runs WHERE name = ?)",
        "FROM steps WHERE run_id = (SELECT run_id FROM runs WHERE false)",
        "FROM steps WHERE run_id = (SELECT run_id FROM runs)",
        "FROM steps WHERE run_id = (SELECT 1)",
        "FROM steps WHERE run_id = (SELECT repeat('a', 99))",
        "FROM steps WHERE run_id = ANY (SELECT run_id FROM runs)",
        f"SELECT run_id = {BEST} FROM steps",
        "SELECT 'where run_id = (SELECT max(run_id) FROM runs)'",
    ],
)
def test_any_other_subquery_is_left_to_duckdb(connection, query):
    assert with_run_ids(connection, query) == query


def test_an_error_still_points_to_its_place(connection):
    query = "FROM steps WHERE run_id = (\nSELECT max(run_id)\nFROM runs) AND typo"
    with pytest.raises(UsageError, match=r"line 3, column 16"), user_query.explain_errors():
        user_query.fetch(connection, query, 1)
