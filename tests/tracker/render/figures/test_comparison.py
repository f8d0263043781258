import math

from tracker.analysis.findings import Finding, Severity
from tracker.compare.result import ComparedRun, Comparison, Distance, Quantity, Verdict
from tracker.render.figures.comparison import MAX_ROWS, distance_map, verdict_panel

RUN = ComparedRun("id", "name", 1, 2)


def drawn(distances, **fields):
    comparison = Comparison(Verdict.DIVERGED, "", RUN, RUN, distances=tuple(distances), **fields)
    return distance_map(comparison, Quantity.GRADIENTS)


def test_a_cell_is_above_the_middle_of_the_scale_only_beyond_its_tolerance():
    pairs = [(0.0, 0.0), (1.0, 1.0), (1.001, 1.0), (math.inf, 1.0), (1.0, 0.0), (9.0, None)]
    cells = [Distance("w", step, Quantity.GRADIENTS, *pair) for step, pair in enumerate(pairs)]
    judged, grey, _ = drawn(cells).data
    assert [z and z > 0 for z in judged.z[0]] == [False, False, True, True, True, None]
    assert [z is not None for z in grey.z[0]] == [False] * 5 + [True]


def test_the_map_of_a_large_model_keeps_the_first_divergence_and_marks_it():
    cells = [
        Distance(f"p{index}", step, Quantity.GRADIENTS, float((index, step) == (250, 2)), 0.1)
        for index in range(300)
        for step in (1, 2)
    ]
    first = Finding("strategy_divergence", Severity.ERROR, "", "", step=2, parameters=("p250",))
    figure = drawn(cells, findings=(first,))
    rows, columns = figure.layout.yaxis.ticktext, figure.layout.xaxis.ticktext
    mark = figure.data[-1]
    assert len(rows) == MAX_ROWS
    assert (rows[mark.y[0]], columns[mark.x[0]]) == ("p250", "2")


def test_each_finding_has_a_card_with_its_own_words():
    findings = tuple(
        Finding("strategy_divergence", Severity.ERROR, f"said {n}", f"do `{n}`", parameters=(n,))
        for n in ("one", "two")
    )
    panel = verdict_panel(Comparison(Verdict.DIVERGED, "said one", RUN, RUN, findings=findings))
    _, first, second = panel.split('<div class="card')
    assert "said two" in second and "do <code>two</code>" in second
    assert "two" not in first and "one" not in second
