import pytest

from tracker.analysis.majority import group_ranks, majority, outliers, ranks_by_value


@pytest.mark.parametrize(
    ("values", "expected"),
    [("aaa", ()), ("aba", (1,)), ("ab", (0, 1)), ("aabbc", (0, 1, 2, 3, 4)), ("baca", (0, 2))],
)
def test_outliers_are_those_outside_the_single_largest_group(values, expected):
    assert outliers(dict(enumerate(values))) == expected


def test_groups_are_ordered_by_size_or_by_lowest_rank():
    values = {3: "c", 2: "b", 1: "b", 0: "a"}
    assert list(ranks_by_value(values).values()) == [[1, 2], [0], [3]]
    assert list(group_ranks(values.items()).values()) == [[0], [1, 2], [3]]


def test_no_voters_have_no_majority():
    assert not majority([])
