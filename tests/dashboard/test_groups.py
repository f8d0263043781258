import math
from dataclasses import replace

import pytest

from tests.dashboard.test_search import RUN
from tracker.dashboard import groups, search


def test_only_equal_values_make_a_group():
    values = [1, 1.0, "1", True, None, 0.1000001, 0.1000002, [1], "a", ""]
    runs = [replace(RUN, config={"a": {"b.c": value}}) for value in values]
    found = groups.grouped([*runs, RUN], ["config.a.b.c"])
    names = ['"1"', "true", "null", "0.1000001", "0.1000002", "[1]", "a", '""']
    expected = {"a.b.c=1": 2, "a.b.c not set": 1} | {f"a.b.c={name}": 1 for name in names}
    assert {group.name: len(group.runs) for group in found} == expected


def test_groups_are_in_the_order_of_their_values():
    runs = [replace(RUN, group=g, config={"n": n}) for g, n in [("b", 2), ("a", 10), ("a", 2)]]
    names = [group.name for group in groups.grouped([RUN, *runs], ["group", "config.n"])]
    assert names == ["group=a, n=2", "group=a, n=10", "group=b, n=2", "group not set, n not set"]


def test_a_mean_is_over_the_runs_that_have_a_finite_number():
    def group(*values):
        return groups.Group("", [replace(RUN, summary={"v": value}) for value in values])

    mixed = group(1, 3.0, "NaN", "Infinity", 10**400, "skipped", None)
    assert mixed.mean("summary.v") == groups.Mean(2, pytest.approx(2**0.5), 2, 3)
    assert group(0.1, 0.1, 0.1).mean("summary.v").std == 0
    assert math.isnan(group("NaN").mean("summary.v").mean)
    assert group("text").mean("summary.v") is None
    found = [group("NaN"), group(5), mixed]
    assert search.ordered(found, "summary.v", groups.Group.value) == found[::-1]
