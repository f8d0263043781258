from tracker.render.figures.tabular import query_figure


def test_rows_with_the_same_label_are_bars_of_their_own():
    long = "a" * 20 + "{}" + "z" * 20
    figure, left_out = query_figure(
        "name", ["x", "x", long.format(1), long.format(2)], [1, 2, 3, 4]
    )
    [bars] = figure.data
    assert (list(bars.x), list(bars.y), left_out) == ([0, 1, 2, 3], [1, 2, 3, 4], "")
    assert bars.hovertext[3] == long.format(2)


def test_groups_share_the_place_of_a_label():
    figure, _ = query_figure("name", ["a", "b", "b", "b"], [1, 2, 3, 4], [0, 0, 1, 1])
    assert [list(bars.x) for bars in figure.data] == [[0, 1], [1, 2]]
    assert figure.layout.xaxis.ticktext == ("a", "b", "b")


def test_what_a_chart_leaves_out_is_said(snapshot):
    many = list(range(130))
    _, of_bars = query_figure("x", list(map(str, many)), many)
    _, of_lines = query_figure("x", many, [None, *many[1:]], [1 + n * 1e-9 for n in many])
    assert [of_bars, of_lines] == snapshot
