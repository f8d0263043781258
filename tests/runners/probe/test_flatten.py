from tracker.runners.probe import limits
from tracker.runners.probe.flatten import flatten


def test_keys_are_joined_by_dots_and_an_empty_dict_is_a_leaf():
    nested = {"a": {"b": 1, 2: {"c": [3]}}, "empty": {}}
    assert dict(flatten(nested, "x.")) == {"x.a.b": 1, "x.a.2.c": [3], "x.empty": {}}


def test_a_dict_that_holds_itself_or_lies_too_deep_is_a_leaf():
    loop, deep = {}, 1
    loop["again"] = loop
    for _ in range(5000):
        deep = {"a": deep}
    assert [key for key, _ in flatten(loop)] == ["again"]
    assert [key for key, _ in flatten(deep)] == [".".join("a" * limits.NESTING)]
