import pytest

from tracker.errors import UsageError


@pytest.mark.parametrize(
    "query",
    [
        "\ufeff-- é\n/* why */ select 1; -- done",
        "(FROM steps) UNION ALL (FROM steps)",
        "WITH a AS (VALUES (1)) FROM a",
        "PIVOT (SELECT rank, step, loss FROM steps) ON rank USING avg(loss)",
        "SUMMARIZE steps",
        "-- plan\nEXPLAIN ANALYZE FROM steps",
        "EXPLAIN (FORMAT json) FROM steps",
        "SELECT '( copy ; DROP' AS copy",
    ],
)
def test_any_statement_that_only_reads_is_answered(history, query):
    assert history.ask(query).rows


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (" -- nothing", "empty"),
        ("SELEC 1", "syntax error"),
        ("SELECT lose FROM steps", "lose"),
        ("SELECT name::INT FROM runs", "Conversion Error"),
        ("SELECT 1; SELECT 2", "one query at a time"),
        ("DELETE FROM internal.runs", "read-only"),
        ("SELECT 1; DROP VIEW runs", "read-only"),
        ("WITH a AS (DELETE FROM internal.runs RETURNING *) FROM a", "read-only"),
        ("COPY runs TO 'out.csv'", "read-only"),
        ("EXPLAIN ANALYZE COPY runs TO 'out.csv'", "read-only"),
        ("WITH a AS (/**/Copy runs TO 'out.csv') FROM a", "read-only"),
        ("ATTACH 'out.duckdb'", "read-only"),
        ("SET threads = 1", "read-only"),
    ],
)
def test_any_other_gets_one_line_and_changes_nothing(history, tmp_path, monkeypatch, query, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=cause) as refusal:
        history.ask(query)
    assert "\n" not in str(refusal.value)
    assert len(history.runs()) == 4 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("limit", "rows", "truncated"),
    [(25_001, 25_000, False), (25_000, 25_000, False), (24_999, 24_999, True)],
)
def test_an_answer_says_whether_its_limit_cut_it(history, limit, rows, truncated):
    answer = history.ask("FROM range(25000)", limit=limit)
    assert (answer.rows, answer.truncated) == ([(n,) for n in range(rows)], truncated)
